"""Finds the key-value cache or recurrent state among a call's outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fxsum.dag.roles import is_cache_path
from fxsum.shape_prop.record import Operand, Record
from fxsum.tracing.trace import Trace

_REARRANGING = ("view", "movement")
_JOINING = ("cat", "stack")
_MOST_STEPS = 16  # of scaling, masking and dropout between attention's softmax and a product


def _origins(trace: Trace, operands: Sequence[Operand]) -> set[int]:
    """Find the operations that made the operands' storages, or what those were rearranged from."""
    pending, found, seen = list(operands), set(), set()
    while pending:
        operand = pending.pop()
        found.add(operand.born)
        operation = trace.operation(operand.source)
        if operation is not None and operation not in seen and operation.family in _REARRANGING:
            seen.add(operation)
            pending += operation.operands if operation.label in _JOINING else operation.operands[:1]
    return found - {-1}


def _back_to_a_product(trace: Trace, operand: Operand) -> Iterator[Record]:
    """Yield the operations behind an operand, the nearest first, up to the first product."""
    numbers = [operand.source]
    for count, number in enumerate(numbers):
        operation = trace.operation(number)
        if operation is not None and count < _MOST_STEPS:
            yield operation
            if operation.macs:
                return
            numbers += [
                earlier.source for earlier in operation.operands if earlier.source not in numbers
            ]


def written_out_attention(trace: Trace) -> Iterator[tuple[Record, Record]]:
    """Yield the two products of each attention that is written out: for scores, and on values."""
    for operation in trace.operations:
        if operation.family != "attention" and _is_product_of_activations(operation):
            path = list(_back_to_a_product(trace, operation.operands[0]))
            if any("softmax" in earlier.function for earlier in path):
                yield path[-1], operation


def _attended(trace: Trace) -> Iterator[Operand]:
    """Yield what attention read as keys and values, fused or written out."""
    for operation in trace.operations:
        if operation.family == "attention":
            yield from operation.operands[1:3]
    for products in written_out_attention(trace):
        yield from (it.operands[-1] for it in products if _is_product_of_activations(it))


def _is_product_of_activations(operation: Record) -> bool:
    operands = operation.operands if operation.macs else ()
    return len(operands) > 1 and all(
        operand.resident is None and len(operand.tensor.shape) > 1 for operand in operands
    )


def _is_recurrent_state(operation: Record | None, operand: Operand) -> bool:
    if operation is None:
        return False
    # A recurrent layer's first result is its output at every step, which is no state.
    sizes = [state.nbytes for state in operation.outputs[1:]]
    is_final_state = operation.family == "recurrent" and operand.tensor.nbytes in sizes
    return is_final_state or operation.function.endswith("_cell")


def cache_outputs(trace: Trace) -> list[bool]:
    """Tell for each output whether it is cache: by its name, or else by how the call used it."""
    outputs = trace.outputs
    flags = [is_cache_path(port.path) and len(port.operand.tensor.shape) > 1 for port in outputs]
    if not any(flags) and len(flags) > 1:
        attended = _origins(trace, list(_attended(trace))) - {outputs[0].operand.born}
        for index, port in enumerate(outputs[1:], 1):
            origins = _origins(trace, [port.operand])
            is_attended = "hidden" not in port.path and not attended.isdisjoint(origins)
            flags[index] = is_attended or any(
                _is_recurrent_state(trace.operation(number), port.operand) for number in origins
            )
    return [flag and not port.is_repeat for flag, port in zip(flags, outputs, strict=True)]
