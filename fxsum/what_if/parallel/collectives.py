"""Collectives between pretended devices. Each becomes a node, and none communicates."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from fxsum.fake.layout import Layout
from fxsum.fake.operators import define, implement
from fxsum.plans.mesh import Group
from fxsum.shape_prop.shapes import New, shape_rule

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_ARGUMENTS = (
    "Tensor? x, int[]? size, int nbytes, int devices, int reach, str axis, bool overlaps, bool once"
)


def _values(x: Tensor, size: Sequence[int] | None, *_: Any) -> list[Tensor]:
    """Take every device to hold the same values."""
    if size is None:
        return []
    return [x.flatten().repeat(-(-prod(size) // x.numel()))[: prod(size)].view(size)]


for _kind in KINDS:
    define(f"{_kind}({_ARGUMENTS}) -> Tensor[]")
    implement(_kind, _values)


@shape_rule(*(f"fxsum::{kind}" for kind in KINDS))
def _shape(op: Any, x: Layout, size: Sequence[int] | None, *_: Any) -> Any:
    return [] if size is None else [New(size, x.dtype)]


def exchange(group: Group, kind: str, x: Tensor, size: Sequence[int]) -> Tensor:
    """Return a tensor of `size` that the computation has to wait for."""
    nbytes = max(x.numel(), prod(size)) * x.element_size()
    result: Tensor = getattr(torch.ops.fxsum, kind)(x, list(size), nbytes, *group, False, False)[0]
    return result


def send(
    group: Group, kind: str, nbytes: int, overlaps: bool = True, is_once: bool = False
) -> None:
    """Note a collective that makes no tensor. One that `is_once` is a last micro-batch's."""
    if nbytes and group.devices > 1:
        getattr(torch.ops.fxsum, kind)(None, None, nbytes, *group, overlaps, is_once)
