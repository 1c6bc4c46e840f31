"""The moment of the forward pass with the most storage alive."""

from __future__ import annotations

from collections.abc import Sequence

from fxsum.dag.records import Peak
from fxsum.tracing.run import Run


def forward_peak(run: Run, weights: int, buffers: int, is_cache: Sequence[bool]) -> Peak:
    """`weights` and `buffers` are the bytes that are there all along."""
    recorder = run.recorder
    if not recorder.operations:
        return Peak("", weights, buffers, recorder.inputs.live, 0, recorder.past.live)
    totals = [each.live for each in recorder.operations]
    index = totals.index(max(totals))
    top, first = recorder.operations[index], len(run.inputs)
    returned = (port.operand for port, flag in zip(run.outputs, is_cache, strict=True) if flag)
    cache = sum(each.tensor.nbytes for each in returned if first <= each.born <= first + index)
    cache = min(cache, top.high)
    module = recorder.scopes.calls[top.call].module
    return Peak(module, weights, buffers, top.held_inputs, top.high - cache, cache + top.held_cache)
