"""Jobs on a real gloo process group. Each rank is a process, and prints its result as json."""

import json
import os
import sys

import torch
from torch import distributed, nn

import fxsum


def make_model():
    return nn.Sequential(nn.Linear(10, 33), nn.LayerNorm(33), nn.Linear(33, 7))


def local_bytes(tensors):
    return sum(getattr(each, "to_local", lambda each=each: each)().nbytes for each in tensors)


def ddp():
    """The wrapper's MACs, and whether a real step still reaches every weight afterwards."""
    # With buffers, which the wrapper broadcasts in its forward.
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)).eval()
    wrapped = nn.parallel.DistributedDataParallel(model)
    macs = fxsum.analyze(wrapped, (3, 4), mode="train").macs
    wrapped(torch.rand(3, 4)).sum().backward()
    return macs, all(weight.grad is not None for weight in model.parameters())


def fsdp():
    """This rank's bytes of weights, gradients and optimizer state."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, model = init_device_mesh("cpu", (distributed.get_world_size(),)), make_model()
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(3, 10)).sum().backward()
    optimizer.step()
    weights = list(model.parameters())
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    return [local_bytes(each) for each in (weights, [w.grad for w in weights], state)]


def alone():
    """Only the first rank analyses. A collective that ran would wait for the other for ever."""
    from torch.distributed.tensor import parallel

    mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh, styles)

    def step(x):
        loss = model(x).sum()
        distributed.all_reduce(total := loss.detach())
        return loss * (total.item() != 0)

    return distributed.get_rank() or fxsum.analyze(step, torch.ones(3, 4), mode="train").macs


def stack():
    blocks = (nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)) for _ in range(4))
    return nn.Sequential(*blocks)


def pipeline():
    """For GPipe and 1F1B, each rank's bytes of weights and its peak in four micro-batches."""
    from torch.distributed import pipelining

    from tests.reference import LiveStorage

    rank, found = distributed.get_rank(), []
    for kind in pipelining.ScheduleGPipe, pipelining.Schedule1F1B:
        own, x = stack()[2 * rank : 2 * rank + 2], torch.ones(4 * 256, 64)
        stage = pipelining.PipelineStage(own, rank, 2, torch.device("cpu"))
        schedule = kind(stage, 4, loss_fn=lambda output, target: output.sum())
        arguments = ([], {"target": x[:, 0]}) if rank else ([x], {})
        schedule.step(*arguments[0], **arguments[1])  # which learns the shapes
        own.zero_grad()
        with LiveStorage(*own.parameters()) as live:
            schedule.step(*arguments[0], **arguments[1])
        found.append([None, None])
        distributed.all_gather_object(found[-1], (local_bytes(own.parameters()), live.peak))
    return found


if __name__ == "__main__":
    job, folder, ranks, rank = sys.argv[1:]
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=int(rank), world_size=int(ranks)
    )
    print(json.dumps(globals()[job]()), flush=True)
    distributed.barrier()
    # Freeing the group can deadlock: it holds the GIL and joins a thread that wants the GIL.
    os._exit(0)
