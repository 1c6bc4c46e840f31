"""The report as one HTML file that works offline."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from html import escape
from string import Template
from typing import Any

from fxsum._utils.process import collector_paused
from fxsum._utils.undo import under
from fxsum._utils.units import format_bytes
from fxsum.dag.measurements import SUMMED, Measurements
from fxsum.errors import printable
from fxsum.views.diagram.drawing import Drawing
from fxsum.views.diagram.engine import pictures
from fxsum.views.diagram.flow import Flow, family_of
from fxsum.views.diagram.palette import swatch_of
from fxsum.views.diagram.wiring import signal_nodes
from fxsum.views.html.markup import asset, facts_html, heading_html, notes_html
from fxsum.views.options import View, measured
from fxsum.views.outline.cells import HEADINGS, Cells, format_figure, legend
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT, Part
from fxsum.views.outline.rows import Row, is_worth_opening, opened_with_more, tree_rows

_MOST_ROWS = 20_000
_MOST_DIAGRAMS = 48
_MOST_POINTS = 1200
_SVG_CLUTTER = re.compile(r'<!--.*?-->|<title>.*?</title>| xmlns(?::\w+)?="[^"]*"(?=[^<>]*>)', re.S)


@under(collector_paused)
def page_of(measurements: Measurements, view: View) -> str:
    outline = Outline(measurements, fold=view.fold, focus=view.focus, by_flow=True)
    cells = Cells(outline, view)
    shown, opened = opened_with_more(outline, view, _MOST_ROWS)
    rows = tree_rows(outline, opened, view.sort)
    rows = [Row(outline.root, outline.root.figures, -1), *(rows if opened else ())]
    entries = _entries(cells, rows)
    parts = [row for row in rows if not row.is_each]
    places = {row.part: at for at, row in enumerate(parts)}
    for part in shown:
        entries[places[part]]["open"] = True
    diagrams = _diagrams(outline, view, parts, places)
    costs = [name for name in measured(measurements, SUMMED) if outline.root.figures[AT[name]]]
    data = {
        "columns": [
            {"heading": cells.heading(name), "name": name, "figure": AT.get(name)}
            for name in cells.columns
        ],
        "costs": [{"heading": HEADINGS[name], "figure": AT[name]} for name in costs],
        "cost": AT[cells.cost],
        "rows": entries,
        "memory": _memory(measurements),
    }
    return Template(asset("page.html")).substitute(
        title=escape(printable(measurements.name)),
        style=asset("page.css"),
        heading=heading_html(measurements),
        facts=facts_html(measurements, view) + notes_html(measurements),
        legend=escape(legend(rows)),
        diagrams="\n".join(diagrams),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script="\n".join(asset(f"{name}.js") for name in ("tree", "diagram", "charts")),
    )


def _entries(cells: Cells, rows: Sequence[Row]) -> list[dict[str, Any]]:
    """Return the tree's rows for the script, already formatted to match the other views."""
    entries: list[dict[str, Any]] = []
    parents: list[int] = []
    nodes = cells.outline.measurements.nodes
    for row in rows:
        part = row.part
        texts = [cells.label(row), cells.type(row), *(cells.text(row, c) for c in cells.columns)]
        if row.is_each:
            entries[-1]["each"] = texts
            continue
        del parents[row.level + 1 :]
        pieces = list(part.pieces())
        first = [node for piece in part.period or pieces for node in piece.span or piece.held]
        entries.append(
            {
                "parent": parents[-1] if parents else None,
                "texts": texts,
                "names": list(dict.fromkeys(printable(piece.module) for piece in pieces)),
                "all": row.in_all,
                "allTexts": list(map(format_figure, SUMMED, row.in_all)),
                "fill": swatch_of(family_of(nodes[node] for node in first)).fill,
                "span": [pieces[0].span.start, pieces[-1].span.stop],
            }
        )
        parents.append(len(entries) - 1)
    return entries


def _diagrams(
    outline: Outline, view: View, rows: Sequence[Row], places: Mapping[Part, int]
) -> list[str]:
    """Return an SVG <template> for the model, and one for each of its costliest modules."""
    signal = signal_nodes(outline.measurements)
    inner = [row for row in rows[1:] if is_worth_opening(outline, row.part)]
    inner.sort(key=lambda row: -outline.importance(row.in_all))
    drawings = {}
    for row in [rows[0], *inner[:_MOST_DIAGRAMS]]:
        focused = outline if row is rows[0] else outline.focused_on(row.part)
        own = view if row is rows[0] else View(direction=view.direction, heat=view.heat)
        drawings[row.part] = Drawing(focused, Flow(focused, signal).for_view(own), own)
    templates = []
    drawn = pictures([drawing.diagram for drawing in drawings.values()], "svg")
    for (shown, drawing), picture in zip(drawings.items(), drawn, strict=True):
        svg = picture.decode()
        svg = _SVG_CLUTTER.sub("", svg[svg.index("<svg") :])
        links = {name: places[part] for name, part in drawing.parts.items() if part in places}
        templates.append(
            f'<template id="diagram-{places[shown]}" data-rows="{escape(json.dumps(links))}">'
            f"{svg}</template>"
        )
    return templates


def _memory(measurements: Measurements) -> dict[str, Any] | None:
    """Return the memory chart's data. A long trace keeps the peak of every few operations."""
    nodes, peak = measurements.nodes, measurements.peak
    numbers = [number for number, node in enumerate(nodes) if node["kind"] == "operation"]
    if peak is None or not numbers:
        return None
    step = -(-len(numbers) // _MOST_POINTS)
    fullest = [
        max(numbers[at : at + step], key=lambda number: nodes[number]["live_bytes"])
        for at in range(0, len(numbers), step)
    ]
    floor = peak.weights + peak.buffers
    above = [max(nodes[number]["live_bytes"] - floor, 0) for number in fullest]
    return {
        "floor": format_bytes(floor),
        "top": format_bytes(max(above)),
        "nodes": fullest,
        "above": above,
        "texts": [
            f"{format_bytes(node['live_bytes'])} during {printable(node['name'])}"
            + (f" in {printable(node['module'])}" if node["module"] else "")
            for node in map(nodes.__getitem__, fullest)
        ],
    }
