"""The memory of a training step: gradients, the optimizer's state, and one device's share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from math import ceil
from typing import NamedTuple

from torch import nn

from fxsum.dag.records import Weight
from fxsum.memory.peak import resident_bytes
from fxsum.options import Settings
from fxsum.tracing.trace import Step, Trace

# What each way of sharding splits between the devices.
SHARDED = {
    "ddp": (),
    "zero1": ("optimizer",),
    "zero2": ("optimizer", "grads"),
    "fsdp": ("optimizer", "grads", "weights"),
}


class StepMemory(NamedTuple):
    param_bytes: int
    grad_bytes: int
    optimizer_bytes: int
    peak_bytes: int


def _share(nbytes: int, shape: tuple[int, ...], devices: int) -> int:
    """Return the first device's share: whole rows, as FSDP2 splits the first dimension."""
    rows = shape[0] if shape else 1
    return nbytes * ceil(rows / devices) // rows if rows else 0


def _gathered_bytes(trace: Trace, weights: Iterable[Weight]) -> int:
    """Count what FSDP holds whole at once. Each block of a stack is a unit, and so is the rest."""
    containers = nn.ModuleList | nn.Sequential
    stacks = {name for name, kind in trace.classes.items() if issubclass(kind, containers)}
    units: Counter[str | None] = Counter()
    for weight in weights:
        parts = weight.module.split(".")
        depths = (n for n in range(len(parts)) if weight.module and ".".join(parts[:n]) in stacks)
        depth = next(depths, None)
        units[None if depth is None else ".".join(parts[: depth + 1])] += weight.nbytes
    outside = units.pop(None, 0)
    # The block that runs, and the next one, which is fetched meanwhile.
    return outside + sum(nbytes for _, nbytes in units.most_common(2))


def step_memory(trace: Trace, step: Step, highs: Sequence[int], settings: Settings) -> StepMemory:
    """Work out one device's bytes in a training step. `highs` are those of the forward pass."""
    sharded, devices = SHARDED[settings["sharding"] or "ddp"], settings["devices"]
    weights = [weight for weight in trace.weights.values() if not weight.is_buffer]

    def share(what: str, nbytes: int, shape: tuple[int, ...]) -> int:
        return _share(nbytes, shape, devices) if what in sharded else nbytes

    param_bytes = sum(share("weights", weight.nbytes, weight.shape) for weight in weights)
    own = {grad.block: share("grads", grad.nbytes, grad.shape) for grad in step.gradients}
    grad_bytes = sum(own[grad.block] for grad in step.gradients)
    # Other devices take over their shares of a gradient once the operation that made it is over.
    shed = sorted((grad.block, grad.nbytes - own[grad.block]) for grad in step.gradients)[::-1]
    high, gone = max(highs, default=0), 0
    spans = (part[1:] for operation in trace.operations for part in operation.backward)
    for start, stop in sorted(spans):
        while shed and shed[-1][0] < start:
            gone += shed.pop()[1]
        high = max(high, max(trace.levels[start : stop + 1]) - gone)
    optimizer_bytes = sum(
        count * share("optimizer", tensor.nbytes, tensor.shape)
        for tensor, count in step.optimizer_state
    )
    gathered = _gathered_bytes(trace, weights) if "weights" in sharded and devices > 1 else 0
    peak = param_bytes + gathered + resident_bytes(trace)[1] + optimizer_bytes + high
    return StepMemory(param_bytes, grad_bytes, optimizer_bytes, peak)
