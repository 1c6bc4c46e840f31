"""FLOPs as docs/counting.md defines them, and operators that fxsum does not know."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsum

N = 2 * 4 * 6 * 6
FLOPS = {
    "linear with bias": (nn.Linear(6, 5), 2 * N * 5 + N // 6 * 5),
    "convolution with bias": (nn.Conv2d(4, 3, 3), (2 * 36 + 1) * 2 * 3 * 16),
    "gelu": (nn.GELU(), N),
    "hardswish in place": (nn.Hardswish(inplace=True), N),
    "comparison": (lambda x: x > 0, N),
    "mean": (lambda x: x.mean(1), N),
    "softmax": (nn.Softmax(1), 5 * N),
    "layer norm": (nn.LayerNorm(6), 5 * N),
    "group norm": (nn.GroupNorm(2, 4), 5 * N),
    "instance norm": (nn.InstanceNorm2d(4), 5 * N),
    "rms norm": (nn.RMSNorm(6), 4 * N),
    "batch norm": (nn.BatchNorm2d(4), 2 * N),
    "max pool": (nn.MaxPool2d(3, 1), 9 * 2 * 4 * 16),
    "average pool": (nn.AvgPool2d((2, 3)), N),
    "global pool": (nn.AdaptiveAvgPool2d(1), N),
    "uneven pool": (nn.AdaptiveMaxPool2d(4), 2 * 4 * 16 * 4),
    "bilinear": (nn.Upsample(scale_factor=2, mode="bilinear"), 8 * 4 * N),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x, x), (4 * 6 + 5) * N),
    "moving data": (
        lambda x: torch.cat([x.mT.contiguous(), x.flip(0).half()]).repeat(2, 1, 1, 1),
        0,
    ),
    "dropout": (nn.Dropout(), 0),
}


@pytest.mark.parametrize("name", FLOPS)
def test_flops(name):
    model, flops = FLOPS[name]
    report = fxsum.analyze(model, (2, 4, 6, 6))
    assert (report.flops, report.exact) == (flops, True)


def test_flops_in_training_mode():
    model = nn.Sequential(nn.BatchNorm2d(4), nn.Dropout())
    assert (
        fxsum.analyze(model, (2, 4, 6, 6), mode="train").flops == 5 * N + N + 1
    )  # the count of batches


def test_torchs_own_samples_have_rules_and_real_shapes():
    x = torch.rand(2, 4, 6, 6, requires_grad=True)
    functions = [
        *(getattr(nn, name)() for name in nn.modules.activation.__all__ if name not in NEED_SIZES),
        nn.Threshold(0, 1), nn.LPPool2d(2, 2), nn.LocalResponseNorm(2), nn.PixelShuffle(2),
        nn.Unfold(2), nn.ReflectionPad2d(1), nn.FractionalMaxPool2d(2, 3), nn.ChannelShuffle(2),
        nn.Upsample(7, mode="bicubic"), nn.AlphaDropout(), nn.Dropout2d(), nn.AvgPool3d(2),
        lambda x: F.grid_sample(x, x[..., :2], align_corners=False), F.normalize,
        lambda x: F.cross_entropy(x, x[:, 0].long()), lambda x: F.mse_loss(x, x * 2),
        lambda x: F.binary_cross_entropy_with_logits(x, x.detach()), lambda x: torch.cdist(x, x),
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x)), lambda x: x.topk(2).values, torch.std,
        lambda x: x.sort().values.cumsum(0).roll(1).tril(), torch.linalg.inv, torch.linalg.svdvals,
        lambda x: x.index_add(0, torch.tensor([1, 0]), x), lambda x: x.logsumexp(1).diagonal(),
        lambda x: x.scatter(1, x.long(), x).gather(1, x.long()), lambda x: x.unfold(2, 2, 1) * 2,
    ]  # fmt: skip
    for function in functions:
        report = fxsum.analyze(function, x, mode="train")
        assert report.outputs[0].shape == function(x).shape, function
        assert report.exact, report.notes


NEED_SIZES = ("Threshold", "MultiheadAttention")


def _custom(name, with_shape_rule):
    @torch.library.custom_op(f"fxsum_tests::{name}", mutates_args=())
    def mix(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x @ weight

    if with_shape_rule:
        mix.register_fake(lambda x, weight: x.new_empty(len(x), weight.shape[1]))
    return mix


@pytest.mark.parametrize("with_shape_rule", [True, False])
def test_teaching_an_operator(with_shape_rule):
    mix = _custom(f"mix_{with_shape_rule}", with_shape_rule)
    report = fxsum.analyze(lambda x, w: mix(x, w), (3, 4), (4, 5))
    assert (report.macs, report.exact, report.outputs[0].shape) == (0, False, (3, 5))
    assert [note.code for note in report.notes] == ["uncounted"]
    assert f"fxsum_tests::mix_{with_shape_rule}" in str(report)

    @fxsum.register_cost(mix)
    def mix_cost(call):
        return fxsum.Cost(macs=call.output.numel * call.argument("x").shape[-1])

    report = fxsum.analyze(lambda x, w: mix(x, w), (3, 4), (4, 5))
    assert (report.macs, report.flops, report.exact) == (60, 120, True)


def test_an_operator_with_no_meta_kernel_is_named_past_the_cap():
    mix = _custom("mix_huge", with_shape_rule=False)
    with pytest.raises(fxsum.TraceError, match=r"fxsum_tests::mix_huge.*register_fake"):
        fxsum.analyze(lambda x, w: mix(x, w), (2**30, 4), (4, 5))


def test_an_unknown_operator_whose_shape_follows_values_is_not_exact():
    @torch.library.custom_op("fxsum_tests::positives", mutates_args=())
    def positives(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    fxsum.register_cost("fxsum_tests::positives")(lambda call: fxsum.Cost())
    assert not fxsum.analyze(lambda x: positives(x), (9,)).exact
    assert fxsum.analyze(lambda x: positives(x), torch.ones(9)).exact


def test_a_faulty_rule_is_named():
    mix = _custom("mix_faulty", with_shape_rule=True)
    fxsum.register_cost(mix)(lambda call: 7)
    with pytest.raises(fxsum.FxsumError, match=r"mix_faulty returned 7"):
        fxsum.analyze(lambda x, w: mix(x, w), (3, 4), (4, 5))


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_profilers_marks_leave_no_row(mode):
    layer = nn.Linear(4, 5)

    def marked(x):
        with torch.profiler.record_function("step"):
            return layer(x)

    report = fxsum.analyze(marked, (3, 4), mode=mode)
    assert [name for _, name in report.graph.nodes(data="name")] == ["x", "linear", "output"]
    assert (report.macs, report.exact) == (60, True)


def test_torchs_samples_of_every_operator_and_module():
    pytest.importorskip("expecttest")
    script = Path(__file__).with_name("sample_sweep.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["good"] > 2000 and found["bad"] >= 688
    assert (found["wrong"], found["refused"], found["uncounted"]) == ([], [], [])
    # Those that remain mix a meta tensor with a real one, as a weightless model does.
    assert set(found["accepted"]) <= {"gradient"}
