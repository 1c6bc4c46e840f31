"""Code that was written for a GPU, on a machine that may have none."""

import pytest
import torch
from torch import nn

import fxsum
from fxsum.costs import registry
from tests.reference import Fn, pretend_ranks


def test_streams_and_events():
    def step(self, x):
        side, done = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side), torch.cuda.device(0):
            other = self.right(x)
            other.record_stream(side), done.record()
        done.synchronize(), torch.cuda.empty_cache()
        return self.left(x) + other

    names = dict(vars(torch.cuda))
    report = fxsum.analyze(Fn(step, left=nn.Linear(8, 8), right=nn.Linear(8, 8)), (2, 8))
    assert (report.macs, report.exact) == (2 * 2 * 8 * 8, True)
    assert names.items() <= vars(torch.cuda).items()


def asserting(x):
    assert x.is_cuda


def comparing(x):
    if x.device.type != "cuda":
        raise ValueError("this layer needs a GPU")


def asking(x):
    assert torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


@pytest.mark.parametrize("guard", [asserting, comparing, asking])
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_guard_that_wants_a_gpu(guard, mode):
    def step(self, x):
        guard(x)
        x = torch.utils.checkpoint.checkpoint(self.layer, x, use_reentrant=False)
        return x + torch.zeros(4, device=x.device)

    assert fxsum.analyze(Fn(step, layer=nn.Linear(8, 4)), (2, 8), mode=mode).macs == 64


def test_cuda_in_a_constructor():
    with fxsum.empty_weights():
        layer = nn.Linear(8, 4, device=torch.cuda.current_device())
        model = Fn(
            lambda self, x: self.side.synchronize() or self.layer(x),
            layer=layer,
            side=torch.cuda.Stream(),
        )
    assert fxsum.analyze(model, (2, 8)).macs == 64


def test_sync_batch_norm_counts_as_a_plain_one():
    def step_with(norm):
        return fxsum.analyze(nn.Sequential(nn.Conv2d(3, 4, 3), norm), (2, 3, 8, 8), mode="train")

    with pretend_ranks():
        synced = step_with(nn.SyncBatchNorm(4))
    plain = step_with(nn.BatchNorm2d(4))
    assert (synced.flops, synced.training) == (plain.flops, plain.training)


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_triton_launch(mode, monkeypatch):
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(registry, "_rules", dict(registry._rules))

    @triton.jit
    def double(source, target, size: triton.language.constexpr):
        at = triton.language.arange(0, size)
        triton.language.store(target + at, 2 * triton.language.load(source + at))

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = torch.empty_like(x)
            double[(1,)](x, out, size=x.numel())
            return out

        @staticmethod
        def backward(ctx, grad):
            return Double.forward(ctx, grad)

    model = Fn(lambda self, x: Double.apply(self.layer(x)), layer=nn.Linear(4, 64, False))
    report = fxsum.analyze(model, (1, 4), mode=mode)
    assert (report.flops, report.exact) == (512, False)
    assert "triton::double has no cost rule" in report.notes[0].message
    assert [report.graph.nodes[source]["name"] for source in report.graph.pred[4]] == ["double"]

    fxsum.register_cost(double)(lambda call: fxsum.Cost(flops=call.argument("size")))
    report = fxsum.analyze(model, (1, 4), mode=mode)
    assert (report.flops, report.exact) == (512 + 64, True)
    assert mode == "eval" or report.training.backward_flops == 512 + 64


# As flash-attn 2.7 declares them, less the arguments that change no cost.
flash = torch.library.Library("flash_attn", "FRAGMENT")
flash.define("_flash_attn_forward(Tensor q, Tensor k, Tensor v) -> Tensor")
flash.define("_flash_attn_backward(Tensor dout, Tensor q, Tensor k, Tensor v) -> Tensor")
flash.define(
    "_flash_attn_varlen_forward(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, "
    "Tensor cu_seqlens_k) -> Tensor"
)
for name in "forward", "backward", "varlen_forward":
    flash.impl(f"_flash_attn_{name}", lambda first, *_: torch.empty_like(first), "Meta")


def test_flash_attention_counts_as_attention():
    query, key = (2, 5, 4, 8), (2, 7, 2, 8)
    scores = 2 * 4 * 5 * 7
    forward = fxsum.analyze(
        lambda *qkv: torch.ops.flash_attn._flash_attn_forward(*qkv), query, key, key
    )
    assert (forward.macs, forward.flops, forward.exact) == (16 * scores, 37 * scores, True)
    assert forward.graph.nodes[3]["family"] == "attention"
    backward = fxsum.analyze(
        lambda *all: torch.ops.flash_attn._flash_attn_backward(*all), query, query, key, key
    )
    assert (backward.macs, backward.flops) == (32 * scores, 74 * scores)


def test_packed_sequences_attend_within_themselves():
    def step(x, *packings):
        return [torch.ops.flash_attn._flash_attn_varlen_forward(x, x, x, at, at) for at in packings]

    report = fxsum.analyze(step, (10, 4, 8), torch.tensor([0, 3, 10]), torch.tensor([0, 5, 10]))
    assert (report.macs, report.exact) == (4 * 16 * (9 + 49 + 25 + 25), True)


@pytest.mark.parametrize(
    "three_ones",
    [
        lambda: torch.ones(3, device="cuda"),
        lambda: torch.ones(3).to("cuda", torch.float64),
        lambda: torch.ones(3).type("torch.cuda.DoubleTensor"),
        lambda: torch.cat([torch.tensor([], device="cuda"), torch.ones(3)]),
    ],
)
def test_values_that_were_made_on_a_gpu_are_known(three_ones):
    def cut_twice(x):
        return [x[:, : int(three_ones().sum())] for _ in range(2)]

    report = fxsum.analyze(cut_twice, (2, 8))
    assert report.exact
    assert [output.shape for output in report.outputs] == [(2, 3), (2, 3)]
