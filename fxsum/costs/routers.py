"""Finds the operations that may be routers: those that pick some among learnt scores."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fxsum.dag.records import Weight
from fxsum.fake.storage import Resident
from fxsum.shape_prop.record import Record
from fxsum.tracing.trace import Trace

_TOP_ONE = ("argmax", "argmin", "max", "min")
_ORDERING = ("sort", "argsort")
_CHOOSING = frozenset({"topk", "gather", *_TOP_ONE, *_ORDERING})
_NEAR = 24  # operations between a router's scores, its choice, and the use of that


class Router(NamedTuple):
    node: int
    picks: int
    among: int


def _uses_of_indices(trace: Trace, index: int) -> list[tuple[int, ...]]:
    """Return the output shapes of the operations that take an operation's indices."""
    node = index + len(trace.inputs)
    return [
        later.outputs[0].shape
        for later in trace.operations[index + 1 : index + _NEAR]
        if later.outputs
        and any(
            operand.source == node and operand.tensor.dtype == "int64" for operand in later.operands
        )
    ]


def _learnt_widths(recent: list[Record], weights: Mapping[Resident, Weight]) -> set[int]:
    """Collect the sizes of the weight matrices used, and of slices of their results."""
    widths: set[int] = set()
    for operation in recent:
        for operand in operation.operands:
            shape = operand.tensor.shape
            if operand.resident in weights and len(shape) == 2:
                widths.update(shape)
            elif operation.function == "getitem" and widths.intersection(shape[-1:]):
                widths.update(size for made in operation.outputs for size in made.shape[-1:])
    return widths


def _looked_up(recent: list[Record], shape: tuple[int, ...]) -> bool:
    """Whether indices of this shape were read from a table, as where a token's id routes it."""
    tables = (
        operand.tensor for op in recent for operand in op.operands if operand.resident is not None
    )
    return any("int" in table.dtype and table.shape[1:] == shape[-1:] for table in tables)


def _choices(trace: Trace) -> Iterator[Router]:
    operations = trace.operations
    for index, operation in enumerate(operations):
        name, node = operation.function, index + len(trace.inputs)
        if name not in _CHOOSING or not operation.outputs or not operation.operands:
            continue
        scores, picked = operation.operands[0].tensor.shape, operation.outputs[-1]
        recent, uses = operations[max(index - _NEAR, 0) : index], _uses_of_indices(trace, index)
        if name == "gather" and _looked_up(recent, picked.shape):
            picked, node = operation.operands[1].tensor, operation.operands[1].source
        if picked.dtype != "int64" or not scores or node < len(trace.inputs):
            continue
        shape = picked.shape
        if name in _ORDERING:  # the choice is the slice that is taken of the order
            shape = next((use for use in uses if use != shape), shape)
        elif name in ("max", "min") and not uses and node not in trace.read_by_python:
            continue  # pooling
        count = shape[-1] if len(shape) == len(scores) else 1
        is_choice = count < scores[-1] and shape[: len(scores) - 1] == scores[:-1]
        if is_choice and scores[-1] in _learnt_widths(recent, trace.weights):
            yield Router(node, count, scores[-1])


def routers(trace: Trace) -> list[Router]:
    """Find the routers: for each module call and number of scores, the last choice made."""
    found: dict[tuple[int, int], Router] = {}
    top_ones: dict[tuple[int, int], set[int]] = {}
    for router in _choices(trace):
        operation = trace.operations[router.node - len(trace.inputs)]
        key = operation.call, router.among
        if operation.function in _TOP_ONE:
            # A top two may be written as two of them, the second over masked scores.
            scores = top_ones.setdefault(key, set())
            scores.add(operation.operands[0].born)
            router = router._replace(picks=min(len(scores), router.among))
        found[key] = router
    return list(found.values())
