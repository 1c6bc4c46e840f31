"""Finds the operations that may be routers: those that pick some among learnt scores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fxsum.records import Weight
from fxsum.tracing.fake import Storage
from fxsum.tracing.run import Run

_TOP_ONE = ("argmax", "argmin", "max", "min")
_ORDERING = ("sort", "argsort")
_CHOOSING = frozenset({"topk", *_TOP_ONE, *_ORDERING})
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


def _choices(run: Run, weights: dict[Storage, Weight]) -> Iterator[Router]:
    operations = run.recorder.operations
    for index, operation in enumerate(operations):
        name, node = operation.function.name, index + len(run.inputs)
        if name not in _CHOOSING or not operation.outputs or not operation.operands:
            continue
        scores, picked = operation.operands[0].tensor.shape, operation.outputs[-1]
        if picked.dtype != "int64" or not scores:
            continue
        shape, uses = picked.shape, _uses_of_indices(run, index)
        if name in _ORDERING:  # the choice is the slice that is taken of the order
            shape = next((each for each in uses if each != shape), shape)
        elif name in ("max", "min") and not uses and node not in run.recorder.read_by_python:
            continue  # pooling
        count = shape[-1] if len(shape) == len(scores) else 1
        is_learnt = any(
            each.resident in weights
            and len(each.tensor.shape) == 2
            and scores[-1] in each.tensor.shape
            for earlier in operations[max(index - _NEAR, 0) : index]
            for each in earlier.operands
        )
        if is_learnt and count < scores[-1] and shape[: len(scores) - 1] == scores[:-1]:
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
