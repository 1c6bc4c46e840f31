"""Finds the operations that may be routers: those that pick some among learnt scores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fxsum.dag.records import Weight
from fxsum.fake.tensor import Storage
from fxsum.tracing.recorder import Operation
from fxsum.tracing.run import Run

_TOP_ONE = ("argmax", "argmin", "max", "min")
_ORDERING = ("sort", "argsort")
_CHOOSING = frozenset({"topk", "gather", *_TOP_ONE, *_ORDERING})
_NEAR = 24  # operations between a router's scores, its choice, and the use of that


class Router(NamedTuple):
    node: int
    picks: int
    among: int


def _uses_of_indices(run: Run, index: int) -> list[tuple[int, ...]]:
    """The output shapes of the operations that take the indices which an operation gave."""
    node = index + len(run.inputs)
    return [
        later.outputs[0].shape
        for later in run.recorder.operations[index + 1 : index + _NEAR]
        if later.outputs
        and any(each.source == node and each.tensor.dtype == "int64" for each in later.operands)
    ]


def _learnt_widths(recent: list[Operation], weights: dict[Storage, Weight]) -> set[int]:
    """The sizes of the matrices that were used, and of the slices taken of their results."""
    widths: set[int] = set()
    for operation in recent:
        for each in operation.operands:
            shape = each.tensor.shape
            if each.resident in weights and len(shape) == 2:
                widths.update(shape)
            elif operation.function.name == "getitem" and widths.intersection(shape[-1:]):
                widths.update(size for made in operation.outputs for size in made.shape[-1:])
    return widths


def _looked_up(recent: list[Operation], shape: tuple[int, ...]) -> bool:
    """Whether indices of this shape were read from a table, as where a token's id routes it."""
    tables = (each.tensor for op in recent for each in op.operands if each.resident is not None)
    return any("int" in each.dtype and each.shape[1:] == shape[-1:] for each in tables)


def _choices(run: Run, weights: dict[Storage, Weight]) -> Iterator[Router]:
    operations = run.recorder.operations
    for index, operation in enumerate(operations):
        name, node = operation.function.name, index + len(run.inputs)
        if name not in _CHOOSING or not operation.outputs or not operation.operands:
            continue
        scores, picked = operation.operands[0].tensor.shape, operation.outputs[-1]
        recent, uses = operations[max(index - _NEAR, 0) : index], _uses_of_indices(run, index)
        if name == "gather" and _looked_up(recent, picked.shape):
            picked, node = operation.operands[1].tensor, operation.operands[1].source
        if picked.dtype != "int64" or not scores or node < len(run.inputs):
            continue
        shape = picked.shape
        if name in _ORDERING:  # the choice is the slice that is taken of the order
            shape = next((each for each in uses if each != shape), shape)
        elif name in ("max", "min") and not uses and node not in run.recorder.read_by_python:
            continue  # pooling
        count = shape[-1] if len(shape) == len(scores) else 1
        is_choice = count < scores[-1] and shape[: len(scores) - 1] == scores[:-1]
        if is_choice and scores[-1] in _learnt_widths(recent, weights):
            yield Router(node, count, scores[-1])


def routers(run: Run, weights: dict[Storage, Weight]) -> list[Router]:
    """For each module call and number of scores, the last choice."""
    found: dict[tuple[int, int], Router] = {}
    top_ones: dict[tuple[int, int], set[int]] = {}
    for router in _choices(run, weights):
        operation = run.recorder.operations[router.node - len(run.inputs)]
        key = operation.call, router.among
        if operation.function.name in _TOP_ONE:
            # A top two may be written as two of them, the second over masked scores.
            scores = top_ones.setdefault(key, set())
            scores.add(operation.operands[0].born)
            router = router._replace(picks=min(len(scores), router.among))
        found[key] = router
    return list(found.values())
