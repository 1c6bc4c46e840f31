"""The DAG's edges, with those of every repeat of a run moved onto its first repeat."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fxsum.dag.records import Node, TensorInfo
from fxsum.views.diagram.streams import ARITHMETIC, Streams
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import Part
from fxsum.views.outline.repeats import range_label, stem

_ENDS_APART = 4
_MOST_ENDS = 8
_JOINING, _STEPS_TO_A_JOIN = ("add", "sub", "cat", "stack", "addcmul", "lerp"), 4


class Wire(NamedTuple):
    source: int
    target: int
    tensor: TensorInfo
    is_carried: bool  # from one repeat of a run to a later one
    is_joined: bool = False  # see `Link`
    is_condition: bool = False


class End(NamedTuple):
    """One or more tensors that enter or leave a diagram."""

    label: str
    nodes: Sequence[int]
    tensors: Sequence[TensorInfo]
    is_cache: bool = False


def _operations(parts: Sequence[Part]) -> Iterator[int]:
    for part in parts:
        for piece in part.pieces():
            yield from piece.span


class Wiring:
    """The edges under an outline's root, and the tensors that enter and leave it."""

    def __init__(self, outline: Outline, streams: Streams) -> None:
        self._outline = outline
        self._nodes = nodes = outline.measurements.nodes
        self._first: dict[int, int] = {}  # each node's counterpart in the first repeat
        self._repeats: dict[int, tuple[tuple[Part, int], ...]] = defaultdict(tuple)
        self._part_nodes: dict[Part, list[int]] = {}
        self.streams = streams
        self._fold_runs()
        inside = {n for n in _operations([outline.root]) if nodes[n]["kind"] == "operation"}
        self._kept = sorted(inside - self._first.keys())
        self.wires = self._wires(inside)
        self.joins = {node for node in self._kept if self._is_join(node)}
        if outline.root.module:
            self.inputs, self.outputs = self._borders(inside)
        else:
            self.inputs, self.outputs = self._model_ends("input"), self._model_ends("output")

    def _fold_runs(self) -> None:
        """Record the repeats that each node is in, and its counterpart in the first repeat."""
        runs, pending = [], [self._outline.root]
        while pending:
            part = pending.pop()
            if part.kind == "run":
                runs.append(part)
            pending += self._outline.steps(part)
        for run in reversed(runs):  # inner runs first
            first = list(_operations(run.period))
            inner = [self._repeats[node] for node in first]
            for position, node in enumerate(_operations(run.members)):
                repeat, at = divmod(position, len(first))
                self._repeats[node] = ((run, repeat), *inner[at])
                if repeat:
                    self._first[node] = self._first.get(first[at], first[at])

    def _is_carried(self, source: int, target: int) -> bool:
        return any(
            run is other and repeat != later
            for (run, repeat), (other, later) in zip(
                self._repeats[source], self._repeats[target], strict=False
            )
        )

    def _is_join(self, node: int) -> bool:
        """Whether a node takes the same result from several repeats of a run."""
        sources = self._outline.measurements.graph.pred[node]
        return len({self._first.get(source, source) for source in sources}) < len(sources)

    def _joins(self, node: int, steps: int = _STEPS_TO_A_JOIN) -> bool:
        """Whether a node adds or concatenates tensors, or only reshapes or scales one for that."""
        graph, about = self._outline.measurements.graph, self._nodes[node]
        if about["kind"] != "operation" or about["macs"] or about["params"]:
            return False
        name = about["name"].rstrip("_")
        if len(graph.pred[node]) > 1:
            return name in _JOINING
        is_passed_on = about["family"] in ("view", "movement") or name in ("mul", "div", "dropout")
        return (
            is_passed_on
            and steps > 0
            and any(self._joins(later, steps - 1) for later in graph[node])
        )

    def _wires(self, inside: set[int]) -> list[Wire]:
        graph, first = self._outline.measurements.graph, self._first
        if self._outline.root.module:
            edges = [
                *graph.in_edges(inside, data="tensor"),
                *graph.out_edges(inside, data="tensor"),
            ]
        else:
            edges = list(graph.edges(data="tensor"))
        return sorted(
            {
                Wire(
                    first.get(a, a),
                    first.get(b, b),
                    tensor,
                    self._is_carried(a, b),
                    self._joins(b),
                    self._conditions(a, b),
                )
                for a, b, tensor in edges
            }
        )

    def _conditions(self, source: int, target: int, steps: int = _STEPS_TO_A_JOIN) -> bool:
        """Whether an edge only scales or shifts other data, at once or after reshapes."""
        graph, about = self._outline.measurements.graph, self._nodes[target]
        if len(graph.pred[target]) > 1:
            return source in self.streams.conditions(target)
        is_passed_on = about["family"] in ("view", "movement") or about["name"] in ARITHMETIC
        later = graph[target] if is_passed_on and steps else ()
        return bool(later) and all(self._conditions(target, node, steps - 1) for node in later)

    def nodes_of(self, part: Part) -> list[int]:
        """Return a part's operation nodes in first repeats, or else its parameter nodes."""
        if part not in self._part_nodes:
            pieces = part.first_pieces()
            kept = self._kept
            self._part_nodes[part] = [
                node
                for piece in pieces
                for node in kept[
                    bisect_left(kept, piece.span.start) : bisect_left(kept, piece.span.stop)
                ]
            ] or [node for piece in part.pieces() for node in piece.held]
        return self._part_nodes[part]

    def _model_ends(self, kind: str) -> list[End]:
        return _grouped(
            [
                End(_end_label(node), [number], node["outputs"], node["is_cache"])
                for number, node in enumerate(self._nodes)
                if node["kind"] == kind
            ]
        )

    def _borders(self, inside: set[int]) -> tuple[list[End], list[End]]:
        """Return the inputs and outputs of the focused module. Outputs get negative node ids."""
        nodes = self._nodes
        entering: dict[str, dict[int, TensorInfo]] = defaultdict(dict)
        leaving: dict[int, End] = {}
        for at, wire in enumerate(self.wires):
            source = nodes[wire.source]
            if wire.source not in inside and source["kind"] != "parameter":
                origin = source["module"] or self._outline.measurements.name
                label = source["name"] if source["kind"] == "input" else f"from {origin}"
                entering[label][wire.source] = wire.tensor
            elif wire.target not in inside:
                self.wires[at] = wire._replace(target=~wire.source)
                is_cache = nodes[wire.target]["is_cache"]
                leaving.setdefault(
                    wire.source, End("output", [~wire.source], [wire.tensor], is_cache)
                )
        inputs = [
            End(label, list(tensors), list(tensors.values())) for label, tensors in entering.items()
        ]
        return _grouped(inputs), _grouped(list(leaving.values()))


def _end_label(node: Node) -> str:
    """Return an input's or output's name. A bare tuple index becomes, say, "output 0"."""
    name = node["name"]
    return f"{node['kind']} {name}".strip() if not name or name[0].isdigit() else name


def _joined(label: str, ends: Sequence[End]) -> End:
    nodes = [node for end in ends for node in end.nodes]
    tensors = [tensor for end in ends for tensor in end.tensors]
    return End(label, nodes, tensors, any(end.is_cache for end in ends))


def _grouped(ends: Sequence[End]) -> list[End]:
    """Merge the cache's tensors into one end, and group the others by name if there are many."""
    homes = {end.label.partition(".")[0] for end in ends if end.is_cache}
    cache: list[End] = []
    rest: list[End] = []
    for end in ends:
        # A cache's scalar counters belong in its box, but do not count towards its size.
        is_counter = end.label.partition(".")[0] in homes and not any(t.shape for t in end.tensors)
        if end.is_cache or is_counter:
            cache.append(end if end.is_cache else end._replace(tensors=()))
        else:
            rest.append(end)
    if len(rest) > _ENDS_APART:
        families = defaultdict(list)
        for end in rest:
            families[stem(end.label.partition(".")[0])].append(end)
        rest = []
        for family in families.values():
            label = range_label([end.label.partition(".")[0] for end in family])
            rest += [_joined(label, family)] if len(family) > 2 else family
    if len(rest) > _MOST_ENDS:
        rest[_MOST_ENDS - 1 :] = [_joined("others", rest[_MOST_ENDS - 1 :])]
    return rest + ([_joined("cache", cache)] if cache else [])
