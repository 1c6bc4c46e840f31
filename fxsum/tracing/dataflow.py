"""A log of the storages that each operator reads and writes, in both passes."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from fxsum.fake.history import Call, Effect
from fxsum.fake.tensor import Fake
from fxsum.shape_prop.kernels import Kernels
from fxsum.tracing.progress import Progress

Pass = Literal["forward", "recomputation", "backward"]


class Access(NamedTuple):
    """One run of an operator that is no view. A storage is known by its block on the timeline."""

    call: Call
    during: Pass
    node: int  # in the forward pass, the operation that it ran under
    reads: Sequence[tuple[int, int]]  # each operand's block, and the bytes of its view
    writes: Sequence[int]
    start: int  # it made the storages of these events of the timeline
    stop: int


def _block_of(operand: Fake) -> int:
    storage = operand.fx_storage
    return storage.resident.block if storage.resident else storage.block


class Dataflow:
    """Keeps an `Access` for each effect that `note` is told of."""

    def __init__(self, progress: Progress, kernels: Kernels) -> None:
        self.accesses: list[Access] = []
        self._progress, self._kernels = progress, weakref.proxy(kernels)  # so that no cycle forms

    def note(self, effect: Effect, operands: list[Fake], start: int) -> None:
        stop = len(self._kernels.timeline)
        if self._progress.is_silent or not (start < stop or effect.writes):
            return
        during: Pass = "forward"
        if self._progress.phase == "backward":
            during = "recomputation" if torch.is_grad_enabled() else "backward"
        is_opaque = effect.call.name.startswith("triton::")
        read = operands if is_opaque else [operands[at] for at in effect.reads]
        reads = [(_block_of(operand), operand.fx_layout.info.nbytes) for operand in read]
        writes = [_block_of(operands[at]) for at in effect.writes]
        access = Access(effect.call, during, self._kernels.node, reads, writes, start, stop)
        self.accesses.append(access)
