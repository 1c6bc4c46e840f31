"""Results that are computed and then dropped."""

from __future__ import annotations

import re
from collections.abc import Iterator

from fxsum._utils.frames import is_users_file
from fxsum.checks.mistakes.registry import Forward, mistake
from fxsum.checks.mistakes.statements import is_read_later
from fxsum.dag.records import TensorInfo, tensors_in
from fxsum.shape_prop.record import Record
from fxsum.tracing.trace import Trace

_INDICES = re.compile(r"\d+")


@mistake("discarded")
def discarded(forward: Forward) -> Iterator[tuple[Record, str]]:
    """Find a layer's result that reaches nothing, and in the user's own files any activation."""
    trace = forward.trace
    if forward.is_rewritten or trace.saw("differentiates", "strays", "addresses", "drawn"):
        return  # some uses of a tensor are then no edges of the graph
    taken = {operand.source for operands in trace.takings for operand in operands}
    ends = [
        operation
        for operation in trace.operations
        if operation.number not in taken and _may_be_dropped(trace, operation)
    ]
    needed = _needed(trace) if ends else set()
    for end in ends:
        if end.number in needed or _is_one_of_several(trace, end):
            continue
        behind = _dead_ancestors(trace, end, needed)
        layer = next((operation for operation in behind if _is_a_layer(trace, operation)), None)
        culprit = layer or _users_activation(trace, behind)
        if culprit is None or _has_a_needed_twin(forward, culprit, needed):
            continue
        # A later line may read it on a branch that this call did not take.
        if end.place is None or not is_read_later(end.place):
            yield (
                culprit,
                f"the result of {culprit.label} reaches no output, and is not kept. Assign it and "
                "use it, or remove the call.",
            )


def _may_be_dropped(trace: Trace, operation: Record) -> bool:
    """Whether an operation that nothing takes is there for its result, and not for an effect."""
    return (
        bool(operation.outputs)
        and operation.family != "collective"
        and operation.number not in trace.read_by_python
        and not any(operand.resident for operand in operation.operands[: _writes(operation)])
    )


def _writes(operation: Record) -> bool:
    return not operation.activation_bytes and operation.family != "view"


def _needed(trace: Trace) -> set[int]:
    """Return the operations behind an output, a value that Python read, or a tensor that lasts."""
    alive: dict[int, int] = {}
    for block, nbytes in trace.timeline:
        alive[block] = alive.get(block, 0) + nbytes
    lasting = {block for block, nbytes in alive.items() if nbytes > 0}
    kept = {-1, *range(len(trace.inputs))}  # the makers of storages that outlive the call
    kept.update(
        operation.number
        for operation in trace.operations
        if not lasting.isdisjoint(range(operation.start, operation.stop))
    )
    needed = kept | trace.read_by_python
    for port in trace.outputs:
        needed.update((port.operand.source, port.operand.writer))
    for operation in reversed(trace.operations):
        operands = operation.operands
        if (
            operation.number in needed
            or operation.backward_flops
            or not operation.outputs
            or operation.family == "collective"
            or (_writes(operation) and any(operand.born in kept for operand in operands[:1]))
        ):
            needed.add(operation.number)
            for operand in operands:
                needed.update((operand.source, operand.writer))
    return needed


def _is_one_of_several(trace: Trace, end: Record) -> bool:
    """Whether a module returned a result among others, of which its caller picks some."""
    number: int | None = end.call
    while number:
        call = trace.calls[number]
        if not isinstance(call.result, TensorInfo):
            returned = list(tensors_in(call.result))
            if len(returned) > 1 and end.outputs[0] in returned:
                return True
        number = call.parent
    return False


def _dead_ancestors(trace: Trace, end: Record, needed: set[int]) -> list[Record]:
    """List an operation and those before it that nothing needs either, the nearest first."""
    found, seen = [end], {end.number}
    for operation in found:
        for operand in operation.operands:
            earlier = trace.operation(operand.source)
            if earlier and earlier.number not in needed and earlier.number not in seen:
                seen.add(earlier.number)
                found.append(earlier)
    return found


def _is_a_layer(trace: Trace, operation: Record) -> bool:
    """Whether an operation computes with a parameter. Batch norm may be run for its statistics."""
    if operation.family in ("view", "movement", "creation") or (
        trace.step is not None and operation.label == "batch_norm"
    ):
        return False
    weights = [trace.weights.get(it.resident) for it in operation.operands if it.resident]
    has_data = len(weights) < len(operation.operands)
    return has_data and any(weight and not weight.is_buffer for weight in weights)


def _users_activation(trace: Trace, behind: list[Record]) -> Record | None:
    """Return the last step of a dropped activation, if the user's own code computed it."""
    last = next((operation for operation in behind if operation.family != "view"), None)
    if last is None or last.place is None or not is_users_file(last.place.file):
        return None
    if last.family in ("creation", "reduction") or last.label == "batch_norm":
        return None
    dead = {operation.number for operation in behind}
    has_data = any(
        operand.source >= 0 and operand.source not in dead and "float" in operand.tensor.dtype
        for operation in behind
        if operation.family != "creation"
        for operand in operation.operands
    )
    result = last.outputs[0]
    return last if has_data and result.shape and "float" in result.dtype else None


def _has_a_needed_twin(forward: Forward, culprit: Record, needed: set[int]) -> bool:
    """Whether the same line is needed in another round of a loop, whose last result is spare."""
    family = _INDICES.sub("", culprit.module)
    return any(
        twin.place == culprit.place
        and twin.number in needed
        and _INDICES.sub("", twin.module) == family
        for twin in forward.by_label[culprit.label]
    )
