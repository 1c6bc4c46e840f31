"""What a compiled step saves, by the rules of `solve_min_cut` in torch/_functorch/partitioners.py.

The backward pass recomputes cheap operators for free, so the least bytes to save are a minimum cut
between the values that cannot be recomputed and those that the backward pass reads.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import inf
from typing import NamedTuple

import networkx as nx

from fxsum.rewrites.joint import JointGraph, Operator, Value

_SHRINKAGE = 4  # a result that is so many times smaller than its operands is not recomputed
_DISTANCE_COST, _FARTHEST = 1.1, 100  # for each operator between a value and the backward pass


class _Vertex(NamedTuple):
    """A value in one part of the graph, where others are known by their places."""

    cost: int
    is_banned: bool  # from being recomputed
    is_needed: bool
    inputs: tuple[int, ...]


def _fuses(operator: Operator) -> bool:
    return operator.sort in ("cheap", "random")


def _fuses_into(reader: Operator) -> bool:
    return _fuses(reader) or reader.name in ("cat", "stack")


def _read_far_apart(graph: JointGraph) -> set[Operator]:
    """Find the operators that read a value only after a library's kernel has, as a residual sum."""
    first_unfused: dict[Value, float] = {}
    found: set[Operator] = set()
    for value in reversed(list(graph.forward_values())):
        readers = [reader for reader in value.readers if reader.is_forward]
        orders = (
            first_unfused[result] if _fuses_into(reader) else reader.order
            for reader in readers
            for result in reader.outputs
        )
        first = first_unfused[value] = min(orders, default=inf)
        assert value.maker is not None
        if value.maker.name != "convolution":  # a product's result is read through a view
            found.update(reader for reader in readers if reader.order > first)
    return found


def _is_banned(value: Value, far_apart: set[Operator]) -> bool:
    maker = value.maker
    if maker is None or maker.sort != "cheap" or maker in far_apart:
        return True
    if any(not (reader.is_forward or _fuses_into(reader)) for reader in value.readers):
        return True  # it would have to be written to memory again
    is_mask = maker.name == "le"
    return not is_mask and _SHRINKAGE * value.nbytes < sum(it[1] for it in maker.access.reads)


def _distances(graph: JointGraph) -> dict[Value, int]:
    """Count for each forward value the operators up to the backward pass."""
    found: dict[Value, int] = {}
    for value in reversed(list(graph.forward_values())):
        steps = (
            found[result] if reader.is_forward else 0
            for reader in value.readers
            for result in reader.outputs
        )
        found[value] = min(1 + min(steps, default=_FARTHEST), _FARTHEST)
    return found


def _cost(value: Value, distance: int) -> int:
    """Weigh a value's bytes. One that is not in memory anyway has to be written as well as read."""
    maker = value.maker
    is_fused = maker is not None and _fuses(maker) and all(map(_fuses_into, value.readers))
    return int(value.nbytes * _DISTANCE_COST**distance) * (2 if is_fused else 1)


@lru_cache(maxsize=256)  # repeated blocks give the same parts
def _cut(vertices: tuple[_Vertex, ...]) -> list[int]:
    """Return the places of the cheapest vertices that part the banned from the needed ones."""
    flow: nx.DiGraph[object] = nx.DiGraph()
    for at, vertex in enumerate(vertices):
        flow.add_edge(2 * at, 2 * at + 1, capacity=vertex.cost)
        flow.add_edges_from((2 * earlier + 1, 2 * at) for earlier in vertex.inputs)
        if vertex.is_banned:
            flow.add_edge("source", 2 * at)
        if vertex.is_needed:
            flow.add_edge(2 * at + 1, "sink")
    if "source" not in flow:
        return []
    before, _ = nx.minimum_cut(flow, "source", "sink")[1]
    return [at for at in range(len(vertices)) if 2 * at in before and 2 * at + 1 not in before]


def _parts(inputs: dict[Value, list[Value]]) -> Iterator[list[Value]]:
    """Yield the connected parts of a graph, each in the order of its keys."""
    joined = nx.utils.UnionFind(inputs)
    for value, earlier in inputs.items():
        joined.union(value, *earlier)
    parts: dict[Value, list[Value]] = {}
    for value in inputs:
        parts.setdefault(joined[value], []).append(value)
    yield from parts.values()


def saved_values(graph: JointGraph) -> set[Value]:
    """Return the inputs and the forward pass's values that are kept for the backward pass."""
    far_apart, distances = _read_far_apart(graph), _distances(graph)
    needed = dict.fromkeys(
        value
        for operator in graph.operators
        if not operator.is_forward
        for value in operator.inputs
        if value.nbytes and (value.maker is None or value.maker.is_forward)
    )
    saved = {value for value in needed if _is_banned(value, far_apart)}
    inputs: dict[Value, list[Value]] = {}  # of the values that may be saved; none if it is banned
    banned, pending = set[Value](), [value for value in needed if value not in saved]
    while pending:
        if (value := pending.pop()) not in inputs:
            if value.maker is None or _is_banned(value, far_apart):
                banned.add(value)
                inputs[value] = []
            else:
                inputs[value] = [it for it in value.maker.inputs if it.nbytes and it not in saved]
                pending += inputs[value]
    for part in _parts(inputs):
        places = {value: at for at, value in enumerate(part)}
        vertices = tuple(
            _Vertex(
                _cost(value, distances.get(value, 1)),
                value in banned,
                value in needed,
                tuple(places[earlier] for earlier in inputs[value]),
            )
            for value in part
        )
        saved.update(part[at] for at in _cut(vertices))
    return saved
