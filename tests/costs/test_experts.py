"""Active parameters, however a router and its experts are written."""

import pytest
import torch
from torch import nn

import fxsum
from tests.reference import Fn

COUNT, WIDTH = 4, 16
EXPERT = WIDTH * WIDTH
CHOICES = {
    "topk": (2, lambda scores: scores.topk(2).indices),
    "sort": (2, lambda scores: scores.sort(descending=True)[1][:, :2]),
    "argsort": (3, lambda scores: scores.argsort()[:, -3:]),
    "argmax": (1, lambda scores: scores.argmax(-1, keepdim=True)),
    "max": (1, lambda scores: scores.max(-1)[1][:, None]),
}


def layers():
    return nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(COUNT))


EXPERTS = {
    "modules": (layers, lambda held, n, x: held[n](x)),
    "parameters": (
        lambda: nn.ParameterList(torch.randn(WIDTH, WIDTH) for _ in range(COUNT)),
        lambda held, n, x: x @ held[n],
    ),
    "stacked": (
        lambda: nn.Parameter(torch.randn(COUNT, WIDTH, WIDTH)),
        lambda held, n, x: x @ held[n],
    ),
    "flat": (
        lambda: nn.Parameter(torch.randn(COUNT * WIDTH, WIDTH)),
        lambda held, n, x: x @ held.chunk(COUNT)[n],
    ),
}


def dispatched(run, chosen, x):
    out = torch.zeros_like(x)
    for n in range(COUNT):
        rows = (chosen == n).any(-1).nonzero()[:, 0]
        out.index_add_(0, rows, run(n, x[rows]))
    return out


def overwritten(run, chosen, x):
    for n in range(COUNT):
        rows = (chosen == n).any(-1)
        x[rows] = run(n, x[rows])
    return x


def masked(run, chosen, x):
    return sum(run(n, x) * (chosen == n).any(-1, keepdim=True) for n in range(COUNT))


def by_python(run, chosen, x):
    return sum(run(n, x) for n in chosen[0].tolist())


@pytest.mark.parametrize("mix", [dispatched, overwritten, masked, by_python])
@pytest.mark.parametrize("storage", EXPERTS)
@pytest.mark.parametrize("choice", CHOICES)
def test_active_parameters(choice, storage, mix):
    (picks, choose), (make, run) = CHOICES[choice], EXPERTS[storage]

    def forward(m, x):
        return mix(lambda n, rows: run(m.experts, n, rows), choose(m.gate(x)), x)

    model = Fn(forward, gate=nn.Linear(WIDTH, COUNT, bias=False), experts=make())
    assert fxsum.analyze(model, (6, WIDTH)).active_params == WIDTH * COUNT + picks * EXPERT


def test_shared_experts_stay_active():
    def forward(m, x):
        routed = dispatched(lambda n, rows: m.experts[n](rows), m.gate(x).topk(2).indices, x)
        return routed + sum(each(x) for each in m.shared)

    model = Fn(forward, gate=nn.Linear(WIDTH, COUNT), experts=layers(), shared=layers())
    report = fxsum.analyze(model, (6, WIDTH))
    assert report.params - report.active_params == 2 * EXPERT


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: sum(each(x * m.gate(x).max(-1, keepdim=True)[0]) for each in m.layers),
        lambda m, x: (m.gate(x).argmax(-1), [each(x) for each in m.layers]),
        lambda m, x: m.layers(m.codes(m.gate(x).argmax(-1))),
        lambda m, x: m.gate(m.layers(x)).topk(2),
    ],
    ids=["pooling", "heads", "codebook", "classes"],
)
def test_what_is_no_router(forward):
    members = {"gate": nn.Linear(WIDTH, COUNT), "codes": nn.Embedding(COUNT, WIDTH)}
    report = fxsum.analyze(Fn(forward, layers=nn.Sequential(*layers()), **members), (6, WIDTH))
    assert report.active_params == report.params


@pytest.mark.parametrize(
    ("scores", "choose", "idle"),
    [
        (COUNT + 1, lambda m, scores: scores.topk(1).indices, COUNT * EXPERT * 4 // 5),
        (COUNT + 1, lambda m, scores: scores[:, :COUNT].topk(1).indices, 3 * EXPERT),
        (COUNT, lambda m, scores: m.table[torch.arange(6)], 2 * EXPERT),
    ],
    ids=["a choice to skip", "a score for a shared expert", "a table by token"],
)
def test_other_routers(scores, choose, idle):
    def forward(m, x):
        chosen = choose(m, scores := m.gate(x))
        weights = scores.gather(1, chosen).sum(1, keepdim=True)
        return weights * dispatched(lambda n, rows: rows @ m.experts[n], chosen, x)

    members = {"gate": nn.Linear(WIDTH, scores), "table": torch.randint(COUNT, (9, 2))}
    report = fxsum.analyze(Fn(forward, experts=EXPERTS["stacked"][0](), **members), (6, WIDTH))
    assert report.params - report.active_params == idle
