"""Everything that one analysis found, as plain data that every view reads."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any

from fxsum.dag.events import Events
from fxsum.dag.graph import Graph
from fxsum.dag.kernels import Kernel
from fxsum.dag.records import (
    DecodingStep,
    Estimate,
    Experts,
    Generation,
    Measured,
    ModuleCall,
    ModuleInfo,
    Node,
    Note,
    Peak,
    Stage,
    StepPeak,
    Totals,
    Training,
    Weight,
)
from fxsum.dag.roles import Role, role_of
from fxsum.errors import FxsumError
from fxsum.plans.plan import Settings

SUMMED = tuple(field.name for field in fields(Totals))
_summed_values = itemgetter(*SUMMED)


def total_of(nodes: Iterable[Node]) -> Totals:
    """Sum each additive attribute over some nodes."""
    return Totals(*map(sum, zip(*map(_summed_values, nodes), strict=True)))


@dataclass(frozen=True, eq=False)
class Measurements:
    """The DAG, the tables that its nodes refer to, and cached sums over it.

    With no input there are only parameter nodes.
    """

    name: str  # the model's class, or the function's name
    settings: Settings
    graph: Graph
    modules: dict[str, ModuleInfo]  # parents first, in the order that they were registered
    calls: tuple[ModuleCall, ...]
    weights: tuple[Weight, ...]
    notes: tuple[Note, ...]
    inactive_params: int = 0  # those of experts that one token does not visit
    experts: tuple[Experts, ...] = ()
    events: Events | None = None  # of a generation's prefill; none before format version 3
    tokens: int | None = None  # in the whole batch, for a language model
    split: str = ""  # the layers that tensor parallelism has split, in words
    peak: Peak | None = None
    step: Training | None = None  # read it as `training`
    profile: tuple[StepPeak, ...] = ()  # the step's memory, as the highs of short stretches
    generation: Generation | None = None
    steps: tuple[DecodingStep, ...] = ()
    update: tuple[tuple[Kernel, int], ...] = ()  # the optimizer's kernels, each with its count
    stages: tuple[Stage, ...] = ()  # if each device's share was worked out from one replica's trace
    estimate: Estimate | None = None
    measured: Measured | None = None

    @cached_property
    def _attributes(self) -> list[Any]:
        return [attributes for _, attributes in self.graph.nodes(data=True)]

    @cached_property
    def nodes(self) -> list[Node]:
        """The attributes of the graph's nodes, by their numbers."""
        if list(self.graph) != list(range(self.graph.graph["size"])):
            raise FxsumError(
                "Nodes were added to report.graph or removed from it, so the report cannot be "
                "shown or saved. Make such changes to report.graph.copy()."
            )
        return self._attributes

    @cached_property
    def training(self) -> Training | None:
        """The training step, with its sums taken from the graph."""
        sums = ("backward_macs", "backward_flops", "saved_bytes")
        return self.step and replace(
            self.step, **{name: getattr(self.totals, name) for name in sums}
        )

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
    def roles(self) -> list[Role]:
        """What each of `inputs` is for."""
        return [role_of(node["name"], node["outputs"][0].dtype) for node in self.inputs]

    @cached_property
    def outputs(self) -> list[Node]:
        return [node for node in self.nodes if node["kind"] == "output"]

    @cached_property
    def figures(self) -> list[tuple[Any, ...]]:
        """Each node's values of `SUMMED`."""
        return list(map(_summed_values, self._attributes))

    @cached_property
    def columns(self) -> list[tuple[Any, ...]]:
        """For each of `SUMMED`, its values over the nodes."""
        return list(zip(*self.figures, strict=True)) or [()] * len(SUMMED)

    @cached_property
    def totals(self) -> Totals:
        return Totals(*map(sum, self.columns))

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

    @cached_property
    def flops_per_token(self) -> int | None:
        """The FLOPs over the tokens, less those of a tower that sees no tokens."""
        if not self.tokens:
            return None
        import networkx as nx

        towers, tokens = [], []
        for number, (node, role) in enumerate(zip(self.inputs, self.roles, strict=True)):
            if node["outputs"][0].dtype.startswith("int") and role != "mask":
                tokens.append(number)
            elif "float" in node["outputs"][0].dtype and role != "cache":
                towers.append(number)
        apart = set(chain(*nx.bfs_layers(self.graph, towers))) if towers else set()
        if apart:
            apart.difference_update(*nx.bfs_layers(self.graph, tokens))
        return (
            self.totals.flops - sum(self.nodes[number]["flops"] for number in apart)
        ) // self.tokens

    @property
    def memory_bytes(self) -> int | None:
        """The peak of the whole call, training step or generation."""
        whole = self.step or self.generation
        return whole.peak_bytes if whole else self.peak.total if self.peak else None

    @property
    def batch(self) -> int | None:
        """The first dimension of the first input that has several."""
        shapes = (node["outputs"][0].shape for node in self.inputs)
        return next((shape[0] for shape in shapes if shape[1:]), None)

    @property
    def active_params(self) -> int:
        return self.totals.params - self.inactive_params

    @property
    def buffer_bytes(self) -> int:
        return sum([weight.nbytes for weight in self.weights if weight.is_buffer])

    @property
    def cache_bytes(self) -> int:
        return sum(node["outputs"][0].nbytes for node in self.outputs if node["is_cache"])

    @property
    def param_bytes_by_dtype(self) -> dict[str, int]:
        """The largest share first."""
        sizes: dict[str, int] = {}
        for weight in self.weights:
            if not weight.is_buffer:
                sizes[weight.dtype] = sizes.get(weight.dtype, 0) + weight.nbytes
        return dict(sorted(sizes.items(), key=lambda item: -item[1]))
