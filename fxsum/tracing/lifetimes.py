"""What outlives a call, and what does not: dropped weights, and activations that a step keeps."""

from __future__ import annotations

import gc
from collections.abc import Container, Iterable, Mapping

from torch import nn

from fxsum.dag.events import Kind
from fxsum.dag.records import Weight
from fxsum.fake.storage import Resident, Timeline
from fxsum.fake.tensor import Fake


def kinds_of_dropped_weights(
    root: nn.Module, weights: Mapping[Resident, Weight], used: Iterable[Resident], inputs: int
) -> dict[int, Kind]:
    """Return the kinds of the weights that `forward` may drop, and of those made in their place."""
    kinds: dict[int, Kind] = {}
    for resident in (*weights, *used):
        if not resident.is_on_host:
            is_parameter = resident in weights and not weights[resident].is_buffer
            kinds[resident.block] = "weights" if is_parameter else "buffers"
    kind: Kind
    for kind, tensors in ("buffers", root.buffers()), ("weights", root.parameters()):
        for tensor in tensors:
            if isinstance(tensor, Fake) and tensor.fx_storage.born >= inputs:
                kinds[tensor.fx_storage.block] = kind
    return kinds


def is_any_alive(timeline: Timeline, others: Container[int]) -> bool:
    """Whether any block but `others` is still alive, once the garbage has been collected."""

    def alive_bytes() -> int:
        return sum([nbytes for block, nbytes in timeline if block >= 0 and block not in others])

    if alive_bytes() <= 0:
        return False
    gc.collect(0)  # a real run's collector would free what only a cycle holds
    return alive_bytes() > 0
