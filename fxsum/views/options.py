"""The options of the views. One name means one thing in all of them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from fxsum._utils.numbers import whole_number
from fxsum.dag.measurements import SUMMED, Measurements
from fxsum.errors import FxsumError, bad_option, did_you_mean, either, named, train_mode

COLUMNS = ("input", "output", "weight", "kernel", *SUMMED, "bound", "receptive_field", "share")
DIRECTIONS = ("down", "right", "up")
STYLES = ("detailed", "paper")
MIN_WIDTH = 40
_NEED_TRAINING = ("backward_macs", "backward_flops", "saved_bytes")
_NEED_A_GPU = ("seconds", "bound")
_NEED_INPUT = (
    "input", "output", "macs", "flops", "activation_bytes", "receptive_field", *_NEED_TRAINING
)  # fmt: skip


class OutlineOptions(TypedDict, total=False):
    """Which parts of the model a view shows."""

    depth: int | None
    fold: bool
    focus: str | None
    expand: Sequence[str] | None


class RecordOptions(OutlineOptions, total=False):
    """The options of `Report.records`."""

    columns: Sequence[str] | None
    sort: str | None


class TreeOptions(RecordOptions, total=False):
    """The options of `Report.tree`, `Report.table` and `Report.show`."""

    rounded: bool
    width: int | None


class DiagramOptions(OutlineOptions, total=False):
    """The options of `Report.diagram`."""

    direction: str
    heat: str | None
    frames: bool
    aspect: float | None
    style: str
    labels: Mapping[str, str] | None


class PlotOptions(OutlineOptions, total=False):
    """The options of `Report.plot`, for a cost by layer."""


class SaveOptions(TreeOptions, DiagramOptions, total=False):
    """The options of `Report.save`. Each format takes those of the view that it holds."""


@dataclass(frozen=True, slots=True)
class View:
    """Options that have been checked against a report."""

    depth: int | None = None
    fold: bool = True
    focus: str | None = None
    columns: Sequence[str] | None = None
    sort: str | None = None
    rounded: bool = True
    width: int | None = None
    direction: str = "down"
    heat: str | None = None
    expand: Sequence[str] | None = None
    frames: bool = True
    aspect: float | None = None
    style: str = "detailed"
    labels: Mapping[str, str] | None = None

    @property
    def fitted(self) -> bool:
        """Whether it is left to the view how much to open."""
        return self.depth is None and self.fold and self.expand is None


def measured(measurements: Measurements, columns: Sequence[str]) -> list[str]:
    """Return those of the columns that a report has figures for."""
    if measurements.estimate is None or not measurements.traced:
        columns = [column for column in columns if column not in _NEED_A_GPU]
    if measurements.measured is None:
        columns = [column for column in columns if column != "measured_seconds"]
    if not measurements.traced:
        return [column for column in columns if column not in _NEED_INPUT]
    if measurements.training is None:
        return [column for column in columns if column not in _NEED_TRAINING]
    return list(columns)


def checked(
    measurements: Measurements, options: Mapping[str, Any], known: Collection[str], user: str
) -> View:
    """Check a view's options. `known` are those that `user`, such as "tree()", takes."""
    for name in options:
        if name not in known:
            raise FxsumError(
                f"{user} has no option {name!r}. It takes {', '.join(known) or 'none'}."
                + did_you_mean(name, known),
                option=name,
            )
    view = View(**options)
    for name, number, least in ("depth", view.depth, 0), ("width", view.width, MIN_WIDTH):
        if number is not None:
            whole_number(name, number, least)
    for name, flag in (("fold", view.fold), ("rounded", view.rounded), ("frames", view.frames)):
        if not isinstance(flag, bool):
            raise bad_option(name, flag, "is not a flag", "True or False")
    _check_choice("direction", view.direction, DIRECTIONS)
    _check_choice("style", view.style, STYLES)
    for name, cost in (("sort", view.sort), ("heat", view.heat)):
        if cost is not None:
            check_column(measurements, name, cost, SUMMED)
    if view.columns is not None:
        if isinstance(view.columns, str) or not isinstance(view.columns, Sequence):
            raise bad_option(
                "columns", view.columns, "is not a list", "one such as ['output', 'params']"
            )
        for column in view.columns:
            check_column(measurements, "columns", column, COLUMNS)
    if view.focus is not None:
        _check_focus(measurements, view.focus)
    is_ratio = type(view.aspect) in (int, float) and 0.01 <= (view.aspect or 0) <= 100
    if view.aspect is not None and not is_ratio:
        raise bad_option(
            "aspect", view.aspect, "is no shape of a page", "its width over its height"
        )
    if view.expand is not None:
        is_list = isinstance(view.expand, Sequence) and not isinstance(view.expand, str)
        if not (is_list and all(isinstance(name, str) for name in view.expand)):
            raise bad_option("expand", view.expand, "is not a list", "one such as ['encoder']")
        modules_to_expand(measurements, view.expand)
    if view.labels is not None:
        _check_labels(measurements, view.labels)
    return view


def _check_labels(measurements: Measurements, labels: object) -> None:
    if not isinstance(labels, Mapping) or not all(
        isinstance(text, str) for pair in labels.items() for text in pair
    ):
        expected = "one such as {'Bottleneck': 'Residual block'}"
        raise bad_option("labels", labels, "is not a dict of texts", expected)
    labels_by_module(measurements, labels)


def labels_by_module(measurements: Measurements, labels: Mapping[str, str]) -> dict[str, str]:
    """Return the label of each module that `labels` renames. A name wins over a type or pattern."""
    ends = {node["name"] or node["kind"] for node in measurements.inputs + measurements.outputs}
    found: dict[str, str] = {}
    for key in sorted(labels, key=measurements.modules.__contains__):
        if key in measurements.modules or key not in ends:
            found |= dict.fromkeys(_modules_named(measurements, "labels", key), labels[key])
    return found


def _modules_named(measurements: Measurements, option: str, pattern: str) -> list[str]:
    """Return the modules that a name, a pattern of names or a type stands for."""
    modules = measurements.modules
    # A star stands for a part of one name, and never for a dot.
    glob = re.compile("[^.]*".join(map(re.escape, pattern.split("*"))))
    names = [name for name in modules if glob.fullmatch(name) or modules[name].type == pattern]
    if not names:
        hint = did_you_mean(pattern, {*modules, *(module.type for module in modules.values())})
        raise bad_option(option, pattern, "names no module", "a qualified name or a type", hint)
    return names


def modules_to_expand(measurements: Measurements, patterns: Sequence[str]) -> set[str]:
    """Return the modules that names, patterns of names or types stand for, and all above them."""
    modules, found = measurements.modules, set[str]()
    for pattern in patterns:
        for name in _modules_named(measurements, "expand", pattern):
            above: str | None = name
            while above is not None and above not in found:
                found.add(above)
                above = modules[above].parent
    return found


def _check_choice(name: str, choice: object, choices: Sequence[str]) -> None:
    if choice not in choices:
        raise FxsumError(
            f"{choice!r} is no choice for {name}. Pass one of {', '.join(choices)}."
            + did_you_mean(str(choice), choices),
            option=name,
            expected=tuple(choices),
            got=choice,
        )


def check_column(measurements: Measurements, name: str, column: str, known: Sequence[str]) -> None:
    _check_choice(name, column, known)
    if not measured(measurements, [column]):
        remedy = "an input and " + train_mode() if column in _NEED_TRAINING else "an input"
        remedy = "an input and " + named("gpu") if column in _NEED_A_GPU else remedy
        remedy = (
            either("fxsum.profile", "fxsum profile") if column == "measured_seconds" else remedy
        )
        raise FxsumError(
            f"This report has no {column!r} for {name}. Make it with " + remedy + ".",
            option=name,
            got=column,
        )


def _check_focus(measurements: Measurements, focus: object) -> None:
    if not isinstance(focus, str):
        raise FxsumError(
            f"focus is a {type(focus).__name__}. Pass a module's qualified name, as in 'layers.0'.",
            option="focus",
            got=focus,
        )
    if focus not in measurements.modules:
        endings = [name for name in measurements.modules if name.endswith(f".{focus}")]
        expected = either(
            "a key of report.modules", "a qualified name, as --no-fold --table lists them"
        )
        hint = did_you_mean(endings[0] if endings else focus, endings or measurements.modules)
        raise bad_option("focus", focus, "names no module", expected, hint)
