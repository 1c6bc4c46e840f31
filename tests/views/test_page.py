"""The HTML page and the notebook's HTML, in real Chromium."""

from pathlib import Path

import pytest
import torch
from torch import nn

import fxsum
from fxsum._utils.units import format_bytes
from tests.views.browsing import box, is_inside, labels, visit
from tests.views.models import AWKWARD_NAMES, Block, Stack, awkwardly_named, stack, zoo_report

__all__ = ["visit"]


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
    page.locator("#map").press("ArrowUp")
    page.locator("#map").press("ArrowDown")
    assert page.text_content("#cost-reading").startswith("embed Linear: 64 (")
    page.keyboard.press("/")
    assert page.evaluate("document.activeElement.id") == "search"


def test_the_diagram_zooms_and_clicks_through(visit):
    page = visit(stack([16, 16, 64]))
    before = page.locator("#canvas svg").bounding_box()["width"]
    page.click("#zoom-in")
    assert page.locator("#canvas svg").bounding_box()["width"] == pytest.approx(1.25 * before, 0.01)
    page.locator("#canvas [aria-label='Go into blocks.0-1'] text").first.dblclick()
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
    assert page.text_content("#memory-reading").endswith("in the forward pass at embed")


def test_the_diagram_has_the_window_and_can_be_read(visit):
    page = visit(zoo_report("llama3_70b"))
    canvas = page.locator("#canvas").bounding_box()
    assert canvas["width"] * canvas["height"] > 0.45 * 1280 * 800
    sizes = page.eval_on_selector_all(
        "#canvas text", "all => all.map(t => t.getScreenCTM().a * t.getAttribute('font-size'))"
    )
    assert min(sizes) >= 11
    assert is_inside(box(page, "input_ids"), page.locator("#canvas"))


def test_every_module_opens_and_alike_ones_share_a_drawing(visit):
    hiddens = [*range(10, 70), 10]
    page = visit(stack(hiddens))
    drawings = page.evaluate(
        "[0, 1, 60].map(n => modules.get(`blocks.${n}`).places[0].row.drawing)"
    )
    assert drawings[0] == drawings[2] != drawings[1]
    for number, hidden in enumerate(hiddens):
        page.evaluate(f"location.hash = 'blocks.{number}/'")
        page.wait_for_selector(f"#crumbs button:last-child:text-is('blocks.{number}')")
        assert f"{9 * hidden} params" in box(page, "up").text_content()
    box(page, "up").click()
    assert page.text_content("#details h2") == "blocks.60.up"


def test_selecting_shows_the_box_its_neighbours_and_its_details(visit):
    page = visit(zoo_report("llama3_70b"), "#model.layers.7.mlp.down_proj")
    assert is_inside(box(page, "down_proj"), page.locator("#canvas"))
    page = visit(stack([16, 64]), "#blocks.1/")
    box(page, "up").click()
    marked = {kind: page.locator(f"#canvas .node.{kind}") for kind in ("feeder", "selected", "fed")}
    words = {kind: found.text_content().split()[0] for kind, found in marked.items()}
    assert words == {"feeder": "norm", "selected": "up", "fed": "gelu"}
    details = page.text_content("#details")
    for expected in (
        "in_features=8, out_features=64",
        "weight 64×8 float32",
        "2×64 float32",
        "Params576",
        f"models.py:{Block.forward.__code__.co_firstlineno + 1}",
    ):
        assert expected in details


def test_the_boxes_of_a_run_are_linked_in_training(visit):
    page = visit(stack([16, 16], mode="train", gpu="h100"), "#blocks.1/")
    box(page, "down").click()
    assert page.text_content("#details h2") == "blocks.1.down"


def test_neighbours_are_found_through_a_fork(visit):
    page = visit(zoo_report("llama3_70b"))
    box(page, "input_layernorm").click()
    fed = page.locator("#canvas .node.fed:has(text)").all_text_contents()
    assert sorted(words.split()[0] for words in fed) == ["k_proj", "q_proj", "v_proj"]


def test_memory_shows_the_whole_step_and_selects_a_layer(visit):
    report = stack([16, 64], mode="train", optimizer="adamw-fused", gpu="h100")
    page = visit(report)
    assert report.training.peak_bytes > 2 * report.peak_bytes
    reading = page.text_content("#memory-reading")
    assert reading.startswith(f"Peak: {format_bytes(report.training.peak_bytes)} in the backward")
    assert page.locator("#chart .phase").all_text_contents() == ["forward", "backward", "optimizer"]
    assert page.locator("#chart .tick").all_text_contents()[:2] == ["0 KiB", "5 KiB"]
    assert f"optimizer state {format_bytes(report.training.optimizer_bytes)}" in page.text_content(
        "#memory-key"
    )
    page.locator("#chart").click(position={"x": 66, "y": 100})
    assert page.text_content("#details h2") == "embed"


def test_an_old_step_is_labelled_as_the_forward_pass(visit):
    page = visit(fxsum.load(Path(__file__).parents[1] / "dag" / "saved" / "version1.json"))
    assert page.text_content("#memory-reading").startswith("Forward peak")


def test_search_is_exact(visit):
    page = visit(zoo_report("resnet50"))
    before = labels(page)
    page.fill("#search", "layer4.2.conv3")
    assert page.text_content("#matches") == "1 found: layer4.2.conv3, repeat 2 of 2"
    assert labels(page) == ["layer4", "1-2", "conv3"]
    for query, count in ("layer4.3.conv3", 0), ("layer4.2.conv", 3), ("conv3", 16), ("layer3.1", 1):
        page.fill("#search", query)
        assert page.text_content("#matches").startswith(f"{count} found")
    page.fill("#search", "layer3.4.bn2")
    page.keyboard.press("Enter")
    assert page.text_content("#details h2") == "layer3.4.bn2"
    assert "conv2" in page.text_content("#canvas .selected")
    page.fill("#search", "")
    assert labels(page) == before


def test_search_knows_runs_inside_runs(visit):
    stages = [nn.Sequential(*(Block() for _ in range(3))) for _ in range(4)]
    page = visit(fxsum.analyze(Stack(stages), (2, 4)))
    page.fill("#search", "blocks.3.1.up")
    assert page.text_content("#matches").endswith("repeat 4 of 4, repeat 2 of 3")
    assert labels(page)[-1] == "up"
    page.fill("#search", "blocks.99.1.up")
    assert labels(page) == []


def test_the_ranking_is_flat(visit):
    report = zoo_report("resnet50")
    page = visit(report)
    page.select_option("#rank-cost", label="Activations")
    assert page.text_content("#ranking tbody td") == "conv1"
    page.select_option("#rank-cost", label="Params")
    assert page.text_content("#ranking tbody td") == "layer4.0.conv2"
    page.select_option("#rank-cost", label="MACs")
    page.select_option("#rank-scope", "all")
    first = page.locator("#ranking tbody tr").first
    assert first.locator("td").all_text_contents()[:5] == [
        "layer3.1-5.conv2",
        "Conv2d",
        "116 M",
        "×5",
        "578 M",
    ]
    first.click()
    assert page.text_content("#cost-reading").startswith("layer3.1-5.conv2 Conv2d: ×5, 116 M each")
    assert page.text_content("#map .selected") == "conv2"  # its figure would be cut off
    page.click("#map .selected")
    assert page.locator("#map div:text-matches('^layer3 +1.46 G$')").count() == 1
    assert "convolution" in page.text_content("#cost-key")


def test_inexact_modules_are_marked(visit):
    class Branch(Block):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else torch.relu(x)

    report = fxsum.analyze(Stack([Block(), Branch()]), (2, 4))
    page = visit(report, "#blocks.1")
    assert page.locator("#tree tr:has(.doubt) span").all_text_contents() == ["blocks.1"]
    assert report.notes[0].message in page.text_content("#details")


def test_back_reload_and_links(visit):
    page = visit(stack([16, 16, 64]))

    def state():
        selected = page.locator("#details h2").all_text_contents()
        return page.text_content("#crumbs button:last-child"), selected

    page.locator("#canvas [aria-label='Go into blocks.2']").press("Enter")
    box(page, "up").click()
    assert page.url.endswith("#blocks.2.up")
    page.reload()
    assert state() == ("blocks.2", ["blocks.2.up"])
    page.go_back()
    assert state() == ("blocks.2", ["blocks.2"])
    page.go_back()
    assert state() == ("Stack", [])
    page.goto(page.url.partition("#")[0] + "#%nothing")
    assert state() == ("Stack", [])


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
