"""The moment of the forward pass with the most storage alive."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fxsum.dag.records import Peak
from fxsum.tracing.trace import Trace


def resident_bytes(trace: Trace) -> tuple[int, int]:
    """Return the bytes that are there all along: the parameters', and buffers' and constants'."""
    on_device = {resident for resident in (*trace.weights, *trace.users) if not resident.is_on_host}
    weights = (weight for resident, weight in trace.weights.items() if resident in on_device)
    parameters = sum([weight.nbytes for weight in weights if not weight.is_buffer])
    everything = sum([resident.nbytes for resident in on_device])
    return parameters, everything - parameters


def highs(trace: Trace) -> list[int]:
    """Return for each operation the most bytes on the timeline that were alive while it ran."""
    levels, found = trace.levels, []
    for start, operation in zip(trace.starts, trace.operations, strict=True):
        stop = operation.stop
        found.append(levels[start] if start == stop else max(levels[start : stop + 1]))
    return found


def forward_peak(
    trace: Trace, highs: Sequence[int], is_cache: Sequence[bool], resident: tuple[int, int]
) -> Peak:
    """Find where the forward pass holds the most, and split those bytes by kind."""
    module, moment, last = "", len(trace.timeline), -1
    if highs:
        index = highs.index(max(highs))
        top = trace.operations[index]
        module, last = trace.calls[top.call].module, top.number
        moment = trace.levels.index(max(highs), trace.starts[index])
    alive: Counter[str] = Counter()
    kinds = {**trace.buffer_kinds, **trace.callers_blocks}
    for block, nbytes in trace.activity[:moment]:
        if block in kinds:
            alive[kinds[block]] += nbytes
    alive["own"] = trace.levels[moment] - alive.total()
    returned = (port.operand for port, flag in zip(trace.outputs, is_cache, strict=True) if flag)
    made = (operand for operand in returned if len(trace.inputs) <= operand.born <= last)
    cache = min(sum(operand.tensor.nbytes for operand in made), alive["own"])
    activations = alive["own"] - cache
    weights, buffers = resident
    weights += alive["weights"]  # those that were gathered or brought in, less those dropped
    buffers += alive["buffers"]
    return Peak(module, weights, buffers, alive["inputs"], activations, cache + alive["cache"])
