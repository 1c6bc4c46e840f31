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
from fxsum.views.html.drawings import drawings_of
from fxsum.views.html.entries import entries_of, group_entry
from fxsum.views.html.markup import asset, facts_html, heading_html, notes_html, verdict_html
from fxsum.views.html.modules import Place, calls_together, places_of
from fxsum.views.options import View, measured
from fxsum.views.outline.cells import HEADINGS, Cells, is_inference, legend
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.memory import ALLOWANCE, FILLS, memory_curve, verdict_of
from fxsum.views.outline.parts import AT, MACS
from fxsum.views.outline.rows import Row, opened_with_more, tree_rows

_MOST_ROWS = 20_000
_WHOLE = ("params", "trainable_params")  # the rest of a spread model's figures are one device's
_SPREAD = "Params are the whole model's, and all other figures one device's."
_SCRIPTS = "rows tree search details diagram memory costmap ranking history".split()


@under(collector_paused)
def page_of(measurements: Measurements, view: View) -> str:
    outline = Outline(measurements, fold=view.fold, focus=view.focus, by_flow=True)
    cells = Cells(outline, view)
    shown, opened = opened_with_more(outline, view, _MOST_ROWS)
    lines = tree_rows(outline, opened, view.sort) if opened else []
    rows = [Row(outline.root, outline.root.figures, -1), *(row for row in lines if not row.is_each)]
    costs = [name for name in measured(measurements, SUMMED) if outline.root.figures[AT[name]]]
    if is_inference(measurements) and "trainable_params" not in cells.columns:
        costs = [name for name in costs if name != "trainable_params"]
    entries, places = entries_of(cells, rows, costs), places_of(outline, rows)
    devices = measurements.settings["devices"] * measurements.settings["tensor_parallel"]
    templates, drawing_numbers = drawings_of(outline, view, rows)
    for at, (row, entry) in enumerate(zip(rows, entries, strict=True)):
        entry.update(open=row.part in shown, drawing=drawing_numbers.get(at))
    data = {
        "columns": [
            {
                "heading": cells.heading(name),
                "name": name,
                "cost": costs.index(name) if name in costs else None,
            }
            for name in cells.columns
        ],
        "spare": _spare_columns(cells, view),
        "costs": [
            {"heading": HEADINGS[name], "isOfWeights": AT[name] < MACS, "isWhole": name in _WHOLE}
            for name in costs
        ],
        "devices": devices if devices > 1 else None,
        "cost": costs.index(cells.cost) if cells.cost in costs else 0,
        "rows": entries,
        "groups": [group_entry(rows, *group, costs) for group in calls_together(rows, places)],
        **_modules(measurements, places),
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
        verdict=verdict_html(measurements, view),
        facts=facts_html(measurements, view) + notes_html(measurements),
        legend=escape(legend(lines) + (f" {_SPREAD}" if devices > 1 else "")),
        diagrams="\n".join(templates),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script="\n".join(asset(f"{name}.js") for name in _SCRIPTS),
    )


def _spare_columns(cells: Cells, view: View) -> list[str]:
    """Return the columns that a narrow tree hides, in order. The details have them all."""
    if view.columns is not None:
        return ["type"]
    shapes_first = sorted(cells.dispensable(), key=lambda name: name not in ("output", "weight"))
    return shapes_first if cells.cost == "params" else [*shapes_first, "params"]


def _modules(measurements: Measurements, places: dict[str, list[Place]]) -> dict[str, Any]:
    """Return the modules with their places. Each type and arguments is listed once, as a build."""
    builds: dict[tuple[str, str], int] = {}
    listed = []
    for name, its_places in places.items():
        module = measurements.modules[name]
        build = builds.setdefault(
            (printable(module.type), printable(module.arguments)), len(builds)
        )
        listed.append((printable(name), build, [place[1:] for place in its_places]))
    return {"modules": listed, "builds": [*builds]}


def _memory(measurements: Measurements) -> dict[str, Any] | None:
    """Return the data of the memory chart."""
    curve, estimate = memory_curve(measurements), measurements.estimate
    if curve is None:
        return None
    whole = "the step" if measurements.step else "the call"
    kinds = [*curve.kinds, ALLOWANCE]
    sizes = [(*moment.sizes, curve.allowance) for moment in curve.moments]
    used = [at for at, band in enumerate(zip(*sizes, strict=True)) if any(band)]
    return {
        "title": f"Memory over {whole if curve.is_whole else 'the forward pass only'}",
        "peakWord": "Peak" if curve.is_whole else "Forward peak",
        "kinds": [[kinds[at], FILLS[kinds[at]]] for at in used],
        "moments": [
            {
                "module": printable(moment.module),
                "sizes": [own[at] for at in used],
                "texts": [format_bytes(own[at]) for at in used],
                "reading": str(moment),
            }
            for moment, own in zip(curve.moments, sizes, strict=True)
        ],
        "edges": [round(edge, 6) for edge in curve.edges],
        "stretches": curve.stretches,
        "peak": curve.peak,
        "unit": unit_for("_bytes", max(sum(sizes[curve.peak]), curve.limit or 0)),
        "allowance": curve.allowance,
        "limit": curve.limit,
        "limitWords": estimate and f"{printable(estimate.gpu)}: {format_bytes(curve.limit or 0)}",
        "verdict": estimate and verdict_of(estimate),
    }
