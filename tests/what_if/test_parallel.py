"""One device's share, against torch's own FSDP2 and DTensor on its fake process group."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fxsum
from fxsum.hardware.gpus import GPUS
from tests.memory.test_step import stack
from tests.reference import Products, pretend_ranks, small_llama

pytestmark = pytest.mark.filterwarnings("ignore")
STEP = {"mode": "train", "optimizer": "adamw-fused"}
PLAN = {"*.0": "colwise", "*.2": "rowwise"}


def language_model(family):
    transformers = pytest.importorskip("transformers")
    if family == "llama":
        model = small_llama(hidden_size=128, intermediate_size=448, num_hidden_layers=6)
        return model, model.model.layers
    config = transformers.GPT2Config(
        vocab_size=512, n_embd=128, n_layer=6, n_head=4, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    )
    model = transformers.GPT2LMHeadModel(config)
    return model, model.transformer.h


def shard(model, blocks, mesh, half=None):
    for unit in *blocks, model.train():
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(half, torch.float32))


def tracked_peak(model, given):
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker

    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        outputs = model(**given)
        outputs.loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    tracker = FSDPMemTracker(model, optimizer)
    tracker.track_inputs((given["input_ids"],))
    with tracker:
        step()
    return max(kinds["Total"] for kinds in tracker.get_tracker_snapshot("peak").values())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("tokens, checkpointing", [(8, False), (256, False), (256, True)])
@pytest.mark.parametrize("half", [None, torch.bfloat16])
def test_fsdp_peaks(family, tokens, checkpointing, half):
    (model, blocks), ids = language_model(family), torch.ones(1, tokens, dtype=torch.long)
    given = {"input_ids": ids, "labels": ids, "use_cache": False}
    options = STEP | {"kwargs": given, "checkpointing": checkpointing}
    report = fxsum.analyze(model, **options, devices=16, sharding="fsdp", autocast=half)
    with pretend_ranks(16) as mesh:
        shard(model, blocks, mesh, half)
        wrapped = fxsum.analyze(model, **options)
        local = sum(weight.to_local().nbytes for weight in model.parameters())
        if checkpointing:
            model.gradient_checkpointing_enable()
        real = tracked_peak(model, given)
    assert report.training.peak_bytes == pytest.approx(real, rel=0.02)
    assert (report.param_bytes, report.training.grad_bytes) == (local, local)
    assert (wrapped.training, wrapped.params, wrapped.exact) == (
        report.training,
        report.params,
        True,
    )


def moved(report):
    return sum(node["moved_bytes"] for node in report.graph.nodes.values())


@pytest.mark.parametrize("sharding, passes", [("ddp", 2), ("zero1", 3), ("zero2", 2), ("fsdp", 3)])
def test_the_bytes_that_data_parallelism_moves(sharding, passes):
    report = fxsum.analyze(stack(), (8, 64), **STEP, devices=4, sharding=sharding)
    assert moved(report) == passes * 4 * report.params * 3 // 4


def test_ddps_buckets_hold_the_gradients_again():
    one, many = (fxsum.analyze(stack(), (8, 64), **STEP, devices=count) for count in (1, 8))
    assert many.training.peak_bytes == one.training.peak_bytes + one.training.grad_bytes
    assert many.peak == one.peak


def split_for_real(model, mesh):
    styles = {"*.0": ColwiseParallel(), "*.2": RowwiseParallel()}
    return parallelize_module(copy.deepcopy(model), mesh, styles)


class LocalProducts(Products):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return op(*args, **kwargs or {})
        return super().__torch_dispatch__(op, types, args, kwargs)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_rank_is_as_in_a_real_dtensor_run(device):
    model, x = stack(), torch.rand(8, 64)
    planned = fxsum.analyze(model, x, **STEP, tensor_parallel=4, tensor_parallel_plan=PLAN)
    with pretend_ranks() as mesh:
        real = split_for_real(model, mesh)
        wrapped = fxsum.analyze(split_for_real(model.to(device), mesh), x, **STEP)
        with LocalProducts() as forward:
            loss = real(x).sum()
        with LocalProducts() as backward:
            loss.backward()
        local = sum(weight.to_local().nbytes for weight in real.parameters())
    for report in planned, wrapped:
        step = report.training
        assert (report.macs, step.backward_macs) == (forward.macs, backward.macs)
        assert (report.param_bytes, step.grad_bytes) == (local, local)
        assert step.optimizer_bytes == 2 * local + 4 * 16
        assert report.params == sum(weight.numel() for weight in model.parameters())
        assert report.exact
    # An all-reduce after each block, and in the backward pass before all but the first.
    assert moved(planned) == 7 * 2 * x.nbytes * 3 // 4 == moved(wrapped)


def test_both_at_once():
    options = {"tensor_parallel": 2, "tensor_parallel_plan": PLAN, "devices": 4, "sharding": "fsdp"}
    planned = fxsum.analyze(stack(), (8, 64), **STEP, **options)
    with pretend_ranks(8):
        names = ("data", "tensor")
        mesh = torch.distributed.init_device_mesh("cpu", (4, 2), mesh_dim_names=names)
        model = split_for_real(stack(), mesh["tensor"])
        shard(model, list(model), mesh["data"])
        wrapped = fxsum.analyze(model, (8, 64), **STEP)
        local = sum(weight.to_local().nbytes for weight in model.parameters())
    for report in planned, wrapped:
        assert (report.param_bytes, report.training.grad_bytes) == (local, local)
    assert (planned.macs, planned.params) == (wrapped.macs, wrapped.params)


def test_a_gathered_output():
    with pretend_ranks() as mesh:
        style = ColwiseParallel(output_layouts=Replicate())
        model = parallelize_module(nn.Linear(8, 8), mesh, style)
        report = fxsum.analyze(model, (2, 8), **STEP)
        assert all(weight.grad is None for weight in model.parameters())
    assert report.outputs[0].shape == (2, 8) and moved(report) == 2 * 8 * 4 * 3 // 4


@pytest.mark.parametrize(
    "options",
    [{}, {"generate": 9}, {"quantize": "int8", "lora": 4}, STEP | {"checkpointing": True}],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_models_own_plan(options, is_tied):
    pytest.importorskip("transformers")
    model = small_llama(tie_word_embeddings=is_tied)
    whole, share = (fxsum.analyze(model, (1, 64), tensor_parallel=n, **options) for n in (1, 2))
    assert (share.params, share.outputs[0], share.exact) == (whole.params, whole.outputs[0], True)
    assert 2 * share.cache_bytes == whole.cache_bytes
    name = "model.layers.0"
    assert 2 * share.modules[name].macs == pytest.approx(
        whole.modules[name].macs, rel=0.1 * ("lora" in options)
    )
    assert not share.notes


@pytest.mark.parametrize(
    "options, words",
    [
        ({"tensor_parallel": 2, "tensor_parallel_plan": {"nothing": "colwise"}}, "names no layer"),
        ({"tensor_parallel": 2, "tensor_parallel_plan": "*.0=sideways"}, "'sideways'"),
        ({"tensor_parallel_plan": PLAN}, "tensor_parallel=2"),
        ({"devices": 2, "sharding": "zero1"}, "training step"),
    ],
)
def test_what_cannot_be_spread(options, words):
    with pytest.raises(fxsum.FxsumError, match=words):
        fxsum.analyze(stack(), (8, 64), **options)


def test_heads_that_do_not_divide():
    pytest.importorskip("transformers")
    with pytest.raises(fxsum.FxsumError, match=r"the 4 heads of .*q_proj"):
        fxsum.analyze(small_llama(), (1, 8), tensor_parallel=3)


def test_the_network_between_machines_takes_time():
    with fxsum.empty_weights():
        model = stack(width=4096)
    report = fxsum.analyze(model, (8, 4096), **STEP, devices=16, sharding="fsdp")
    slow = replace(GPUS["h100"], network_gb_s=1)
    # Eight GPUs of a machine share out what it sends.
    assert (
        report.on(slow).estimate.seconds > moved(report) / 8e9 > report.on("h100").estimate.seconds
    )
    assert report.on(slow).modules[""].seconds == pytest.approx(report.on(slow).estimate.seconds)


def test_the_fewest_devices():
    with fxsum.empty_weights():
        model = stack(width=8192, depth=24)
    options, report = fxsum.fit(model, (1, 8192), **STEP, gpu="a100").ways[-1]
    fewer = options | {"devices": options["devices"] // 2}
    half = fxsum.analyze(model, (1, 8192), **STEP, **fewer, gpu="a100")
    assert options == {"devices": 4, "sharding": "fsdp"}
    assert report.estimate.fits and not half.estimate.fits


def test_a_rate_says_how_many_devices_it_is_for():
    plan = {"0": "colwise", "1": "rowwise"}
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    spread = {"tensor_parallel": 2, "tensor_parallel_plan": plan, "devices": 4}
    text = str(fxsum.analyze(model, (2, 8), mode="train", gpu="h100", **spread))
    assert "one of 8 devices" in text and "samples/s for each 2 devices" in text
