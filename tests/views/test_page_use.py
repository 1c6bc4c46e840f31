"""The page with repeats, repeated calls, links, several devices and small screens."""

import pytest
from torch import nn

import fxsum
from fxsum._utils.units import format_bytes
from tests.views.browsing import box, labels, visit
from tests.views.fits import too_large_by_its_allowance
from tests.views.models import Block, Stack, stack, zoo_report

__all__ = ["visit"]

LAPTOP, PHONE = (1280, 720), (375, 700)


class Pyramid(nn.Module):
    """Calls one head on three sizes. Its calls together cost more than `big`, and each less."""

    def __init__(self):
        super().__init__()
        self.big = nn.Linear(8, 10)
        self.head = nn.Sequential(nn.Linear(8, 8), nn.ReLU())

    def forward(self, x):
        return self.big(x), *(self.head(x[:rows]) for rows in (4, 2, 1))


def numbered(hiddens, **options):
    blocks = [Block(8, hidden) for hidden in hiddens]
    for number, block in enumerate(blocks):
        block.layer_idx, block.width = number, 8
    return fxsum.analyze(Stack(blocks), (2, 4), **options)


def click_row(page, label):
    page.locator(f"#tree tbody td:first-child > span:text-is('{label}')").first.click()


def address(page):
    return page.evaluate("location.hash.slice(1)")


def is_on_screen(page, selector):
    at, size = page.locator(selector).bounding_box(), page.viewport_size
    return at["y"] >= 0 and at["y"] + at["height"] <= size["height"]


def test_a_module_is_found_and_ranked_with_all_its_calls(visit):
    page = visit(fxsum.analyze(Pyramid(), (4, 8)))
    first = page.locator("#ranking tbody tr").first.locator("td").all_text_contents()
    assert first[:3] == ["head.0 3 calls", "Linear", str(7 * 64)]
    page.fill("#search", "head.0")
    assert page.text_content("#matches") == f"1 found: head.0, 3 calls, {7 * 64} MACs"
    assert labels(page) == ["head", "0"] * 3
    page.keyboard.press("Enter")
    assert f"{7 * 64} in 3 calls (58.3%), {4 * 64} in this one" in page.text_content("#details")
    page.get_by_label("Call", exact=True).select_option(label="call 3 of 3")
    page.reload()
    details = page.text_content("#details")
    assert ", 64 in this one" in details and "Params72 (" in details


def test_a_loop_ranks_by_all_its_calls(visit):
    page = visit(fxsum.analyze(Stack([Block()] * 3), (2, 4)))
    first = page.locator("#ranking tbody tr").first.locator("td").all_text_contents()
    assert first[:4] == ["blocks.0.up 3 calls", "Linear", str(3 * 2 * 8 * 16), ""]


def test_the_selection_stays_in_its_repeat(visit):
    page = visit(numbered([16] * 5), "#blocks.3.down")
    for label in "down", "up":
        click_row(page, label)
        assert address(page) == page.text_content("#details h2") == f"blocks.3.{label}"
    page.keyboard.press("ArrowUp")
    assert address(page) == "blocks.3.norm"
    click_row(page, "gelu")
    page.reload()
    box(page, "down").click()
    assert address(page) == "blocks.3.down"
    click_row(page, "blocks.0-4")
    assert "layer_idx=3, width=8" in page.text_content("#details")
    page.get_by_label("Repeat", exact=True).select_option(label="all 5")
    page.reload()
    assert page.text_content("#details h2") == "blocks.0-4"
    assert "layer_idx=…, width=8" in page.text_content("#details")


def test_a_repeat_of_alternating_blocks_is_kept(visit):
    page = visit(numbered([16, 32] * 3), "#blocks.4")
    click_row(page, "blocks.1")
    assert address(page) == "blocks.5" and "layer_idx=5" in page.text_content("#details")
    click_row(page, "head")
    click_row(page, "blocks.1")
    page.reload()
    assert "layer_idx=…" in page.text_content("#details")


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_a_second_click_opens_a_frame(visit, size):
    page = visit(zoo_report("llama3_70b"), size=size)
    title = page.locator("#canvas [aria-label='Go into layers.0-79'] text").first
    title.scroll_into_view_if_needed()
    at = title.bounding_box()
    for expected in "model.layers.0-79", "model.layers.0-79/":
        page.mouse.click(at["x"] + at["width"] / 2, at["y"] + at["height"] / 2)
        assert address(page) == expected


def test_the_verdict_comes_first_and_the_chart_agrees(visit):
    report = too_large_by_its_allowance("train")
    page = visit(report, "#0", size=LAPTOP)
    assert is_on_screen(page, "#verdict")
    assert page.locator("#verdict b").all_text_contents() == ["Estimate", "Eager", "Compiled"]
    assert "does not fit" in page.text_content("#verdict")
    top, line = (
        page.locator(f"#chart {name}").first.bounding_box() for name in (".kind", ".limit")
    )
    assert top["y"] < line["y"]
    allowance = report.estimate.memory_bytes - report.training.peak_bytes
    assert f"allowance for CUDA {format_bytes(allowance)}" in page.text_content("#memory-key")


def test_every_printed_name_is_found_and_is_a_link(visit):
    page = visit(zoo_report("resnet50"))
    for query in "layer3.1-5.conv2", "layer3.1-5", "1-5", "layer3.1-5 ×5":
        page.fill("#search", query)
        assert page.text_content("#matches").startswith("1 found: layer3.1-5")
    missing = page.evaluate("""() => rows.slice(1).filter((row) => {
        byId("search").value = row.path;
        byId("search").oninput();
        return !tree.filter.remarks.has(row);
    }).map((row) => row.path)""")
    assert missing == []
    for link in "layer3.1-5.conv2", "1-5.conv2":
        page.goto(f"{page.url.partition('#')[0]}#{link}")
        assert page.text_content("#details h2") == "layer3.1-5.conv2"


@pytest.mark.parametrize("link", ["blocks.9.up", "@999", "@length", "head@1", "up"])
def test_a_bad_link_says_so(visit, link):
    page = visit(stack([16, 64]), f"#{link}")
    assert page.inner_text("#notice").endswith(f": {link}")
    click_row(page, "head")
    assert not page.is_visible("#notice")


def test_the_link_is_copied(visit):
    page = visit(stack([16, 16]), "#blocks.1.up")
    page.click("#details button:text-is('Copy link')")
    page.wait_for_selector("#details button:text-is('Copied')")
    assert page.evaluate("navigator.clipboard.readText()") == page.evaluate("location.href")


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_open_shows_the_diagram_and_moves_the_focus_there(visit, size):
    page = visit(stack([16, 16]), "#blocks.1", size=size)
    page.locator("#details button:text-is('Open')").press("Enter")
    assert address(page) == "blocks.1/" and is_on_screen(page, "#canvas")
    assert page.evaluate("document.activeElement.id") == "canvas"
    assert is_on_screen(page, "#details h2")
    page.locator("#details button:text-is('Totals')").press("Enter")
    assert page.evaluate("document.activeElement.id") == "panel"


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_no_figure_is_cut_off(visit, size):
    page = visit(zoo_report("llama3_70b").on("h100"), size=size)
    page.click("#expand")
    for pane in "#layers .scroller", "#ranks .scroller", "html":
        assert page.eval_on_selector(pane, "pane => pane.scrollWidth <= pane.clientWidth")
    assert page.is_visible("#tree th.seconds") and page.is_visible("#ranking th:text-is('Each')")


def test_details_say_what_is_one_devices(visit):
    plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
    page = visit(stack([16], tensor_parallel=4, tensor_parallel_plan=plan), "#blocks.0.up")
    whole, device = page.text_content("#details").split("On one of 4 devices")
    assert "Whole modelWeightsweight 16×8" in whole and f"Params{9 * 16} (" in whole
    assert f"MACs{2 * 8 * 4} (" in device and f"Weight bytes{9 * 4 * 4} B" in device
    assert "MACs, one device" in page.text_content("#rank-cost")
