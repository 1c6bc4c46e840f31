"""Sequence, context and expert parallelism: against DTensor on a fake group, and by formula."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional

import fxsum
from tests.reference import Fn, pretend_ranks, small_llama
from tests.what_if.test_tensor_parallel import mixture

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = fxsum.Spec((1, 64), torch.long)
CALL = {"input_ids": IDS, "labels": IDS, "use_cache": False}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(96, 32)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def sent(report, kind=None):
    nodes = report.graph.nodes.values()
    kernels = (kernel for node in nodes for kernel in node["kernels"] + node["backward_kernels"])
    return sum(kernel.moved_bytes for kernel in kernels if kind in (None, kernel.name))


def test_a_block_is_as_under_dtensors_sequence_parallelism():
    model = nn.Sequential(Block(), Block(), Block())
    ours = fxsum.analyze(
        model, (2, 64, 32), mode="train", tensor_parallel=4, sequence_parallel=True
    )
    styles = {
        "norm": SequenceParallel(use_local_output=True),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    with pretend_ranks(4) as mesh:
        real = copy.deepcopy(model)
        for block in real:
            parallelize_module(block, mesh, styles)
        saved = {}

        def keep(tensor):
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            local = local.wait() if hasattr(local, "wait") else local
            if len(local) in (2, 2 * 64):  # no weight
                saved[local.untyped_storage().data_ptr()] = local.untyped_storage().nbytes()
            return tensor

        x = real[0](torch.ones(2, 16, 32, requires_grad=True))
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            y = real[1](x)
        assert y.shape == (2, 16, 32)
    assert ours.modules["1"].saved_bytes == sum(saved.values())
    assert ours.modules["1"].macs == 2 * 64 * 32 * 24 * 2


def test_sequence_parallelism_sends_no_more():
    plain, split = (
        fxsum.analyze(
            nn.Sequential(*(Block() for _ in range(20))), (2, 64, 32), mode="train",
            tensor_parallel=4, sequence_parallel=is_on,
        )
        for is_on in (False, True)
    )  # fmt: skip
    assert sent(split) == pytest.approx(sent(plain), rel=0.05) and not sent(split, "all_reduce")


def test_a_rank_is_as_under_torchs_context_parallelism():
    from torch.distributed.tensor.experimental import context_parallel

    def attend(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    model, x = Fn(attend, qkv=nn.Linear(32, 96)), torch.ones(1, 256, 32)
    whole, ours = (fxsum.analyze(model, x, mode="train", context_parallel=n) for n in (1, 4))
    with pretend_ranks(4) as mesh, context_parallel(mesh, buffers=[x], buffer_seq_dims=[1]):
        part = x.clone()
    alone = fxsum.analyze(model, part, mode="train")
    assert (ours.outputs, ours.training.saved_bytes - 256 * 32 * 4) == (
        alone.outputs, alone.training.saved_bytes - part.nbytes
    )  # fmt: skip
    assert (ours.macs, ours.training.backward_macs) == (
        whole.macs / 4,
        whole.training.backward_macs / 4,
    )
    keys_and_values = 2 * 256 * 32 * 4
    assert sent(ours, "all_gather") == 2 * keys_and_values * 3 // 4


def test_attention_that_is_written_out_is_refused():
    model = Fn(lambda self, x: (self.a(x) @ x.mT).softmax(-1) @ x, a=nn.Linear(8, 8))
    with pytest.raises(fxsum.FxsumError, match="writes it out"):
        fxsum.analyze(model, (1, 16, 8), context_parallel=2)


def test_context_parallel_devices_share_fsdps_shards():
    pytest.importorskip("transformers")
    step = {"kwargs": CALL, "mode": "train", "sharding": "fsdp"}
    report = fxsum.analyze(small_llama(), context_parallel=2, devices=2, **step)
    assert report.training.param_bytes == report.params


@pytest.mark.parametrize("sharding, shards", [("ddp", 1), ("fsdp", 2)])
def test_stacked_experts(sharding, shards):
    model, name = mixture("mixtral", num_local_experts=8), "model.layers.0.mlp.experts"
    step = {"kwargs": CALL, "mode": "train", "optimizer": "adamw-fused"}
    whole = fxsum.analyze(model, **step)
    report = fxsum.analyze(model, devices=8, expert_parallel=4, sharding=sharding, **step)
    assert report.modules[name].param_bytes == whole.modules[name].param_bytes // (4 * shards)
    assert (report.macs, report.active_params) == (whole.macs, whole.active_params)
    assert report.training.optimizer_bytes == pytest.approx(2 * report.param_bytes, rel=0.01)
    layers, trips, routed = 2, 4, 64 * 2 * 64 * 4
    assert sent(report, "all_to_all") == layers * trips * routed * 3 // 4


def test_listed_experts():
    def route(self, x):
        chosen, out = self.gate(x).argmax(-1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            out[chosen == number] = expert(x[chosen == number])
        return out

    model = Fn(
        route, gate=nn.Linear(8, 4), experts=nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    )
    step = {"mode": "train", "optimizer": "adamw-fused"}
    report = fxsum.analyze(model, torch.randn(64, 8), devices=2, expert_parallel=2, **step)
    own = 2 * 4 * (8 * 8 + 8)
    assert (report.modules["experts"].param_bytes, report.training.grad_bytes) == (own, own)
    assert report.params == 4 * 72 + 36 and sent(report, "all_to_all") == 4 * 64 * 8 * 4 // 2


@pytest.mark.parametrize("framework", ["torchtitan", "megatron"])
def test_a_loss_on_a_part_of_the_vocabulary(framework):
    pytest.importorskip("transformers")
    with fxsum.empty_weights():
        model = small_llama(vocab_size=2**16)
    whole, split = (
        fxsum.analyze(model, kwargs=CALL, mode="train", framework=framework, tensor_parallel=n)
        for n in (1, 4)
    )
    assert split.training.saved_bytes == pytest.approx(whole.training.saved_bytes / 4, rel=0.02)
    assert split.training.peak_bytes == pytest.approx(whole.training.peak_bytes / 4, rel=0.03)


def test_all_at_once():
    model = mixture("qwen3_moe", num_experts=8, moe_intermediate_size=32)
    layout = {"tensor_parallel": 2, "context_parallel": 2, "devices": 2, "expert_parallel": 4}
    step = {"kwargs": CALL, "mode": "train", "framework": "torchtitan", "gpu": "h100"}
    whole = fxsum.analyze(model, **step)
    for stages in 1, 2:
        report = fxsum.analyze(
            model, pipeline_parallel=stages, checkpointing=True, **layout, **step
        )
        assert report.macs == pytest.approx(whole.macs / 4, rel=0.02)
        assert report.params == whole.params and report.estimate.causes.expert_traffic > 0
