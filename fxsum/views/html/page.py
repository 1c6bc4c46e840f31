"""The report as one HTML file that works offline."""

from __future__ import annotations

import json
from html import escape
from string import Template
from typing import Any

from fxsum._utils.process import collector_paused
from fxsum._utils.undo import under
from fxsum._utils.units import format_bytes, unit_for
from fxsum.dag.measurements import SUMMED, Measurements
from fxsum.errors import printable
from fxsum.views.diagram.palette import KIND_FILLS
from fxsum.views.html.drawings import drawings_of
from fxsum.views.html.entries import entries_of, module_index
from fxsum.views.html.markup import asset, facts_html, heading_html, notes_html
from fxsum.views.options import View, measured
from fxsum.views.outline.cells import HEADINGS, Cells, legend
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.memory import memory_curve
from fxsum.views.outline.parts import AT
from fxsum.views.outline.rows import Row, opened_with_more, tree_rows

_MOST_ROWS = 20_000
_SCRIPTS = "rows tree search details diagram memory costmap ranking history".split()


@under(collector_paused)
def page_of(measurements: Measurements, view: View) -> str:
    outline = Outline(measurements, fold=view.fold, focus=view.focus, by_flow=True)
    cells = Cells(outline, view)
    shown, opened = opened_with_more(outline, view, _MOST_ROWS)
    lines = tree_rows(outline, opened, view.sort) if opened else []
    rows = [Row(outline.root, outline.root.figures, -1), *(row for row in lines if not row.is_each)]
    costs = [name for name in measured(measurements, SUMMED) if outline.root.figures[AT[name]]]
    entries = entries_of(cells, rows, costs)
    templates, drawing_numbers = drawings_of(outline, view, rows)
    for at, (row, entry) in enumerate(zip(rows, entries, strict=True)):
        entry.update(open=row.part in shown, drawing=drawing_numbers.get(at))
    data = {
        "columns": [
            {
                "heading": cells.heading(name),
                "name": name,
                "cost": costs.index(name) if name in costs else None,
                "isSpare": view.columns is None and name in ("output", "weight", "bound"),
            }
            for name in cells.columns
        ],
        "costs": [HEADINGS[name] for name in costs],
        "cost": costs.index(cells.cost) if cells.cost in costs else 0,
        "rows": entries,
        "modules": module_index(outline, rows),
        "notes": [
            [printable(note.place), printable(note.message), note.inexact]
            for note in measurements.notes
        ],
        "memory": _memory(measurements),
    }
    return Template(asset("page.html")).substitute(
        title=escape(printable(measurements.name)),
        style=asset("page.css"),
        heading=heading_html(measurements),
        facts=facts_html(measurements, view) + notes_html(measurements),
        legend=escape(legend(lines)),
        diagrams="\n".join(templates),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script="\n".join(asset(f"{name}.js") for name in _SCRIPTS),
    )


def _memory(measurements: Measurements) -> dict[str, Any] | None:
    """Return the data of the memory chart."""
    curve, estimate = memory_curve(measurements), measurements.estimate
    if curve is None:
        return None
    whole = "the step" if measurements.step else "the call"
    return {
        "title": f"Memory over {whole if curve.is_whole else 'the forward pass only'}",
        "peakWord": "Peak" if curve.is_whole else "Forward peak",
        "kinds": [[kind, KIND_FILLS[kind]] for kind in curve.kinds],
        "moments": [
            {
                "module": printable(moment.module),
                "sizes": moment.sizes,
                "texts": list(map(format_bytes, moment.sizes)),
                "reading": str(moment),
            }
            for moment in curve.moments
        ],
        "edges": [round(edge, 6) for edge in curve.edges],
        "stretches": curve.stretches,
        "peak": curve.peak,
        "unit": unit_for("_bytes", curve.moments[curve.peak].total),
        "limit": estimate
        and [estimate.usable_bytes, f"{estimate.gpu}: {format_bytes(estimate.usable_bytes)}"],
    }
