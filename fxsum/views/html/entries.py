"""The page's rows, formatted as in the other views, and the index from modules to rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from fxsum._utils.units import format_shape
from fxsum.dag.records import TensorInfo
from fxsum.errors import printable
from fxsum.views.diagram.flow import family_of_part
from fxsum.views.diagram.palette import swatch_of
from fxsum.views.outline.cells import Cells, bound_of, format_figure
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT, Part, whole
from fxsum.views.outline.rows import Row, paths_of

_MOST_LISTED = 8


def _listed(lines: Sequence[str | TensorInfo]) -> str:
    more = [f"and {len(lines) - _MOST_LISTED:,} more"] * (len(lines) > _MOST_LISTED)
    return "\n".join(printable(str(line)) for line in [*lines[:_MOST_LISTED], *more])


def _details(outline: Outline, part: Part) -> Iterator[tuple[str, str]]:
    """Yield the labelled texts of a part's panel, its costs aside."""
    measurements, first = outline.measurements, next(part.pieces())
    if first.kind == "module" and part.kind != "bundle" and not part.period[1:]:
        yield "Arguments", printable(measurements.modules[first.module].arguments)
        weights = [
            f"{weight.name.rpartition('.')[2]} {format_shape(weight.shape)} {weight.dtype}"
            + ", frozen" * (not weight.trainable)
            for weight in outline.weights.get(first.module, ())
        ]
        yield "Weights", _listed(weights)
    elif first.kind == "operation":
        yield "Weights", _listed(measurements.nodes[first.span.start]["weights"])
    yield "Input", _listed(outline.inputs(part))
    yield "Output", _listed(outline.outputs(part))
    yield "Bound by", bound_of(outline, part) if measurements.estimate else ""
    if first.call is not None:
        yield "Source", printable(measurements.calls[first.call].source)
    elif first.span:
        yield "Source", printable(measurements.nodes[first.span.start]["source"])


def entries_of(cells: Cells, rows: Sequence[Row], costs: Sequence[str]) -> list[dict[str, Any]]:
    """Return an entry for each row. `all` counts every repeat, and `one` a single one."""
    outline = cells.outline
    entries: list[dict[str, Any]] = []
    parents: list[int] = []

    def texts(row: Row) -> list[str]:
        return [cells.label(row), cells.type(row), *(cells.text(row, c) for c in cells.columns)]

    for row, path in zip(rows, paths_of(rows), strict=True):
        part = row.part
        del parents[row.level + 1 :]
        one = part.each if part.kind == "run" else part.figures
        entry = {
            "parent": parents[-1] if parents else None,
            "path": printable(path),
            "texts": texts(row),
            "isModule": part.kind in ("module", "run") and not part.is_functional,
            "isLayer": not outline.has_submodules(part),
            "count": row.times * part.count,
            "family": swatch_of(family_of_part(outline.measurements.nodes, part))[:2],
            "details": [detail for detail in _details(outline, part) if detail[1]],
        }
        for key, figures in ("all", row.in_all), ("one", one):
            entry[key] = [whole(figures[AT[cost]]) for cost in costs]
            entry[f"{key}Texts"] = [format_figure(cost, figures[AT[cost]]) for cost in costs]
        if part.kind == "run":
            entry["each"] = texts(row._replace(figures=one, is_each=True))
        parents.append(len(entries))
        entries.append(entry)
    return entries


def _repeats(rows: Sequence[Row]) -> dict[str, list[tuple[int, str, str]]]:
    """Map each module of a run to the run's row, its counterpart in the first repeat, and words."""
    found = defaultdict(list)
    for at, row in enumerate(rows):
        run, period = row.part, row.part.period
        for position, member in enumerate(run.members if run.kind == "run" else ()):
            repeat, place = divmod(position, len(period))
            for piece, first in zip(member.pieces(), period[place].pieces(), strict=False):
                if piece.kind == "module" and not run.shares_weights:
                    words = f"repeat {repeat + 1} of {run.count}"
                    found[piece.module].append((at, first.module, words))
    return found


def module_index(outline: Outline, rows: Sequence[Row]) -> list[tuple[str, int, str, str]]:
    """Return each module's name, the row that shows it, which repeat it is there, and its type."""
    own = {
        row.part.module: at for at, row in reversed([*enumerate(rows)]) if row.part.kind == "module"
    }
    shared = {
        piece.module: at
        for at, row in enumerate(rows)
        for piece in row.part.pieces()
        if piece.kind == "module"
    }
    repeats, index = _repeats(rows), []
    shown_as: dict[str | None, tuple[str, int | None, list[str]]] = {None: ("", None, [])}
    for name, module in outline.measurements.modules.items():
        prefix, above, words = shown_as[module.parent]
        first, outer = prefix + name.removeprefix(module.parent or ""), -1
        while found := next((item for item in repeats.get(first, ()) if item[0] > outer), None):
            outer, first, words = found[0], found[1], [*words, found[2]]
        at = own.get(first, shared.get(first, 0 if name == outline.root.module else above))
        shown_as[name] = first, at, words
        if at is not None:
            index.append((printable(name), at, ", ".join(words), printable(module.type)))
    return index
