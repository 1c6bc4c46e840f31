"""Diagrams as a paper's author needs them: nothing collides, and the author has a say."""

from itertools import pairwise

import pytest
import torch
from torch import nn

import fxsum
from fxsum.views.diagram.palette import SKIP
from tests.views.models import Block, Stack, boxes, laid_out, stack, zoo_report

# The texts that spill from their box, or have another element under a grid of points inside them.
STRANGERS = """() => [...document.querySelectorAll("text")].filter(text => {
    if (!text.textContent.trim()) return false;
    const own = text.closest("g"), area = text.getBoundingClientRect();
    const shape = own.querySelector(":scope.node > :is(path, ellipse)")?.getBoundingClientRect();
    if (shape && (area.left < shape.left || area.right > shape.right)) return true;
    for (let x = area.left + 5; x < area.right - 5; x += 1.2)
        for (const y of [area.top + 0.4 * area.height, area.top + 0.6 * area.height])
            for (const found of document.elementsFromPoint(x, y))
                if (!own.contains(found) && found.matches(".node *, .edge *, text"))
                    return true;
    return false;
}).map(text => text.textContent)"""


@pytest.mark.parametrize("name", ["vit_b_16", "t5", "sd_unet"])
def test_nothing_collides_in_a_wide_or_a_narrow_font(name, browser):
    svg = zoo_report(name).diagram().pipe(format="svg", encoding="utf-8")
    page = browser.new_page(viewport={"width": 2800, "height": 2800})
    for font in "monospace; letter-spacing: 1px", "serif; letter-spacing: -1px":
        page.set_content(f"<style>text {{ font-family: {font} }}</style>{svg[svg.index('<svg') :]}")
        assert page.locator("text").count() > 40
        assert page.evaluate(STRANGERS) == []
    page.close()


def skips(report, **options):
    graph = laid_out(report.diagram(**options))
    return [
        graph.nodes[end]["words"] for _, end, colour in graph.edges(data="color") if colour == SKIP
    ]


def test_a_projection_is_a_skip_and_a_layer_beside_its_adapter_is_not():
    assert sorted(words[:10] for words in skips(zoo_report("resnet50"), focus="layer2.0")) == [
        "+",
        "downsample",
    ]
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 8))
    assert skips(fxsum.analyze(model, (2, 64), mode="train", lora=2), depth=5) == []


def test_functions_and_parameters_have_their_names():
    assert len(boxes(laid_out(zoo_report("llama3_70b").diagram()), "apply_rotary_pos_emb")) == 2
    assert boxes(laid_out(zoo_report("vit_b_16").diagram()), "class_token")


def test_both_towers_open():
    frames = laid_out(zoo_report("clip").diagram()).graph["frames"]
    assert sum(frame.startswith("×12") for frame in frames) == 2


def test_the_costliest_blocks_open_first():
    lines = zoo_report("sd_unet").tree().splitlines()
    opened = [
        line.split()[0] for line, below in pairwise(lines) if line[0].isalpha() and below[0] == "├"
    ]
    assert opened == ["up_blocks.1", "up_blocks.2", "up_blocks.3"]


def test_lone_frames_and_identities_go():
    model = Stack([nn.Sequential(nn.Sequential(nn.Sequential(Block()))), nn.Identity()])
    report = fxsum.analyze(model, (2, 4))
    assert len(laid_out(report.diagram()).graph["frames"]) == 1
    assert "Identity" not in report.tree()


def test_a_block_folds_the_same_in_training():
    report = fxsum.analyze(
        nn.Sequential(*(Block() for _ in range(6))), torch.zeros(2, 8), mode="train"
    )
    assert "Block ×6" in report.tree()


def test_the_author_chooses_what_opens_and_the_frames():
    report = stack([16, 32, 64])
    graph = laid_out(report.diagram(expand=["blocks.1"]))
    assert [frame.split()[0] for frame in graph.graph["frames"]] == ["blocks.1"]
    graph = laid_out(report.diagram(expand=["Block"], frames=False))
    assert not graph.graph["frames"] and boxes(graph, "blocks.2.up")
    with pytest.raises(fxsum.FxsumError, match="names no module"):
        report.diagram(expand=["block.1"])


@pytest.mark.parametrize(("direction", "aspect"), [("down", 1.5), ("right", 1.5), ("down", 0.7)])
def test_a_long_chain_wraps_to_the_page(direction, aspect):
    report = zoo_report("resnet50")
    options = {"expand": ["Bottleneck"], "direction": direction}
    graph, plain = (laid_out(report.diagram(**options, aspect=value)) for value in (aspect, None))
    width, height = graph.graph["size"]
    assert 0.7 < width / height / aspect < 1.43
    assert len(boxes(graph, "conv")) == len(boxes(plain, "conv")) == 25
