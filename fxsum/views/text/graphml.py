"""The DAG as GraphML, which Gephi, yEd and networkx read."""

from __future__ import annotations

from typing import Any

from fxsum.dag.graph import fx_names
from fxsum.dag.measurements import SUMMED, Measurements
from fxsum.errors import printable
from fxsum.views.options import View, measured

_WORDS = ("kind", "name", "family", "module", "source")


def as_graphml(measurements: Measurements, view: View) -> str:
    """Write each node's words and figures, and each edge's tensors. GraphML has no lists."""
    import networkx as nx

    graph: Any = nx.DiGraph(name=printable(measurements.name))
    nodes: list[Any] = measurements.nodes
    figures = measured(measurements, SUMMED)
    for number, (node, fx_name) in enumerate(zip(nodes, fx_names(nodes), strict=True)):
        words = {name: printable(node[name]) for name in _WORDS}
        outputs = ", ".join(map(str, node["outputs"]))
        graph.add_node(
            number,
            **words,
            fx_name=fx_name,
            outputs=outputs,
            **{name: node[name] for name in figures},
        )
    for source, target, edge in measurements.graph.edges(data=True):
        tensors = edge["tensors"]
        nbytes = sum(tensor.nbytes for tensor in tensors)
        graph.add_edge(source, target, tensors=", ".join(map(str, tensors)), nbytes=nbytes)
    return "\n".join(nx.generate_graphml(graph)) + "\n"
