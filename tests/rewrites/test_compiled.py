"""`compiled=True`, by formula and against torch's own partitioner."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsum
from tests.reference import Fn, small_llama

ROWS, WIDTH = 1024, 64
TENSOR = ROWS * WIDTH * 4  # bytes


def step(model, *inputs, **options):
    return fxsum.analyze(model, *inputs, mode="train", compiled=True, **options)


def between_products(function, **parts):
    layers = {name: nn.Linear(WIDTH, WIDTH, bias=False) for name in "ab"}
    return Fn(lambda net, x: net.b(function(net, net.a(x))), **layers, **parts)


def test_it_saves_what_the_partitioner_does():
    pytest.importorskip("timm")
    from benchmarks.compiled import partitioned_bytes

    def mixed(net, x):
        x = x + net.c(net.norm(x).softmax(-1))
        return F.gelu(x) * F.dropout(net.c(x).relu())

    model = between_products(mixed, c=nn.Linear(WIDTH, WIDTH), norm=nn.LayerNorm(WIDTH))
    x = torch.ones(ROWS, WIDTH)
    real = partitioned_bytes(model, x)
    assert step(model, x).training.saved_bytes == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize(
    "function, tensors",
    [
        (lambda net, x: x.sin().cos().tanh(), 3),  # both layers' inputs, and the chain's
        (lambda net, x: x.relu(), 2),
        (lambda net, x: x.relu() + 1, 2.25),  # and a mask of bytes
        (lambda net, x: F.dropout(x), 2.25),
    ],
)
def test_cheap_work_is_recomputed(function, tensors):
    report = step(between_products(function), (ROWS, WIDTH))
    assert report.training.saved_bytes == tensors * TENSOR


def test_fused_work_has_no_temporaries():
    model = between_products(lambda net, x: (x.double().sin() * x.double().cos()).float())
    eager, compiled = (fxsum.analyze(model, (ROWS, WIDTH), compiled=on) for on in (False, True))
    # The call's input, and a product's operand and result.
    assert compiled.peak_bytes - compiled.param_bytes == 3 * TENSOR
    assert eager.peak_bytes > 2 * compiled.peak_bytes
    assert compiled.macs == eager.macs


def test_all_gradients_are_made_before_any_is_added():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(8)))
    report = step(model, (1, WIDTH), accumulation=2)
    assert report.training.peak_bytes == pytest.approx(3 * report.param_bytes, rel=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"checkpointing": True},
        {"checkpointing": "selective", "fused_loss": True},
        {"lora": 4, "quantize": "nf4", "autocast": "bf16"},
        {"devices": 2, "sharding": "fsdp", "tensor_parallel": 2},
    ],
    ids=str,
)
def test_it_combines(options, tmp_path):
    model, ids = small_llama(), fxsum.Spec((2, 128), torch.long)
    options = {"mode": "train", "framework": "transformers", "optimizer": "adamw", **options}
    eager, compiled = (
        fxsum.analyze(model, ids, compiled=on, gpu="h100", **options) for on in (False, True)
    )
    for name in "backward_macs", "grad_bytes", "optimizer_bytes":
        assert getattr(compiled.training, name) == getattr(eager.training, name)
    held = compiled.training
    least = held.param_bytes + held.optimizer_bytes + held.saved_bytes
    assert least < held.peak_bytes < eager.training.peak_bytes
    estimate = compiled.estimate
    assert estimate.seconds == estimate.compiled_seconds < eager.estimate.seconds
    assert compiled.modules[""].seconds == pytest.approx(estimate.seconds)
    compiled.save(tmp_path / "report.json")
    assert fxsum.load(tmp_path / "report.json") == compiled


def test_only_the_models_own_thread_is_told_that_it_compiles():
    answers = []

    def ask():
        answers.append(torch.compiler.is_compiling())

    def forward(x):
        other = threading.Thread(target=ask)
        ask(), other.start(), other.join()
        return x + 1

    fxsum.analyze(Fn(forward), (2,), compiled=True)
    ask()
    assert answers[-3:] == [True, False, False]


def test_fit_offers_each_switch_that_is_enough():
    with fxsum.empty_weights():
        model = small_llama(vocab_size=4096, intermediate_size=1024, num_hidden_layers=4)
    ids, options = fxsum.Spec((1, 4096), torch.long), {"mode": "train", "framework": "transformers"}
    needed = fxsum.analyze(model, ids, gpu="h100", **options).estimate.memory_bytes
    gpu = fxsum.Gpu("small", needed / 2**30 - 0.01, 100, 1)
    ways = fxsum.fit(model, ids, gpu=gpu, **options).ways
    switches = [{"fused_loss": True}, {"compiled": True}, {"checkpointing": "selective"}]
    assert [way.options for way in ways[:3]] == switches
    assert all(way.report.estimate.fits for way in ways)
