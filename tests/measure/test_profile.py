"""`profile` runs a copy, and its times go to the modules that took them."""

import random
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsum
from fxsum.measure import joining
from fxsum.report import measurements_of
from tests.reference import Fn, small_llama, snapshot


def convolutional():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.LazyLinear(4))


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "train", "optimizer": "adamw"}, {"dtype": "float64"}, {"autocast": "bf16"}],
    ids=str,
)
def test_all_is_left_as_it_was(options):
    model = Fn(lambda s, x: s.net(x.mul_(random.random())), net=convolutional())
    x = torch.rand(4, 3, 8, 8)
    before = snapshot(model), x.tolist(), torch.get_rng_state().tolist(), random.getstate()
    report = fxsum.profile(model, x, **options)
    assert (
        snapshot(model),
        x.tolist(),
        torch.get_rng_state().tolist(),
        random.getstate(),
    ) == before
    assert report.modules[""].measured_seconds == pytest.approx(report.measured.seconds)
    assert all(report.modules[f"net.{at}"].measured_seconds > 0 for at in (0, 1, 2, 5))


def test_a_closure_reaches_only_the_copy():
    layer, scale = nn.Linear(4, 4), torch.ones(4, requires_grad=True)
    before = snapshot(layer)
    fxsum.profile(lambda x: layer(x) * scale, (2, 4), mode="train", optimizer="sgd")
    assert snapshot(layer) == before and scale.grad is None


def test_a_write_to_an_outside_tensor_is_taken_back():
    total = torch.zeros(2, 4)
    fxsum.profile(lambda x: total[1].add_(x), (4,))
    assert not total.any()


def test_the_peak_of_a_call():
    report = fxsum.profile(nn.Sequential(nn.Linear(64, 256), nn.Tanh()), (128, 64))
    assert report.measured.peak_bytes == 4 * (64 * 256 + 256 + 128 * 64 + 2 * 128 * 256)


def test_the_peak_of_a_step():
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256))
    report = fxsum.profile(model, (64, 256), mode="train", optimizer="adamw-fused")
    assert report.measured.peak_bytes == pytest.approx(report.training.peak_bytes, 0.05)


def test_each_operator_and_its_gradient_go_to_their_module(monkeypatch):
    """With a count of matrix products in place of each time, the join has one right answer."""

    def products(event):
        own = event.name in ("aten::addmm", "aten::mm")
        return own + sum(map(products, event.cpu_children))

    monkeypatch.setattr(
        torch.autograd.profiler_util.FunctionEvent, "cpu_time_total", property(products)
    )
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    report = fxsum.profile(model, (2, 4), mode="train")
    shares = [report.modules[name].measured_seconds / report.measured.seconds for name in "012"]
    assert shares == pytest.approx([2 / 5, 0, 3 / 5])  # the input needs no gradient


def test_a_fused_kernel_is_spread_over_its_module():
    traced = measurements_of(fxsum.analyze(nn.Sequential(nn.TransformerEncoderLayer(8, 2)), (3, 8)))
    shares = joining.shares_of(traced, {("0", "transformer_encoder_layer_fwd"): 1.0})
    assert sum(shares) == pytest.approx(1)
    inside = [share for share, node in zip(shares, traced.nodes, strict=True) if node["macs"]]
    assert all(inside)


def test_a_language_model_with_its_loss(tmp_path):
    report = fxsum.profile(
        small_llama(), (2, 8), mode="train", framework="transformers", gpu="a100"
    )
    assert "Measured" in report.tree() and "Est. time" in report.tree(width=200)
    assert report.diagram(heat="measured_seconds").source
    for suffix in "json", "html", "csv", "md", "graphml":
        report.save(tmp_path / f"report.{suffix}")
    loaded = fxsum.load(tmp_path / "report.json")
    assert (loaded.measured, loaded.modules) == (report.measured, report.modules)


def weightless():
    with fxsum.empty_weights():
        return nn.Linear(8, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fxsum.profile(weightless(), (2, 8)), "has no weights"),
        (lambda: fxsum.profile(nn.Linear(8, 8), (2**40, 8)), "A real run needs 64 TiB"),
        (lambda: fxsum.profile(nn.Linear(8, 8)), "needs an input"),
        (lambda: fxsum.profile(nn.Linear(8, 8), (2, 8), quantize="int8"), "cannot take quantize"),
        (lambda: fxsum.profile(lambda x: F.cross_entropy(x, torch.tensor([9])), (1, 4)), "label 9"),
        (lambda: fxsum.profile(lambda x: torch.linalg.cholesky(-x), (4, 4)), "real run failed"),
        (lambda: fxsum.analyze(nn.ReLU(), (2,)).tree(sort="measured_seconds"), "fxsum.profile"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(fxsum.FxsumError, match=message):
        call()


def test_it_goes_by_the_memory_that_is_free(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100))
    with pytest.raises(fxsum.FxsumError, match="100 B free"):
        fxsum.profile(nn.Linear(8, 8), (2, 8))
