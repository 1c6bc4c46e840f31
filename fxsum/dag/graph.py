"""The networkx graph that stores a report's nodes and edges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from fxsum.dag.records import Node, TensorInfo

if TYPE_CHECKING:
    import networkx as nx

Graph: TypeAlias = "nx.DiGraph[int]"
Edge = tuple[int, int, TensorInfo]  # its source, its target, and one tensor that it carries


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
    """Make the edits of a graph's nodes count from now on, before a user gets it."""
    if type(next(iter(graph._node.values()), None)) is dict:
        graph._node.update({number: Attributes(node) for number, node in graph._node.items()})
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
