"""Splits a panel into a trunk, the branches beside it and the towers that feed it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import networkx as nx

from fxsum.views.diagram.paper.layers import Layer, targets_of

_LIGHT = ("input", "output", "add", "multiply", "concatenate", "norm", "activation")


class Branch(NamedTuple):
    """A chain of layers, or none, that leaves the trunk after one row and joins it at another."""

    start: int
    stop: int  # for a branch that ends in an output, the row after its last layer
    layers: Sequence[Layer]


class Tree(NamedTuple):
    trunk: Sequence[Layer]
    branches: Sequence[Branch]
    towers: Sequence[tuple[Tree, list[int]]]  # each with the rows that its last layer feeds


def longest_path(layers: Sequence[Layer]) -> list[Layer]:
    """Return the longest path through some layers. It follows no context or initial state."""
    lengths: dict[Layer, tuple[int, int]] = {}
    before: dict[Layer, Layer] = {}
    for layer in layers:
        has_context = layer.kind == "recurrent" or any(
            each.name == "cross-attention" for each in (layer, *layer.inner)
        )
        sources = [s for s in (layer.sources[:1] if has_context else layer.sources) if s in lengths]
        rows, weight = 0, 0
        if sources:
            before[layer] = max(sources, key=lengths.__getitem__)
            rows, weight = lengths[before[layer]]
        lengths[layer] = rows + 1, weight + (layer.kind not in _LIGHT)
    inner = {source for layer in layers for source in layer.sources}
    path = [max((layer for layer in layers if layer not in inner), key=lengths.__getitem__)]
    while path[-1] in before:
        path.append(before[path[-1]])
    return path[::-1]


def _components(layers: Sequence[Layer]) -> list[list[Layer]]:
    graph: nx.Graph[Layer] = nx.Graph()
    graph.add_nodes_from(layers)
    graph.add_edges_from((s, layer) for layer in layers for s in layer.sources if s in graph)
    position = {layer: at for at, layer in enumerate(layers)}
    return [sorted(found, key=position.__getitem__) for found in nx.connected_components(graph)]


def tree_of(layers: Sequence[Layer]) -> Tree | None:
    """Return the layers as a trunk with branches and towers, or None if they are no such shape."""
    trunk, targets = longest_path(layers), targets_of(layers)
    rows = {layer: row for row, layer in enumerate(trunk)}
    branches = [
        Branch(rows[source], row, ())
        for row, layer in enumerate(trunk)
        for source in layer.sources
        if rows.get(source, row) < row - 1
    ]
    towers = []
    for group in _components([layer for layer in layers if layer not in rows]):
        starts = [rows[s] for layer in group for s in layer.sources if s in rows]
        stops = [rows[later] for later in targets[group[-1]]]
        if any(later in rows for layer in group[:-1] for later in targets[layer]):
            return None
        if not starts:
            tower = tree_of(group)
            if tower is None or tower.trunk[-1] is not group[-1] or not stops:
                return None
            towers.append((tower, stops))
            continue
        is_chain = all(layer.sources == [group[at]] for at, layer in enumerate(group[1:]))
        if starts[1:] or stops[1:] or not is_chain:
            return None
        stop = stops[0] if stops else starts[0] + len(group) + 1
        if stop - starts[0] <= len(group) or stop > len(trunk):
            return None
        branches.append(Branch(starts[0], stop, group))
    for a, b in combinations(sorted(branches, key=lambda branch: branch[:2]), 2):
        if a.start < b.start < a.stop - 1 and a.stop < b.stop and (a.layers or b.layers):
            return None  # one's arrow would cross the other's boxes
    if any(tower.towers for tower, _ in towers[1:]) or len(towers) > 3:
        return None
    return Tree(trunk, branches, towers)
