"""Opening a report's page in Chromium, and finding things on it."""

import pytest


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report's page offline, and fails on an error or a request."""
    context = browser.new_context(
        offline=True,
        viewport={"width": 1280, "height": 800},
        permissions=["clipboard-read", "clipboard-write"],
    )
    page, faults = context.new_page(), []
    page.set_default_timeout(15_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "request", lambda request: request.is_navigation_request() or faults.append(request.url)
    )

    def open_page(report, link="", size=None):
        report.save(tmp_path / "report.html")
        page.goto("about:blank")
        if size:
            page.set_viewport_size({"width": size[0], "height": size[1]})
        page.goto((tmp_path / "report.html").as_uri() + link)
        return page

    yield open_page
    context.close()
    assert not faults


def labels(page):
    return page.locator("#tree tbody tr:not(.each) td:first-child > span").all_text_contents()


def box(page, words):
    return page.locator(f"#canvas .node:has(text:text-is('{words}'))")


def is_inside(inner, outer):
    a, b = inner.bounding_box(), outer.bounding_box()
    return all(
        b[start] - 1 <= a[start] and a[start] + a[size] <= b[start] + b[size] + 1
        for start, size in (("x", "width"), ("y", "height"))
    )
