"""A folded view says nothing untrue of how the model is put together."""

import os
import subprocess
import sys

import networkx as nx
import pytest
import torch
from torch import nn

import fxsum
from fxsum.views.diagram.palette import SKIP, swatch_of
from tests.views.models import Block, block_params, boxes, laid_out, stack
from tests.views.test_sums import check_sums


class Wired(nn.Module):
    def __init__(self, wiring, layers):
        super().__init__()
        self.wiring = wiring
        self.layers = nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.wiring(self.layers, *inputs)


def wired(wiring, layers, *inputs):
    report = fxsum.analyze(Wired(wiring, layers), *(inputs or [(2, 8)]))
    check_sums(report)
    return report


def blocks(count):
    return [Block() for _ in range(count)]


def concatenated(layers, x):
    return torch.cat([layer(x) for layer in layers], -1)


def summed(layers, x):
    total = torch.zeros_like(x)
    for layer in layers:
        total = total + layer(x)
    return total


def residual(layers, x):
    for layer in layers:
        x = x + layer(x)
    return x


@pytest.mark.parametrize(
    ("wiring", "is_parallel"), [(concatenated, True), (summed, True), (residual, False)]
)
def test_branches_are_told_from_a_stack(wiring, is_parallel):
    report = wired(wiring, blocks(5))
    assert laid_out(report.diagram()).graph["frames"][0].startswith("×5")
    for depth in (None, 1):
        assert ("in parallel" in report.diagram(depth=depth).source) == is_parallel


def test_what_joins_folded_branches_is_drawn():
    assert boxes(laid_out(wired(concatenated, blocks(5)).diagram()), "cat")


def test_two_towers_do_not_mix_their_inputs():
    report = wired(lambda layers, a, b: (layers[0](a), layers[1](b)), blocks(2), (2, 8), (2, 8))
    graph = laid_out(report.diagram())
    (first,) = boxes(graph, "input0")
    assert [nx.has_path(graph, first, end) for end in boxes(graph, "output")] == [True, False]


def test_blocks_that_are_wired_differently_stay_apart():
    def block(is_residual):
        def wiring(layers, x):
            y = layers[0](x)
            return (x if is_residual else y) + y.relu()

        return Wired(wiring, [nn.Linear(8, 8)])

    model = nn.Sequential(*map(block, [True] * 3 + [False] * 2))
    graph = laid_out(fxsum.analyze(model, (2, 8)).diagram())
    assert [frame.split()[0] for frame in graph.graph["frames"]] == ["×3", "×2"]
    assert [graph.in_degree(box) for box in boxes(graph, "+")] == [2, 2]


def test_a_loop_around_a_stack():
    report = wired(lambda layers, x: nn.Sequential(*[*layers] * 3)(x), blocks(4))
    outer, inner = laid_out(report.diagram()).graph["frames"]
    assert outer.startswith("×3 weights shared")
    assert inner.startswith("×4 layers.0-3")
    assert report.tree().count("├─ up") == 1
    (up,) = (row for row in report.records(fold=True) if row["module"] == "layers.0.up")
    assert (up["count"], up["params"], up["macs"]) == (12, 4 * 144, 12 * 256)
    assert report.params == 4 * block_params()


def test_a_tied_layer_says_why_it_has_no_parameters():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10, bias=False))
    model[1].weight = model[0].weight
    graph = laid_out(fxsum.analyze(model, (2, 3)).diagram())
    assert boxes(graph, "1 Linear 480 MACs · weights shared")
    assert "shared" not in stack([16] * 3).diagram().source


def test_attention_that_is_written_out_has_its_colour():
    def attend(layers, x):
        return (layers[0](x) @ x.T).softmax(-1) @ x

    def route(layers, x):
        return layers[0](x).softmax(-1) @ x.T

    model = nn.Sequential(Wired(attend, [nn.Linear(8, 8)]), Wired(route, [nn.Linear(8, 8)]))
    graph = laid_out(fxsum.analyze(model, (2, 8)).diagram(depth=1))
    fills = [graph.nodes[boxes(graph, f"{at} Wired")[0]]["fill"] for at in range(2)]
    assert fills == [swatch_of("attention").fill, swatch_of("linear").fill]


def test_dense_connections_are_skips_and_not_conditioning():
    def dense(layers, x):
        features = [layers[0](x)]
        for layer in layers[1:]:
            features.append(layer(torch.cat(features, -1)))
        return torch.cat(features, -1)

    report = wired(dense, [nn.Linear(8 * max(at, 1), 8) for at in range(5)])
    graph = laid_out(report.diagram())
    (first,) = boxes(graph, "layers.0")
    assert [colour for *_, colour in graph.out_edges(first, data="color")].count(SKIP) == 4


def test_a_bundle_counts_its_layers_and_feeds_none_of_its_neighbours():
    def embed(layers, ids):
        return torch.cat([layer(ids[:, at]) for at, layer in enumerate(layers)], -1)

    tables = [nn.Embedding(10 + at, 8) for at in range(26)]
    graph = laid_out(wired(embed, tables, torch.zeros(2, 26, dtype=torch.long)).diagram())
    (bundle,) = boxes(graph, "layers.0-")
    label, size = graph.nodes[bundle]["words"].split()[:2]
    assert size == f"({int(label.partition('-')[2]) + 1}"
    assert list(graph.successors(bundle)) == boxes(graph, "cat")


def test_the_cache_box_leaves_counters_out_of_its_count():
    transformers = pytest.importorskip("transformers")
    config = transformers.MistralConfig(num_hidden_layers=2, sliding_window=4)
    with fxsum.empty_weights():
        model = transformers.MistralModel(config)
    graph = laid_out(fxsum.analyze(model, (1, 8)).diagram())
    assert boxes(graph, "cache 4 tensors")


def test_a_failure_does_not_make_an_input_useless():
    with pytest.raises(fxsum.TraceError) as caught:
        fxsum.analyze(nn.Linear(3, 3), (2, 8))
    assert "unused before the failure" in caught.value.partial.diagram().source


def test_names_with_very_long_numbers():
    model = nn.Sequential()
    for at in range(3):
        model.add_module("1" * 5000 + str(at), nn.Linear(4, 4))
    assert "×3" in str(fxsum.analyze(model, (2, 4)))


def test_the_bundled_graphviz_draws_quietly(tmp_path):
    stack([16]).save(tmp_path / "a.json")
    script = "import fxsum; fxsum.load('a.json').save('a.png')"
    # A new process, as Fontconfig reads its files once.
    run = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": ""},
        capture_output=True,
        check=True,
    )
    assert run.stderr == b""
