"""The folded hierarchy of parts that every view draws.

It follows the calls, so a module that runs twice appears twice and each node of the DAG is in one
place. A part's children are made on first use: a view pays only for what it opens.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate

from fxsum.dag.blocks import Blocks, wiring
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Node, TensorInfo, Weight, tensors_in
from fxsum.views.outline.parts import (
    AT,
    MACS,
    PARAMS,
    Figures,
    Part,
    added,
    averaged,
    listed,
)
from fxsum.views.outline.repeats import range_label, repeats, stem
from fxsum.views.outline.runs import runs_by_flow, runs_by_lap, span_of
from fxsum.views.outline.tidying import tidied

_CONTAINERS = ("ModuleList", "ModuleDict")
_IMPORTANCE = {MACS: 94, PARAMS: 5, AT["activation_bytes"]: 1}


class Outline:
    """The tree of a report's parts. `root` is the whole model, or the focused module.

    `by_flow` is for diagrams: repeats then fold only if their operations are also connected alike.
    `cost` names the one figure that makes a part important.
    """

    def __init__(
        self,
        measurements: Measurements,
        *,
        fold: bool = True,
        focus: str | None = None,
        by_flow: bool = False,
        cost: str | None = None,
    ) -> None:
        self.measurements = measurements
        self.fold = fold
        self._importance = _IMPORTANCE if cost is None else {AT[cost]: 1}
        self._runs = partial(runs_by_flow, measurements) if by_flow else runs_by_lap
        self._nodes = measurements.nodes
        self._blocks = Blocks(measurements)
        self._figures: list[Figures] = list(measurements.figures)
        zeros = [0] * (len(self._nodes) + 1)
        self._running = [
            list(accumulate(column, initial=0)) if any(column) else zeros
            for column in measurements.columns
        ]
        self._is_averaged = bytearray(len(self._nodes))  # for each node
        self._steps: dict[Part, Sequence[Part]] = {}
        self._children: dict[Part, Sequence[Part]] = {}
        self._numbers: dict[Hashable, int] = {}
        self._subcalls: dict[int | None, list[int]] = defaultdict(list)
        self._first_call: dict[str, int] = {}
        for number, call in enumerate(measurements.calls):
            self._subcalls[call.parent].append(number)
            self._first_call.setdefault(call.module, number)
        self._place_parameters()
        self.root = self._focused(focus) if focus else self._whole()

    def focused_on(self, part: Part) -> Outline:
        """Return a copy of this outline with `part` as its root, or a run's first repeat."""
        if part.kind == "run" and len(part.period) > 1:
            label = range_label([member.label for member in part.period])
            part = Part(
                "bundle", label, part.type, part.module, part.each, members=self.steps(part)
            )
        elif part.kind == "run":
            run, part = part, replace(part.members[0], figures=part.each)
            self._steps[part] = self.steps(run)
        focused = copy(self)
        focused.root, focused._children = part, {}
        return focused

    def _place_parameters(self) -> None:
        """Assign each parameter node to the first call of its module or nearest called ancestor."""
        modules, calls = self.measurements.modules, self.measurements.calls
        self._own: dict[str, list[int]] = defaultdict(list)
        self._held: dict[str | int, list[int]] = defaultdict(list)  # by uncalled module or call
        self._first_parameter = len(self._nodes)
        while (
            self._first_parameter and self._nodes[self._first_parameter - 1]["kind"] == "parameter"
        ):
            self._first_parameter -= 1
        for number in range(self._first_parameter, len(self._nodes)):
            module = self._nodes[number]["module"]
            self._own[module].append(number)
            name: str | None = module
            while name is not None and name not in self._first_call:
                self._held[name].append(number)
                name = modules[name].parent
            call = None if name is None else self._first_call[name]
            while call is not None:
                self._held[call].append(number)
                call = calls[call].parent

    @cached_property
    def _submodules(self) -> dict[str | None, list[str]]:
        found = defaultdict(list)
        for name, module in self.measurements.modules.items():
            found[module.parent].append(name)
        return found

    @cached_property
    def _active(self) -> set[str]:
        """The modules that were called, and their ancestors."""
        active = set(self._first_call)
        for name, module in reversed(self.measurements.modules.items()):
            if name in active and module.parent is not None:
                active.add(module.parent)
        return active

    @property
    def weights(self) -> dict[str, list[Weight]]:
        """Each module's own parameters. A tied parameter is listed under every owner."""
        return self._blocks.weights

    def _number(self, value: Hashable) -> int:
        return self._numbers.setdefault(value, len(self._numbers))

    def _key(self, part: Part, name: str) -> int:
        """Return an id that is equal for parts that count as repeats of each other."""
        if part.kind == "parameter":
            return self._number((name, part.figures, *self.outputs(part)))
        module = part.module if part.kind == "module" else None
        return self._number((name, self._blocks.sizes(part.span, module)))

    def likeness(self, part: Part) -> Hashable:
        """Return a key that is equal for parts with the same weights, operations and edges."""
        pieces = part.first_pieces()
        edges = wiring(self.measurements, span_of(pieces))
        return *(self._key(piece, "") for piece in pieces), edges

    def _module(self, name: str, under: str, span: range, call: int | None) -> Part:
        held = self._held.get(name if call is None else call, ())
        if span and self._is_averaged[span.start]:
            figures = added(self._figures[span.start : span.stop])
        else:
            figures = tuple([column[span.stop] - column[span.start] for column in self._running])
        if held:
            figures = added([figures, *(self._figures[number] for number in held)])
        module = self.measurements.modules[name]
        return Part("module", _relative(name, under), module.type, name, figures, span, held, call)

    def _called(self, number: int, under: str) -> Part:
        call = self.measurements.calls[number]
        return self._module(call.module, under, range(call.start, call.stop), number)

    def _whole(self) -> Part:
        call = 0 if self.measurements.traced else None
        root = self._module("", "", range(self._first_parameter), call)
        root.label = root.type = self.measurements.name
        return root

    def _focused(self, focus: str) -> Part:
        """Return one part that covers every call of the module named `focus`."""
        inside = {focus}
        for name, module in self.measurements.modules.items():
            if module.parent in inside:
                inside.add(name)
        found: list[Part] = []
        covered: set[int] = set()
        for number, call in enumerate(self.measurements.calls):
            if call.module in inside and call.parent not in covered:
                found.append(self._called(number, "" if call.module == focus else focus))
            if call.module in inside or call.parent in covered:
                covered.add(number)
        if focus not in self._active:
            return self._module(focus, "", range(0), None)
        if focus not in self._first_call:
            found += self._idle(focus)
        elif len(found) == 1:
            return found[0]
        figures = added(part.figures for part in found)
        kind = self.measurements.modules[focus].type
        return Part("bundle", focus, kind, focus, figures, members=self._folded(found))

    def _operations(self, start: int, stop: int) -> Iterable[Part]:
        for number in range(start, stop):
            node, figures = self._nodes[number], self._figures[number]
            if node["kind"] == "operation" or any(figures):
                span = range(number, number + 1)
                kind = self._function_type(node) if node["params"] else "(function)"
                yield Part("operation", node["name"], kind, node["module"], figures, span)

    def _function_type(self, node: Node) -> str:
        """Return a function's type cell, which names its parameters."""
        if node["weights"]:
            return f"(with {listed(name.rpartition('.')[2] for name in node['weights'])})"
        used = self.weights.get(node["module"], [])  # a report that fxsum 0.1 saved has no names
        if sum(weight.numel for weight in used) != node["params"]:
            used = [weight for weight in used if weight.numel == node["params"]]
            if len(used) != 1:
                return "(function)"
        return f"(with {listed(weight.name.rpartition('.')[2] for weight in used)})"

    def _idle(self, under: str) -> list[Part]:
        """Return a module's uncalled submodules, and the parameters that it does not use itself."""
        parts, pending = [], [under]
        while pending:
            name = pending.pop()
            kind = self.measurements.modules[name].type
            if name != under and name not in self._active and kind not in _CONTAINERS:
                parts.append(self._module(name, under, range(0), None))
                continue
            for number in self._own.get(name, ()):
                label, figures = (
                    _relative(self._nodes[number]["name"], under),
                    self._figures[number],
                )
                parts.append(Part("parameter", label, "(parameter)", name, figures, held=[number]))
            pending += [
                child
                for child in reversed(self._submodules.get(name, ()))
                if child in self._held or not self.measurements.traced
            ]
        return parts

    def _contents(self, part: Part) -> list[Part]:
        """Return a module part's direct submodule calls, operations and unused parameters."""
        if part.call is None:
            return self._idle(part.module)
        parts: list[Part] = []
        position = part.span.start
        for number in self._subcalls.get(part.call, ()):
            child = self._called(number, part.module)
            if position < child.span.start:
                parts += self._operations(position, child.span.start)
            parts.append(child)
            position = child.span.stop
        parts += self._operations(position, part.span.stop)
        if part.held and self._first_call[part.module] == part.call:
            parts += self._idle(part.module)
        return parts

    def _folded(self, parts: Sequence[Part]) -> Sequence[Part]:
        """Replace consecutive repeats among sibling parts with runs."""
        if not self.fold or len(parts) < 2:
            return parts
        stems = [part.label if part.kind == "operation" else stem(part.label) for part in parts]
        uses = Counter(stems)
        if len(uses) == len(parts):
            return parts
        keys = [
            self._key(part, name) if uses[name] > 1 else ~position
            for position, (part, name) in enumerate(zip(parts, stems, strict=True))
        ]

        def least(start: int, period: int) -> int:
            # Two single layers, or the query, key and value, read better on rows of their own.
            modules = [part for part in parts[start : start + period] if part.kind == "module"]
            return 2 if any(map(self.has_submodules, modules)) else 3 if modules else 4

        folded: list[Part] = []
        for start, period, count in repeats(keys, least):
            members = parts[start : start + period * count]
            folded += self._runs(members, period) if count > 1 else members
        return folded

    def _mean_repeat(self, run: Part) -> Sequence[Part]:
        """Return a run's first repeat, after giving its nodes the mean figures of all repeats."""
        period = run.period
        if self.measurements.training is None and self.measurements.estimate is None:
            return period
        parts = []
        for position, first in enumerate(period):
            alike = run.members[position :: len(period)]
            for nodes in zip(*(member.span for member in alike), strict=True):
                self._figures[nodes[0]] = averaged([self._figures[node] for node in nodes])
                self._is_averaged[nodes[0]] = True
            parts.append(replace(first, figures=averaged([member.figures for member in alike])))
        return parts

    def has_submodules(self, part: Part) -> bool:
        if part.members:
            return len(part.period) > 1 or self.has_submodules(part.members[0])
        if part.call is None:
            return part.kind == "module" and part.module in self._submodules
        return part.call in self._subcalls

    def steps(self, part: Part) -> Sequence[Part]:
        """Return the parts directly inside a part, or inside a run's first repeat, in order."""
        if part not in self._steps:
            if part.kind == "module":
                found = self._folded(self._contents(part))
            elif part.kind != "run":
                found = part.members
            elif len(period := self._mean_repeat(part)) == 1:
                found = self.steps(period[0])
            else:
                found = self._folded(period)
            self._steps[part] = found
        return self._steps[part]

    def children(self, part: Part) -> Sequence[Part]:
        """Return a part's child rows: its `steps` without free reshapes, minor functions bundled.

        A module that is one operation has none, since the child would repeat its row.
        """
        if part not in self._children:
            found = self.steps(part)
            if self.fold and part.kind != "bundle":
                found = tidied(self._nodes, found)
            if part is not self.root and len(found) == 1 and found[0].is_functional:
                found = () if self.fold or found[0].kind == "operation" else found
            self._children[part] = found
        return self._children[part]

    @property
    def main_cost(self) -> str:
        """The column that shares are computed from, unless the user sorts by another."""
        costs = ("measured_seconds", "seconds", "macs", "flops", "params", "activation_bytes")
        return next((name for name in costs if self.root.figures[AT[name]]), "params")

    def importance(self, figures: Figures) -> float:
        """Score figures from 0 to 1 by their shares of MACs, parameters and activation memory."""
        whole, blend, total = self.root.figures, 0.0, 0
        for at, weight in self._importance.items():
            if whole[at]:
                blend += weight * figures[at] / whole[at]
                total += weight
        return blend / (total or 1)

    def inputs(self, part: Part) -> Sequence[TensorInfo]:
        if part.members:
            return self.inputs(part.members[0])
        if part.call is not None:
            call = self.measurements.calls[part.call]
            return list(tensors_in((call.args, call.kwargs)))
        return self._nodes[part.span.start]["inputs"] if part.span else ()

    def outputs(self, part: Part) -> Sequence[TensorInfo]:
        if part.kind == "bundle" and part.is_minor:
            results = map(self.outputs, reversed(part.members))
            return max(results, key=lambda tensors: tensors[0].nbytes if tensors else 0)
        if part.members:
            return self.outputs(part.members[-1])
        if part.call is not None:
            return list(tensors_in(self.measurements.calls[part.call].result))
        if part.kind == "module":
            return ()
        return self._nodes[(part.span or part.held)[0]]["outputs"]

    def is_uncalled(self, part: Part) -> bool:
        first = next(part.pieces())
        idle = first.kind == "module" and first.call is None and part.kind != "bundle"
        return idle and self.measurements.traced


def _relative(name: str, under: str) -> str:
    return name.removeprefix(f"{under}.") if under else name
