"""Models that were given to `fully_shard`, against torch's own tracker; and offloaded ones."""

import pytest
import torch
from torch import nn
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.fsdp import fully_shard

import fxsum
from tests.model.test_references import small_flux
from tests.reference import pretend_ranks, snapshot


def plain(blocks, mesh):
    for block in blocks:
        fully_shard(block, mesh=mesh)


def resharding(setting):
    def shard(blocks, mesh):
        for block in blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=setting)

    return shard


def forward_prefetch(blocks, mesh):
    plain(blocks, mesh)
    for number, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[number + 1 : number + 5])


def backward_prefetch(blocks, mesh):
    plain(blocks, mesh)
    for number, block in enumerate(blocks):
        block.set_modules_to_backward_prefetch(blocks[:number][::-1][:4])


@pytest.mark.parametrize(
    "shard",
    [plain, resharding(False), resharding(2), forward_prefetch, backward_prefetch],
)
@pytest.mark.parametrize(("root_has_weights", "rows"), [(False, 2), (True, 2), (True, 256)])
def test_the_peak_is_the_trackers(shard, root_has_weights, rows):
    blocks = [nn.Sequential(nn.Linear(128, 128), nn.ReLU()) for _ in range(6)]
    model = nn.Sequential(*blocks, nn.Linear(128, 8) if root_has_weights else nn.Identity())
    x = torch.ones(rows, 128)
    with pretend_ranks() as mesh:
        shard(blocks, mesh)
        fully_shard(model, mesh=mesh)
        step = fxsum.analyze(model, x, mode="train", optimizer="sgd", loss=torch.sum).training
        optimizer = torch.optim.SGD(model.parameters())
        model(x).sum().backward()
        optimizer.zero_grad()
        tracker = FSDPMemTracker(model, optimizer)
        tracker.track_inputs((x,))
        with tracker:
            model(x).sum().backward()
    real = max(each["Total"] for each in tracker.get_tracker_snapshot("peak").values())
    assert step.peak_bytes == pytest.approx(real, rel=0.02)


def test_modules_that_are_sharded_as_a_list_are_gathered_once():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(6)))
    with pretend_ranks() as mesh:
        for unit in [*model[:2]], [*model[2:4]], [*model[4:]], model:
            fully_shard(unit, mesh=mesh)
        graph = fxsum.analyze(model, (2, 128)).graph
    assert [name for _, name in graph.nodes(data="name")].count("all_gather") == 3


def bytes_of(*modules):
    return sum(weight.nbytes for module in modules for weight in module.parameters())


@pytest.mark.parametrize("together", [1, 2])
def test_diffusers_brings_one_group_at_a_time(together):
    model, inputs = small_flux(4)
    blocks = [*model.transformer_blocks, *model.single_transformer_blocks]
    model.enable_group_offload(torch.device("cuda"), num_blocks_per_group=together)
    before = snapshot(model)
    report = fxsum.analyze(model, kwargs=inputs)
    assert report.peak.weights == bytes_of(model) - bytes_of(*blocks[together:])
    assert (report.param_bytes, snapshot(model)) == (bytes_of(model), before)


def test_accelerate_brings_one_layer_at_a_time():
    accelerate = pytest.importorskip("accelerate")
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 8))
    accelerate.cpu_offload(model, "cpu")
    assert fxsum.analyze(model, (1, 8)).peak.weights == bytes_of(model[1])
