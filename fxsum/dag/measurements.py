"""Everything that one analysis found, as plain data that every view reads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from operator import itemgetter
from typing import TYPE_CHECKING, Any, cast

from fxsum.dag.records import (
    ModuleCall,
    ModuleInfo,
    Node,
    Note,
    Peak,
    Settings,
    TensorInfo,
    Totals,
    Training,
    Weight,
)

if TYPE_CHECKING:
    import networkx as nx

Edge = tuple[int, int, TensorInfo]  # its source, its target, and the tensor that it carries
SUMMED = tuple(field.name for field in fields(Totals))
_summed_values = itemgetter(*SUMMED)


def total_of(nodes: Iterable[Node]) -> Totals:
    """The sum of each additive attribute over some nodes."""
    nodes = list(nodes)
    return Totals(*[sum(map(itemgetter(name), nodes)) for name in SUMMED])


@dataclass(frozen=True, eq=False)
class Measurements:
    """The DAG and the tables beside it. With no input there are only parameter nodes."""

    name: str  # the model's class, or the function's name
    settings: Settings
    nodes: list[Node]  # each node's attributes, by its number
    edges: list[Edge]
    modules: dict[str, ModuleInfo]  # parents first, in the order that they were registered
    calls: tuple[ModuleCall, ...]
    weights: tuple[Weight, ...]
    notes: tuple[Note, ...]
    inactive_params: int = 0  # those of experts that one token does not visit
    tokens: int | None = None  # in the whole batch, for a language model
    peak: Peak | None = None
    training: Training | None = None

    @cached_property
    def graph(self) -> nx.DiGraph[int]:
        """Over the very dicts of `nodes`. Made on use: importing networkx outlasts a trace."""
        import networkx as nx

        graph: Any = nx.DiGraph()
        graph.node_attr_dict_factory = iter(self.nodes).__next__
        graph.add_nodes_from(range(len(self.nodes)))
        del graph.node_attr_dict_factory
        graph.add_weighted_edges_from(self.edges, weight="tensor")
        return cast("nx.DiGraph[int]", graph)

    @property
    def traced(self) -> bool:
        """Whether there was a call, and not only weights to count."""
        return bool(self.calls)

    @property
    def exact(self) -> bool:
        return not any(note.inexact for note in self.notes)

    @cached_property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if node["kind"] == "input"]

    @cached_property
    def outputs(self) -> list[Node]:
        return [node for node in self.nodes if node["kind"] == "output"]

    @cached_property
    def totals(self) -> Totals:
        return total_of(self.nodes)

    @cached_property
    def module_totals(self) -> dict[str, Totals]:
        """Each module's sums, its children included."""
        rows: dict[str, list[tuple[int, ...]]] = {name: [] for name in self.modules}
        for node in self.nodes:
            rows[node["module"]].append(_summed_values(node))
        totals = {}
        for name, module in reversed(self.modules.items()):
            row = tuple(map(sum, zip(*rows[name], strict=True)))
            totals[name] = Totals(*row)
            if row and module.parent is not None:
                rows[module.parent].append(row)
        return {name: totals[name] for name in self.modules}

    @property
    def active_params(self) -> int:
        return self.totals.params - self.inactive_params

    @property
    def buffer_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights if weight.is_buffer)

    @property
    def cache_bytes(self) -> int:
        return sum(node["outputs"][0].nbytes for node in self.outputs if node["is_cache"])

    @property
    def param_bytes_by_dtype(self) -> dict[str, int]:
        """The largest share first."""
        sizes: Counter[str] = Counter()
        for weight in self.weights:
            if not weight.is_buffer:
                sizes[weight.dtype] += weight.nbytes
        return dict(sizes.most_common())
