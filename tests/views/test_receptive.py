"""Receptive fields, against the pixels that really get a gradient."""

import random

import networkx as nx
import pytest
import torch
from torch import nn

import fxsum
from tests.reference import Fn


def real_field(model, side):
    """The widest span of pixels behind any of the middle few outputs."""
    model, spans = model.double().eval(), []
    x = torch.ones(1, 2, side, side, dtype=torch.double, requires_grad=True)
    with torch.no_grad():
        for weight in model.parameters():
            weight.fill_(0.5)
    y = model(x)
    for shift in range(min(4, y.shape[2] // 2, y.shape[3] // 2) or 1):
        pixel = y[0, 0, y.shape[2] // 2 - shift, y.shape[3] // 2 - shift]
        seen = torch.autograd.grad(pixel, x, retain_graph=True)[0][0].sum(0).nonzero()
        spans.append(seen.amax(0) - seen.amin(0) + 1)
    return tuple(torch.stack(spans).amax(0).tolist())


def random_layer(rng):
    kernel = rng.choice([1, 2, 3, (1, 5), (3, 1)])
    return rng.choice(
        [
            nn.Conv2d(2, 2, kernel, rng.choice([1, 2, (1, 2)]), dilation=rng.choice([1, 2])),
            nn.AvgPool2d(rng.choice([2, 3]), rng.choice([None, 1])),
            Fn(lambda s, x: x + s.c(x).relu(), c=nn.Conv2d(2, 2, 3, padding=1)),
            Fn(lambda s, x: s.a(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), a=nn.Linear(2, 2)),
            Fn(lambda x: x.transpose(2, 3)),
            nn.BatchNorm2d(2),
        ]
    )


@pytest.mark.parametrize("seed", range(25))
def test_random_networks(seed):
    rng = random.Random(seed)
    model = nn.Sequential(nn.Conv2d(2, 2, 3), *(random_layer(rng) for _ in range(3)))
    field = fxsum.analyze(model, (1, 2, 240, 240)).modules[""].receptive_field
    assert field == real_field(model, 240)


@pytest.mark.parametrize(
    "up",
    [nn.ConvTranspose2d(2, 2, 2, 2), nn.ConvTranspose2d(2, 2, 4, 2), nn.Upsample(scale_factor=2)],
)
def test_upsampling(up):
    model = nn.Sequential(nn.Conv2d(2, 2, 3, 2), up, nn.Conv2d(2, 2, 3))
    assert fxsum.analyze(model, (1, 2, 64, 64)).modules[""].receptive_field == real_field(model, 64)


def test_a_classifier():
    layers = nn.Conv1d(2, 2, 5, 2), nn.MaxPool1d(2), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    report = fxsum.analyze(nn.Sequential(*layers, nn.Linear(2, 3)), (1, 2, 35))
    fields = [report.modules[str(at)].receptive_field for at in range(5)]
    assert fields == [(5,), (7,), (35,), None, None]
    records = report.records(columns=["receptive_field"])
    assert [record["receptive_field"] for record in records] == ["5", "7", "35", "", ""]
    assert "Receptive field" in report.tree(columns=["receptive_field"])


def test_graphml(tmp_path):
    report = fxsum.analyze(nn.Sequential(nn.Linear(8, 4), nn.ReLU()), (2, 8))
    report.save(tmp_path / "net.graphml")
    graph = nx.read_graphml(tmp_path / "net.graphml", node_type=int)
    assert list(graph.edges(data="nbytes")) == [(0, 1, 64), (1, 2, 32), (2, 3, 32)]
    assert (graph.nodes[1]["macs"], graph.nodes[1]["outputs"]) == (2 * 8 * 4, "2×4 float32")
