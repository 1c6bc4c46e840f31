"""One of two real FSDP2 processes. It prints its bytes of weights, gradients and state."""

import json
import sys

import torch
from torch import nn


def make_model():
    return nn.Sequential(nn.Linear(10, 33), nn.LayerNorm(33), nn.Linear(33, 7))


def local_bytes(tensors):
    return sum(getattr(each, "to_local", lambda each=each: each)().nbytes for each in tensors)


if __name__ == "__main__":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    folder, rank = sys.argv[1:]
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=int(rank), world_size=2
    )
    mesh, model = init_device_mesh("cpu", (2,)), make_model()
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.rand(3, 10)).sum().backward()
    optimizer.step()
    weights = list(model.parameters())
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    print(json.dumps([local_bytes(each) for each in (weights, [w.grad for w in weights], state)]))
    torch.distributed.destroy_process_group()
