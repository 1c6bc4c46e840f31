"""Collectives between devices: torch's own, and those of a model that is taken to be spread."""

from __future__ import annotations

from typing import Any

from fxsum import _torch
from fxsum._utils.trees import replaced
from fxsum.costs.registry import FREE, Cost, cost
from fxsum.dag.kernels import Kernel, collective, collective_kind
from fxsum.fake.history import Call
from fxsum.fake.layout import Layout

_FUNCTIONAL = """
    all_reduce all_reduce_coalesced all_gather_into_tensor all_gather_into_tensor_coalesced
    reduce_scatter_tensor reduce_scatter_tensor_coalesced all_to_all_single broadcast
"""
_IN_PLACE = """
    allreduce allreduce_coalesced allgather _allgather_base reduce_scatter _reduce_scatter_base
    alltoall alltoall_base broadcast reduce gather scatter barrier send recv
"""


@cost("collective", "fxsum::all_reduce fxsum::all_gather fxsum::reduce_scatter fxsum::all_to_all")
@cost("collective", " ".join(f"_c10d_functional::{name}" for name in _FUNCTIONAL.split()))
@cost("collective", " ".join(f"c10d::{name}" for name in _IN_PLACE.split()))
@cost("view", "_c10d_functional::wait_tensor _c10d_functional::_wrap_tensor_autograd")
def communication(call: Call) -> Cost:
    return FREE


def collective_kernel(call: Call) -> Kernel:
    """Describe a collective by the bytes of the whole tensor, and the devices that it joins."""
    kind = collective_kind(call.name.rpartition("::")[2])
    if call.name.startswith("fxsum::"):
        *sizes, axis, overlaps, is_once = call.args[2:]
        return collective(kind, *sizes, overlaps=overlaps, is_once=is_once, axis=axis)
    sizes = []
    for argument in (*call.args, call.outputs):
        tensors: list[Any] = []
        replaced(argument, Layout, tensors.append)
        sizes.append(sum(tensor.info.nbytes for tensor in tensors))
    group = call.argument("process_group" if call.name.startswith("c10d") else "group_name")
    count = _torch.group_size(getattr(group, "handle", group))
    return collective(kind, max(sizes), count)
