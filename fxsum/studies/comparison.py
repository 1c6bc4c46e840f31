"""What changed between two reports: the totals, and the modules, matched by qualified name."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import Literal, NamedTuple

from fxsum.dag.measurements import SUMMED, Measurements, total_of
from fxsum.dag.records import Node, TensorInfo, Totals, Weight, tensors_in
from fxsum.dag.saved import Json, totals_of
from fxsum.views.options import measured

Status = Literal["added", "removed", "changed"]
STATUSES: tuple[Status, ...] = ("added", "removed", "changed")
FORMAT = "fxsum-diff"
VERSION = 1

_OF_TRAINING = (
    "backward_macs",
    "backward_flops",
    "saved_bytes",
    "grad_bytes",
    "optimizer_bytes",
    "peak_bytes",
)


class Change(NamedTuple):
    """One total of two reports. It is None in a report that lacks it."""

    before: int | None
    after: int | None

    @property
    def change(self) -> int | None:
        """`after - before`, if both are known."""
        return None if self.before is None or self.after is None else self.after - self.before


class Module(NamedTuple):
    """A module on one side. `figures` are those that both sides have."""

    type: str
    figures: dict[str, int]
    weights: tuple[Weight, ...]
    kernel: tuple[int, ...] | None
    output: TensorInfo | None

    @property
    def essence(self) -> object:
        """What makes it count as changed. An output can differ through no doing of its own."""
        weights = {
            weight.name: (weight.shape, weight.dtype, weight.trainable) for weight in self.weights
        }
        return self.type, self.figures, weights, self.kernel


class ModuleChange(NamedTuple):
    """An added or removed module has its children's figures too, and a changed one only its own.

    So the changes of all of them sum to the change of the total.
    """

    name: str
    before: Module | None
    after: Module | None

    @property
    def status(self) -> Status:
        return "added" if self.before is None else "removed" if self.after is None else "changed"

    def change(self, figure: str) -> int:
        before, after = (side.figures[figure] if side else 0 for side in (self.before, self.after))
        return after - before


class Side:
    """One of the two reports. `label` is the path or the name that it came from, if any."""

    def __init__(self, measurements: Measurements, label: str | None = None) -> None:
        self.measurements = measurements
        self.label = label or measurements.name
        self._nodes: dict[str, list[Node]] = defaultdict(list)
        for node in measurements.nodes:
            self._nodes[node["module"]].append(node)
        self._weights: dict[str, list[Weight]] = defaultdict(list)
        for weight in measurements.weights:
            self._weights[weight.module].append(weight)
        self._results = {call.module: call.result for call in reversed(measurements.calls)}

    @cached_property
    def totals(self) -> dict[str, int | None]:
        totals: dict[str, int | None] = totals_of(self.measurements)
        del totals["exact"]
        training = self.measurements.training
        return totals | {f"training.{name}": getattr(training, name, None) for name in _OF_TRAINING}

    @property
    def call(self) -> object:
        """What the figures depend on besides the model."""
        return self.measurements.settings, [node["outputs"] for node in self.measurements.inputs]

    @cached_property
    def is_checkpoint(self) -> bool:
        """Whether it is of a file of weights, whose modules are only parts of their names."""
        types = {info.type for name, info in self.measurements.modules.items() if name}
        return self.measurements.name == "Checkpoint" and types <= {"Module"}

    def alone(self, name: str, figures: list[str]) -> Module:
        return self._module(name, total_of(self._nodes[name]), figures)

    def with_children(self, name: str, figures: list[str]) -> Module:
        return self._module(name, self.measurements.module_totals[name], figures)

    def _module(self, name: str, totals: Totals, figures: list[str]) -> Module:
        info = self.measurements.modules[name]
        return Module(
            info.type,
            {figure: getattr(totals, figure) for figure in figures},
            tuple(self._weights[name]),
            info.kernel,
            next(tensors_in(self._results.get(name)), None),
        )


class Comparison:
    """Everything that differs, unfolded."""

    def __init__(self, before: Side, after: Side) -> None:
        self.before, self.after = before, after
        counted = [name for name in SUMMED if not name.endswith("seconds")]
        self.figures = measured(before.measurements, measured(after.measurements, counted))
        self.totals = {name: Change(old, after.totals[name]) for name, old in before.totals.items()}
        old, new = before.measurements.modules, after.measurements.modules
        # A name with dots in it can have another parent on the other side, and is then no match.
        kept: set[str | None] = {None}
        for name, info in new.items():
            if name in old and info.parent == old[name].parent and info.parent in kept:
                kept.add(name)
        self.modules = [
            ModuleChange(name, None, after.with_children(name, self.figures))
            for name, info in new.items()
            if name not in kept and info.parent in kept
        ]
        self.modules += [
            ModuleChange(name, before.with_children(name, self.figures), None)
            for name, info in old.items()
            if name not in kept and info.parent in kept
        ]
        for name in filter(kept.__contains__, new):
            was, now = before.alone(name, self.figures), after.alone(name, self.figures)
            if before.is_checkpoint:
                was = was._replace(type=now.type, kernel=now.kernel)
            elif after.is_checkpoint:
                now = now._replace(type=was.type, kernel=was.kernel)
            if was.essence != now.essence:
                self.modules.append(ModuleChange(name, was, now))
        if before.is_checkpoint or after.is_checkpoint:
            self.modules = [
                module
                for module in self.modules
                if module.status == "changed" or module.change("params")
            ]

    def having(self, status: Status) -> list[ModuleChange]:
        return [module for module in self.modules if module.status == status]

    def to_data(self) -> Json:
        return {
            "format": FORMAT,
            "version": VERSION,
            "before": _side_data(self.before.measurements),
            "after": _side_data(self.after.measurements),
            "totals": {
                name: total._asdict() | {"change": total.change}
                for name, total in self.totals.items()
            },
            **{status: list(map(_module_data, self.having(status))) for status in STATUSES},
        }


def _side_data(measurements: Measurements) -> Json:
    return {
        "name": measurements.name,
        "inputs": [
            {"name": node["name"], **node["outputs"][0]._asdict()} for node in measurements.inputs
        ],
        "settings": dict(measurements.settings),
        "exact": measurements.exact,
    }


def _module_data(module: ModuleChange) -> Json:
    sides = {"before": module.before, "after": module.after}
    return {"name": module.name} | {
        key: side and {"type": side.type, **side.figures} for key, side in sides.items()
    }
