"""Finds in a trace the linear layers that tensor parallelism can split as a pair."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fxsum.dag.roles import is_cache_path
from fxsum.shape_prop.record import Record
from fxsum.tracing.trace import Trace
from fxsum.what_if.parallel.plans import Pair, without_numbers

_MOST_BETWEEN = 400  # operations; attention that is written out has a few dozen


def _mixes_features(operation: Record, width: int) -> bool:
    """Whether an operation has a weight for a whole row, as a norm or a convolution has."""
    weights = (operand.tensor.shape for operand in operation.operands if operand.resident)
    return any(shape == (width,) or "conv" in operation.function for shape in weights)


def pairs_in(trace: Trace) -> list[Pair]:
    """Pair each of the trace's `unplanned` layers with the only one that its output leads to."""
    layer_at: dict[int, str] = {}
    last_of: dict[str, int] = {}  # the last operation of each layer's first call
    for call in trace.calls:
        if (name := trace.unplanned.get(call.module)) and call.stop > call.start:
            layer_at |= dict.fromkeys(range(call.start, call.stop), name)
            last_of.setdefault(name, call.stop - 1)
    takers = defaultdict(list)
    for operation in trace.operations:
        for operand in operation.operands:
            takers[operand.source].append(operation)
    returned = {port.operand.source for port in trace.outputs if not is_cache_path(port.path)}

    def only_layer_after(start: int) -> str | None:
        first = trace.operation(start)
        assert first is not None
        width, reached, seen = first.outputs[0].shape[-1], set(), [start]
        for number in seen:
            for operation in takers[number]:
                if operation.number in layer_at:
                    reached.add(layer_at[operation.number])
                elif _mixes_features(operation, width) or len(seen) > _MOST_BETWEEN:
                    return None
                elif operation.number not in seen:
                    seen.append(operation.number)
        return reached.pop() if len(reached) == 1 and returned.isdisjoint(seen) else None

    columns: dict[str, list[str]] = {}
    for name, last in last_of.items():
        if name not in columns and (row := only_layer_after(last)) and last_of[row] > last:
            columns.setdefault(row, []).append(name)
    return [Pair(tuple(names), row) for row, names in columns.items()]


def loosened(pairs: Sequence[Pair], failed_in: str) -> list[Pair]:
    """Give up keeping tensors split in the kind of pair where a run failed, or else in all."""
    tight = [pair for pair in pairs if not pair.is_loose]
    around = [pair for pair in tight if f"{failed_in}.".startswith(f"{pair.owner}.".lstrip("."))]
    deepest = max((len(pair.owner) for pair in around), default=0)
    kinds = {without_numbers(pair.row) for pair in around or tight if len(pair.owner) >= deepest}
    return [
        pair._replace(is_loose=True) if without_numbers(pair.row) in kinds else pair
        for pair in pairs
    ]
