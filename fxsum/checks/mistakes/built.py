"""Layers that `forward` builds anew in each call."""

from __future__ import annotations

from collections.abc import Iterator

from fxsum._utils.frames import spelt
from fxsum.checks.mistakes.registry import Forward, mistake
from fxsum.shape_prop.record import Record


@mistake("unregistered")
def built_anew(forward: Forward) -> Iterator[tuple[Record, str]]:
    """Find a new layer that computes with its own first weights, and not with ones it is given."""
    trace = forward.trace
    types = {
        seen.source: seen.detail for seen in trace.observations if seen.finding == "built-anew"
    }
    for operation in trace.operations if types else ():
        if operation.activation_bytes and operation.family not in ("creation", "movement"):
            for operand in operation.operands:
                maker = trace.operation(operand.born)
                if maker and maker.label == "empty" and (name := types.get(spelt(maker.place))):
                    yield (
                        maker,
                        f"forward builds a new {name} in each call, whose weights no optimizer "
                        "sees. Build it in __init__.",
                    )
