"""Collectives between pretended devices. Each becomes a node, and none communicates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from fxsum.fake.layout import Layout
from fxsum.fake.operators import define, implement
from fxsum.shape_prop.shapes import New, shape_rule

KINDS = ("all_reduce", "all_gather", "reduce_scatter")
_ARGUMENTS = "Tensor? x, int[]? size, int nbytes, int devices, int reach, bool overlaps, bool once"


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


@dataclass(frozen=True)
class Group:
    """Some devices that communicate. `reach` counts those that they are spread among."""

    devices: int
    reach: int

    def exchange(self, kind: str, x: Tensor, size: Sequence[int]) -> Tensor:
        """Return a tensor of `size` that the computation has to wait for."""
        nbytes = max(x.numel(), prod(size)) * x.element_size()
        operator = getattr(torch.ops.fxsum, kind)
        result: Tensor = operator(x, list(size), nbytes, self.devices, self.reach, False, False)[0]
        return result

    def send(self, kind: str, nbytes: int, is_once: bool = False) -> None:
        """Note a collective on weights or gradients, which runs beside the computation.

        One that `is_once` runs only with the last micro-batch of a step.
        """
        if nbytes:
            getattr(torch.ops.fxsum, kind)(
                None, None, nbytes, self.devices, self.reach, True, is_once
            )
