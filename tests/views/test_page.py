"""The HTML page and the notebook's HTML, in real Chromium."""

import shutil

import pytest
from torch import nn

import fxsum
from fxsum._utils.units import format_bytes
from tests.views.models import AWKWARD_NAMES, Block, Stack, awkwardly_named, stack


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report's page offline, and fails on an error or a request."""
    context = browser.new_context(offline=True, viewport={"width": 1400, "height": 1400})
    page, faults = context.new_page(), []
    page.set_default_timeout(15_000)
    page.on("pageerror", faults.append)
    page.on(
        "request", lambda request: request.is_navigation_request() or faults.append(request.url)
    )

    def open_page(report):
        report.save(tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_page
    context.close()
    assert not faults


def labels(page):
    return page.locator("#tree tbody tr:not(.each) td:first-child").all_text_contents()


def test_collapse_sort_and_search(visit):
    page = visit(stack([16, 16, 64]))
    assert labels(page)[:3] == ["embed", "blocks.0-1", "norm"]
    page.click("#collapse")
    assert labels(page) == ["embed", "blocks.0-1", "blocks.2", "head"]
    page.click("th button:text-is('Params')")
    assert labels(page) == ["blocks.2", "blocks.0-1", "embed", "head"]
    page.fill("#search", "layernorm")
    assert labels(page) == ["blocks.2", "norm", "blocks.0-1", "norm"]
    page.fill("#search", "blocks.1.up")
    assert labels(page) == ["blocks.0-1", "up"]


def test_the_keyboard_reaches_everything(visit):
    page = visit(stack([16, 16, 64]))
    page.click("#collapse")
    page.locator("#tree th button").last.press("Tab")
    assert page.evaluate("document.activeElement.matches('#tree tbody tr')")
    for key in ("ArrowDown", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.cells[0].textContent") == "norm"
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    assert "norm" not in labels(page)
    page.locator("#canvas [aria-label='Go into blocks.2']").press("Enter")
    assert page.locator("#crumbs button").all_text_contents() == ["Stack", "blocks.2"]
    page.keyboard.press("Escape")
    assert page.locator("#crumbs button").all_text_contents() == ["Stack"]
    page.locator("#map").press("ArrowDown")
    assert page.text_content("#cost-reading").startswith("embed Linear: 64,")
    page.keyboard.press("/")
    assert page.evaluate("document.activeElement.id") == "search"


def test_the_diagram_zooms_and_clicks_through(visit):
    page = visit(stack([16, 16, 64]))
    before = page.locator("#canvas svg").bounding_box()["width"]
    page.click("#zoom-in")
    assert page.locator("#canvas svg").bounding_box()["width"] == pytest.approx(1.25 * before, 0.01)
    page.locator("#canvas [aria-label='Go into blocks.0-1'] text").first.click()
    assert page.locator("#canvas .node:has-text('up')").count() == 1
    assert page.locator("#canvas .node:has-text('head')").count() == 0
    assert page.text_content("#tree [aria-selected=true] td") == "blocks.0-1"


def test_the_cost_map_is_to_scale_and_the_chart_shows_the_peak(visit):
    report = stack([16, 16, 64])
    page = visit(report)
    for cost, heading in (("macs", "MACs"), ("params", "Params")):
        page.select_option("#cost", label=heading)
        part = page.locator("#map div:has-text('blocks.2')").bounding_box()["width"]
        share = getattr(report.modules["blocks.2"], cost) / getattr(report, cost)
        assert part / page.locator("#map").bounding_box()["width"] == pytest.approx(share, 0.01)
    assert page.text_content("#memory-reading").startswith(
        f"Peak: {format_bytes(report.peak_bytes)}"
    )
    page.locator("#chart").press("Home")
    assert page.text_content("#memory-reading").endswith("during linear in embed")


def test_light_and_dark(visit):
    page = visit(stack([16]))

    def lightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    assert lightness() > 200
    page.emulate_media(color_scheme="dark")
    assert lightness() < 50
    page.click("#theme")
    assert lightness() > 200


def test_names_stay_text(visit):
    report = awkwardly_named()
    page = visit(report)
    assert labels(page) == AWKWARD_NAMES
    assert page.locator("img").count() == 0
    page.set_content(report._repr_html_())
    assert page.locator(".fxsum-row > :first-child").all_text_contents()[1:-1] == AWKWARD_NAMES
    assert page.evaluate("typeof window_hacked") == "undefined"


@pytest.mark.parametrize(
    "make",
    [
        lambda: fxsum.analyze(Stack([Block()])),
        lambda: fxsum.analyze(nn.Linear(2, 2), (1, 2)),
        lambda: fxsum.analyze(nn.Identity(), (1, 2)),
        lambda: fxsum.analyze(nn.ReLU()),
    ],
)
def test_the_barest_reports_have_a_page(make, visit):
    page = visit(make())
    assert page.locator("#canvas svg").is_visible()
    assert page.text_content("#tree tfoot td") == "Total"


def test_the_notebook_html_collapses(visit):
    report = stack([16] * 3)
    page = visit(report)
    page.set_content(report._repr_html_())
    assert page.get_by_title("LayerNorm").is_visible()
    page.click("summary")
    assert not page.get_by_title("LayerNorm").is_visible()
