"""The page's rows, formatted as in the other views."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from fxsum._utils.units import format_shape
from fxsum.dag.records import TensorInfo
from fxsum.errors import printable
from fxsum.views.diagram.flow import family_of_part
from fxsum.views.diagram.palette import swatch_of
from fxsum.views.html.modules import parents_of
from fxsum.views.outline.cells import Cells, bound_of, format_figure
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT, Figures, Part, added, whole
from fxsum.views.outline.rows import Row, paths_of

_MOST_LISTED = 8


def _listed(lines: Sequence[str | TensorInfo]) -> str:
    more = [f"and {len(lines) - _MOST_LISTED:,} more"] * (len(lines) > _MOST_LISTED)
    return "\n".join(printable(str(line)) for line in [*lines[:_MOST_LISTED], *more])


def _details(outline: Outline, part: Part) -> Iterator[tuple[str, str]]:
    """Yield the labelled texts of a part's panel, its arguments and costs aside."""
    measurements, first = outline.measurements, next(part.pieces())
    if first.kind == "module" and part.kind != "bundle" and not part.period[1:]:
        weights = [
            f"{weight.name.rpartition('.')[2]} {format_shape(weight.shape)} {weight.dtype}"
            + ", frozen" * (not weight.trainable)
            for weight in outline.weights.get(first.module, ())
        ]
        yield "Weights", _listed(weights)
    elif first.kind == "operation":
        # The row may stand for every repeat, so a name leaves out that of the first.
        names = measurements.nodes[first.span.start]["weights"]
        yield "Weights", _listed([name.removeprefix(f"{first.module}.") for name in names])
    yield "Input", _listed(outline.inputs(part))
    yield "Output", _listed(outline.outputs(part))
    yield "Bound by", bound_of(outline, part) if measurements.estimate else ""
    if first.call is not None:
        yield "Source", printable(measurements.calls[first.call].source)
    elif first.span:
        yield "Source", printable(measurements.nodes[first.span.start]["source"])


def _costs(costs: Sequence[str], in_all: Figures, one: Figures) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, figures in ("all", in_all), ("one", one):
        found[key] = [whole(figures[AT[cost]]) for cost in costs]
        found[f"{key}Texts"] = [format_figure(cost, figures[AT[cost]]) for cost in costs]
    return found


def entries_of(cells: Cells, rows: Sequence[Row], costs: Sequence[str]) -> list[dict[str, Any]]:
    """Return an entry for each row. `all` counts every repeat, and `one` a single one.

    A detail is its label, its text, and whether it is of the whole model rather than of one device.
    """
    outline = cells.outline
    entries: list[dict[str, Any]] = []

    def texts(row: Row) -> list[str]:
        return [cells.label(row), cells.type(row), *(cells.text(row, c) for c in cells.columns)]

    for row, path, parent in zip(rows, paths_of(rows), parents_of(rows), strict=True):
        part = row.part
        one = part.each if part.kind == "run" else part.figures
        entry = {
            "parent": parent,
            "path": printable(path),
            "texts": texts(row),
            "isModule": part.kind in ("module", "run") and not part.is_functional,
            "isLayer": not outline.has_submodules(part),
            "count": row.times * part.count,
            "repeats": part.count,
            "family": swatch_of(family_of_part(outline.measurements.nodes, part))[:2],
            "details": [
                (label, text, label == "Weights") for label, text in _details(outline, part) if text
            ],
            **_costs(costs, row.in_all, one),
        }
        if part.kind == "run":
            entry["each"] = texts(row._replace(figures=one, is_each=True))
        entries.append(entry)
    return entries


def group_entry(
    rows: Sequence[Row], group: Sequence[int], layers: int, costs: Sequence[str]
) -> dict[str, Any]:
    """Return the sums over all calls of some alike layers. `one` is for one of the layers."""
    in_all = added(rows[at].in_all for at in group)
    one: Any = [n / layers if isinstance(n, float) else Fraction(n, layers) for n in in_all]
    calls = sum(rows[at].times * rows[at].part.count for at in group) // layers
    return {"rows": group, "count": layers, "calls": calls, **_costs(costs, in_all, one)}
