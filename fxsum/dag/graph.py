"""The networkx graph that stores a report's nodes and edges."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from fxsum.dag.records import Node, TensorInfo

if TYPE_CHECKING:
    import networkx as nx

Graph: TypeAlias = "nx.DiGraph[int]"
Edge = tuple[int, int, TensorInfo]  # its source, its target, and one tensor that it carries
# The names that fx keeps for itself, or that its code needs.
_RESERVED = frozenset(
    [*keyword.kwlist, *dir(builtins), *"inf nan torch device NoneType self output".split()]
)


def identifiers(names: Iterable[str]) -> Iterator[str]:
    """Yield a distinct Python name for each of some names, numbered as fx numbers its nodes."""
    used, counts = set(_RESERVED), dict[str, int]()
    for name in names:
        found = stem = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
        while found in used:
            counts[stem] = counts.get(stem, 0) + 1
            found = f"{stem}_{counts[stem]}"
        used.add(found)
        yield found


def fx_names(nodes: Sequence[Node]) -> list[str]:
    """Return the name that each node has in the graph of `fxsum.trace`."""
    names = identifiers(
        f"{node['module']}.{node['name']}".lstrip(".")
        if node["kind"] == "parameter"
        else node["name"]
        for node in nodes
        if node["kind"] != "output"
    )
    return ["output" if node["kind"] == "output" else next(names) for node in nodes]


def _counted(method: Callable[..., Any]) -> Any:
    def edit(*args: Any, **kwargs: Any) -> Any:
        Attributes.edits += 1
        return method(*args, **kwargs)

    return edit


class Attributes(dict[str, Any]):
    """A node's attributes. A user may edit them, and sums that were cached then go stale."""

    __slots__ = ()
    edits = 0  # of all nodes of all graphs
    __setitem__ = _counted(dict.__setitem__)
    __ior__ = _counted(dict.__ior__)
    update = _counted(dict.update)


def graph_of(nodes: Sequence[Node], edges: Iterable[Edge]) -> Graph:
    """Make the graph. Several edges between two nodes become one with all their tensors."""
    import networkx as nx  # here, so that `fxsum --help` does not wait for it

    targets: list[dict[int, Any]] = [{} for _ in nodes]
    sources: list[dict[int, Any]] = [{} for _ in nodes]
    more: dict[tuple[int, int], list[TensorInfo]] = {}
    for source, target, tensor in edges:
        if target in targets[source]:
            more.setdefault((source, target), []).append(tensor)
        else:
            edge = {"tensor": tensor, "tensors": (tensor,)}
            targets[source][target] = sources[target][source] = edge
    for (source, target), tensors in more.items():
        targets[source][target]["tensors"] += tuple(tensors)
    # These three tables are networkx's documented structure. Its methods take three times as long.
    graph: Any = nx.DiGraph(size=len(nodes))
    for table, rows in (graph._node, nodes), (graph._succ, targets), (graph._pred, sources):
        table.update(enumerate(rows))
    return graph  # type: ignore[no-any-return]


def watched(graph: Any) -> Graph:
    """Ready a graph for a user: give its nodes their fx names, and count their edits."""
    if type(next(iter(graph._node.values()), None)) is dict:
        names = fx_names(list(graph._node.values()))
        for (number, node), name in zip(list(graph._node.items()), names, strict=True):
            graph._node[number] = Attributes(node, fx_name=name)
        Attributes.edits += 1
    return graph  # type: ignore[no-any-return]


def with_attributes(graph: Graph, changes: Sequence[dict[str, Any]]) -> Graph:
    """Copy a graph, with some attributes of each node changed."""
    nodes: list[Any] = [graph.nodes[number] | change for number, change in enumerate(changes)]
    edges = (
        (source, target, tensor)
        for source, targets in graph.adjacency()
        for target, edge in targets.items()
        for tensor in edge["tensors"]
    )
    return graph_of(nodes, edges)


def edges_of(graph: Graph) -> Iterator[Edge]:
    """Yield the edges in order, one for each tensor, as `graph_of` takes them."""
    for source, target in sorted(graph.edges):
        for tensor in graph.edges[source, target]["tensors"]:
            yield source, target, tensor
