import re
import xml.etree.ElementTree as ET

import graphviz
import networkx as nx
import pytest
import torch
from torch import nn

import fxsum
from examples.gallery import Translator
from fxsum.views.diagram.palette import SKIP
from tests.views.models import (
    AWKWARD_NAMES,
    Block,
    Stack,
    awkwardly_named,
    boxes,
    laid_out,
    stack,
    zoo_report,
)

SHOWCASE = ["resnet50", "vit_b_16", "bert", "llama3_70b", "mixtral", "t5", "sd_unet", "flux"]


@pytest.mark.parametrize("name", SHOWCASE)
def test_real_models_fit_one_screen_and_one_page(name):
    report = zoo_report(name)
    lines = str(report).splitlines()
    assert len(lines) <= 60
    assert max(map(len, lines)) <= 120
    diagram = report.diagram()
    assert "size" not in diagram.graph_attr  # nothing is scaled down
    graph = laid_out(diagram)
    assert max(graph.graph["size"]) <= 2000
    ends = [node for node, fill in graph.nodes(data="fill") if fill == "white"]
    inputs = [node for node in ends if not graph.in_degree(node)]
    result = next(node for node in ends if node not in inputs)
    assert len(inputs) == len(report.inputs)
    assert all(nx.has_path(graph, node, result) for node in inputs)


def test_vit_shows_attention_the_mlp_and_two_residuals():
    graph = laid_out(zoo_report("vit_b_16").diagram())
    assert any("×12" in frame for frame in graph.graph["frames"])
    assert len(boxes(graph, "attention")) == 1
    assert any(frame.startswith("mlp") for frame in graph.graph["frames"])
    skips = [target for _, target, colour in graph.edges(data="color") if colour == SKIP]
    assert [graph.nodes[target]["words"] for target in skips] == ["+", "+"]


def test_the_unet_shows_its_skips():
    graph = laid_out(zoo_report("sd_unet").diagram(depth=1))
    for level in range(4):
        (down,) = boxes(graph, f"down_blocks.{level}")
        (up,) = boxes(graph, f"up_blocks.{3 - level}")
        assert graph.edges[down, up]["color"] == SKIP


def test_the_cache_is_one_node():
    graph = laid_out(zoo_report("llama3_70b").diagram())
    (cache,) = boxes(graph, "cache")
    assert "160 tensors" in graph.nodes[cache]["words"]


def test_boxes_have_costs_and_arrows_have_shapes():
    diagram = stack([16] * 4).diagram()
    assert isinstance(diagram, graphviz.Digraph)
    graph = laid_out(diagram)
    (up,) = boxes(graph, "up")
    assert graph.nodes[up]["words"] == "up Linear 144 params · 256 MACs"
    assert [words for *_, words in graph.out_edges(up, data="words")] == ["2×16"]


def test_options():
    report = stack([16, 16, 64])
    assert len(boxes(laid_out(report.diagram(fold=False)), "up")) == 3
    assert not boxes(laid_out(report.diagram(depth=1)), "up")
    focused = laid_out(report.diagram(focus="blocks.2"))
    assert not boxes(focused, "embed")
    assert nx.has_path(focused, boxes(focused, "from ")[0], boxes(focused, "output")[0])
    width, height = laid_out(report.diagram(direction="right")).graph["size"]
    assert width > height
    with pytest.raises(fxsum.FxsumError, match="down, right"):
        report.diagram(direction="LR")


def test_heat_darkens_with_cost():
    graph = laid_out(stack([16, 256, 64]).diagram(heat="macs", depth=1))
    fills = [graph.nodes[boxes(graph, f"blocks.{at}")[0]]["fill"] for at in (0, 2, 1)]
    lightness = [sum(bytes.fromhex(fill[1:])) for fill in fills]
    assert lightness[0] > lightness[1] > lightness[2]


class Relay(nn.Module):
    """What enters as `late` leaves as `early`, and reaches the result only in the next block."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)
        self.hold = nn.Linear(8, 8)

    def forward(self, state, early, late):
        return self.mix(state + early), self.hold(late)


class Relays(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Relay() for _ in range(4))

    def forward(self, state, early, late):
        for block in self.blocks:
            state, early = block(state, early, late)
        return state


def test_a_path_through_a_later_repeat_survives_folding():
    graph = laid_out(fxsum.analyze(Relays(), (2, 8), (2, 8), (2, 8)).diagram())
    assert len(boxes(graph, "hold")) == 1
    assert nx.has_path(graph, boxes(graph, "late")[0], boxes(graph, "output")[0])


def test_reshapes_and_mask_arithmetic_are_contracted():
    class Masked(nn.Linear):
        def forward(self, x, mask):
            bias = (1 - mask[:, None].float()) * -1e4
            return torch.softmax(super().forward(x.view(2, 2, 4).transpose(0, 1)) + bias, -1)

    report = fxsum.analyze(Masked(4, 4), (4, 4), torch.ones(2, 4, dtype=torch.long))
    graph = laid_out(report.diagram())
    names = [words.split()[0] for _, words in graph.nodes(data="words")]
    assert names == ["x", "mask", "linear", "softmax", "output"]
    assert nx.has_path(graph, boxes(graph, "mask")[0], boxes(graph, "output")[0])


def test_with_no_input_it_shows_the_modules():
    graph = laid_out(fxsum.analyze(Stack([Block() for _ in range(3)])).diagram())
    assert boxes(graph, "up Linear 144 params")
    assert "No input" in graph.graph["caption"]


def test_unlike_layers_beyond_a_page_share_boxes():
    model = nn.Sequential(*(nn.Linear(size, size + 1) for size in range(1, 301)))
    graph = laid_out(fxsum.analyze(model, (1, 1)).diagram())
    assert max(graph.graph["size"]) <= 2000
    assert nx.is_weakly_connected(graph)


@pytest.mark.parametrize("has_dot", [True, False])
def test_names_stay_text(has_dot, monkeypatch):
    if not has_dot:
        monkeypatch.setenv("PATH", "")
    svg = ET.fromstring(awkwardly_named().diagram().pipe(format="svg"))
    texts = {text.replace("\xa0", " ").replace("\u200b", "") for text in svg.itertext()}
    assert texts >= set(AWKWARD_NAMES)


def test_it_draws_without_dot(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    report = stack([16] * 3)
    for suffix, start in {"svg": b"<?xml", "png": b"\x89PNG", "pdf": b"%PDF"}.items():
        report.save(tmp_path / f"saved.{suffix}")
        assert (tmp_path / f"saved.{suffix}").read_bytes().startswith(start)
    diagram = report.diagram()
    assert "<svg" in diagram._repr_mimebundle_()["image/svg+xml"]
    assert diagram.render(tmp_path / "a", format="png", cleanup=True) == str(tmp_path / "a.png")
    assert not (tmp_path / "a").exists()
    diagram.render(outfile=tmp_path / "b.pdf")
    assert (tmp_path / "b.pdf").read_bytes().startswith(b"%PDF")


def skips_of(graph):
    edges = graph.edges(data="color")
    return [graph.nodes[target]["words"] for _, target, colour in edges if colour == SKIP]


def test_a_transformer_has_five_residuals_and_two_positional_encodings():
    with fxsum.empty_weights():
        model = Translator()
    graph = laid_out(fxsum.analyze(model, (1, 64), (1, 48)).diagram())
    assert skips_of(graph) == ["+"] * 5
    assert len(boxes(graph, "+ positions")) == 2


@pytest.mark.parametrize("style", ["detailed", "paper"])
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("diffusers:DiTTransformer2DModel", {"num_layers": 2}),
        ("transformers:deepseek_v3", {"num_hidden_layers": 2, "first_k_dense_replace": 0}),
    ],
)
def test_conditioning_and_shared_experts_are_no_residuals(name, config, style):
    model, args, kwargs = fxsum.build(name, config=config)
    diagram = fxsum.analyze(model, args=args, kwargs=kwargs).diagram(style=style)
    assert skips_of(laid_out(diagram)) == ["+", "+"]
    assert not re.search("DeepseekV3(Attention|DecoderLayer)", diagram.source)


def test_one_block_of_each_kind_is_open():
    assert skips_of(laid_out(zoo_report("resnet50").diagram())) == ["+"]
