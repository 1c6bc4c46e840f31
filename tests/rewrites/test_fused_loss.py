"""A fused loss, by formula and against Liger Kernel's published peaks."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsum
from tests.reference import Fn, small_llama

MIB = 2**20
TOKENS, VOCABULARY = 2048, 32_000
LOGITS = TOKENS * VOCABULARY  # elements


def step(model, *inputs, **options):
    return fxsum.analyze(model, *inputs, mode="train", **options)


def cross_entropy(scores):
    rows = scores.flatten(0, -2)
    return F.cross_entropy(rows, torch.zeros(len(rows), dtype=torch.long))


@pytest.mark.parametrize("rows, measured_mib", [(4096, 4245.55), (32_768, 5794.63)])
def test_ligers_peaks(rows, measured_mib):
    """From linkedin/Liger-Kernel at ead96b6, whose benchmark also holds an unused second layer."""
    with fxsum.empty_weights():
        head = nn.Linear(4096, 128_256, bias=False).bfloat16()
    x = torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta", requires_grad=True)
    report = step(head, x, loss=cross_entropy, fused_loss=True, accumulation=2)
    peak = report.training.peak_bytes + report.param_bytes
    assert peak / MIB == pytest.approx(measured_mib, rel=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora": 4, "quantize": "nf4"},
        {"autocast": "bf16", "optimizer": "adamw"},
        {"devices": 2, "sharding": "fsdp"},
        {"tensor_parallel": 2},
    ],
    ids=str,
)
def test_the_work_stays_and_the_logits_go(options, tmp_path):
    with fxsum.empty_weights():
        model = small_llama(vocab_size=VOCABULARY, num_hidden_layers=1)
    ids = fxsum.Spec((1, TOKENS), torch.long)
    plain, fused = (
        step(model, ids, framework="transformers", fused_loss=on, **options) for on in (False, True)
    )
    held = fused.training.peak
    assert held.activations + held.temporaries < 2 * LOGITS < plain.training.saved_bytes
    assert plain.training.saved_bytes - fused.training.saved_bytes == pytest.approx(
        4 * LOGITS, rel=0.001
    )
    for name in "backward_macs", "grad_bytes", "optimizer_bytes":
        assert getattr(fused.training, name) == getattr(plain.training, name)
    fused.save(tmp_path / "report.json")
    assert fxsum.load(tmp_path / "report.json") == fused


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits: cross_entropy(30 * torch.tanh(logits[:, :-1].float() / 30)),
        lambda logits: cross_entropy(logits) + logits.logsumexp(-1).square().mean(),
        lambda logits: F.nll_loss(logits[0].log_softmax(-1), torch.zeros(TOKENS, dtype=torch.long)),
        lambda logits: F.cross_entropy(logits.mT, torch.zeros(1, TOKENS, dtype=torch.long)),
    ],
    ids=["soft cap", "z-loss", "in two steps", "classes first"],
)
@pytest.mark.parametrize("lora", [None, 4])
def test_a_loss_of_ones_own(loss, lora):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, VOCABULARY))
    report = step(model, (1, TOKENS, 16), loss=loss, fused_loss=True, lora=lora)
    assert report.training.peak_bytes < 4 * LOGITS / 8


def test_a_weights_gradient_of_the_logits_size_stays_whole():
    head = nn.Linear(256, 4096, bias=False)
    report = step(head, (256, 256), loss=cross_entropy, fused_loss=True, autocast="bf16")
    # The weight, and its gradient in bfloat16 and in float32.
    assert report.training.peak_bytes >= (4 + 2 + 4) * head.weight.numel()


def test_it_needs_cross_entropy_on_a_linear_layer():
    with pytest.raises(fxsum.FxsumError, match="fused_loss= needs a linear layer"):
        step(nn.Linear(8, 8), (4, 8), fused_loss=True)
    twice = Fn(lambda net, x: cross_entropy(y := net.a(x)) + net.a(y).sum(), a=nn.Linear(8, 8))
    with pytest.raises(fxsum.FxsumError, match="multiplies them again"):
        step(twice, (4, 8), fused_loss=True)
