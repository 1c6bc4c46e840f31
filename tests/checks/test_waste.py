"""Advice, whose price is held to a trace of the model with the change made."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsum
from fxsum.checks.mistakes import registry as mistakes
from fxsum.checks.waste import pricing, registry
from fxsum.dag.records import MISTAKES, WASTE
from tests.reference import Fn

STEP = {"mode": "train", "dtype": "bf16", "gpu": "a100"}
HEADS = (8, 4, 1024, 64)


def attention(step):
    return Fn(lambda s, x: step(*s.qkv(x).chunk(3, -1)), qkv=nn.Linear(64, 192))


def written_out(q, k, v):
    mask = torch.ones(1024, 1024, dtype=torch.bool).triu(1)
    scores = (q @ k.mT / 8).masked_fill(mask, -torch.inf)
    return F.dropout(scores.float().softmax(-1).to(q.dtype), 0.1) @ v


def stack(step):
    def forward(self, x):
        for layer in self.layers:
            x = step(layer(x))
        return x

    return Fn(forward, layers=nn.ModuleList(nn.Linear(1024, 1024) for _ in range(6)))


def logged(x):
    print(x.mean().item())
    return x.relu()


def unlogged(x):
    x.mean()
    return x.relu()


def language_model():
    def step(self, tokens):
        return F.cross_entropy(
            self.head(self.table(tokens)).flatten(0, 1).float(), tokens.flatten()
        )

    with fxsum.empty_weights():
        return Fn(step, table=nn.Embedding(32000, 256), head=nn.Linear(256, 32000))


def normed(bias):
    return nn.Sequential(nn.Conv2d(64, 64, 3, bias=bias), nn.BatchNorm2d(64))


def chain(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


def only(report, code):
    (found,) = [each for each in report.advice if each.code == code]
    return found


def peak_of(report):
    return report.training.peak_bytes if report.training else report.peak_bytes


@pytest.mark.parametrize("options", [STEP, STEP | {"mode": "eval"}], ids=["train", "eval"])
@pytest.mark.parametrize(
    ("code", "before", "after", "shape"),
    [
        (
            "unfused-attention",
            attention(written_out),
            attention(F.scaled_dot_product_attention),
            HEADS,
        ),
        ("bias-before-norm", normed(True), normed(False), (64, 64, 128, 128)),
        ("linear-chain", chain(1024, 4096, 512), chain(1024, 512), (16384, 1024)),
        ("unaligned", chain(768, 5003), chain(768, 5008), (16384, 768)),
        ("host-sync", stack(logged), stack(unlogged), (4096, 1024)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_price_is_what_the_change_saves(code, before, after, shape, options):
    old, new = (fxsum.analyze(model, shape, **options) for model in (before, after))
    advice = only(old, code)
    assert code not in [each.code for each in new.advice]
    assert advice.saved_seconds == pytest.approx(old.estimate.seconds - new.estimate.seconds, 0.15)
    saved = peak_of(old) - peak_of(new)
    assert advice.saved_bytes == pytest.approx(saved, 0.15, abs=0.002 * peak_of(old))


def test_whole_logits():
    old, new = (
        fxsum.analyze(language_model(), (8, 1024), fused_loss=fused, **STEP)
        for fused in (False, True)
    )
    saved = peak_of(old) - peak_of(new)
    assert only(old, "large-logits").saved_bytes == pytest.approx(saved, 0.05)
    assert not new.advice


def test_float32_products():
    def report(gpu):
        return fxsum.analyze(chain(4096, 4096), (4096, 4096), gpu=gpu)

    plain = report("a100")
    torch.set_float32_matmul_precision("high")
    try:
        fast = report("a100")
    finally:
        torch.set_float32_matmul_precision("highest")
    saved = plain.estimate.seconds - fast.estimate.seconds
    assert only(plain, "float32-products").saved_seconds == pytest.approx(saved)
    assert not fast.advice and not report(None).advice
    assert "float16" in only(report("t4"), "float32-products").message


def returns_its_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (chain(1024, 16, 1024), (4096, 1024)),
        (chain(1024, 10), (4096, 1024)),
        (attention(returns_its_weights), HEADS),
        (attention(lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v), HEADS),
        (Fn(lambda s, x: s.n(y := s.a(x)) + y, a=nn.Linear(8, 8), n=nn.BatchNorm1d(8)), (4, 8)),
        (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(5)), (4, 5, 8)),
        (nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8)), (4, 3, 8, 8)),
        (Fn(lambda s, x: s.a(s.a(x)), a=nn.Linear(8, 8)), (4, 8)),
        (stack(lambda x: x.relu() if torch.zeros(()) < 0.1 else x), (8, 1024)),
    ],
)
def test_no_waste(model, shape):
    assert not fxsum.analyze(model, shape, **STEP).advice


def test_torchs_attention_with_weights():
    model = Fn(lambda s, x: s.m(x, x, x)[0], m=nn.MultiheadAttention(64, 4, batch_first=True))
    assert (
        only(fxsum.analyze(model, (2, 256, 64)), "unfused-attention").saved_bytes > 2 * 4 * 256**2
    )


def test_order_and_a_saved_report(tmp_path):
    model = nn.Sequential(chain(64, 64, 64), attention(written_out))
    report = fxsum.analyze(model, HEADS, **STEP)
    assert report.advice[0].code == "unfused-attention" and len(report.advice) > 1
    assert report.advice[0].source.startswith("test_waste.py")
    report.save(tmp_path / "report.json")
    assert fxsum.load(tmp_path / "report.json").advice == report.advice
    assert pickle.loads(pickle.dumps(report)).advice == report.advice


def test_the_summary_names_waste_and_prices_none(monkeypatch):
    monkeypatch.delattr(pricing, "_saved_bytes")
    assert "bias-before-norm" in str(fxsum.analyze(normed(True), (2, 64, 8, 8))).splitlines()[-1]
    assert "Advice" not in str(fxsum.analyze(normed(False), (2, 64, 8, 8)))


def test_fit_offers_fused_attention_first():
    found = str(fxsum.fit(attention(written_out), (512, 4, 1024, 64), mode="train", gpu="t4"))
    assert "fused attention at test_waste.py" in found.splitlines()[0]


def test_each_code_is_declared():
    assert set(registry._RULES) == set(WASTE) and set(mistakes._RULES) < set(MISTAKES)
