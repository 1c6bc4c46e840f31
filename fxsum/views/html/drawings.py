"""The page's diagrams: one of the model, and one for each kind of module in it."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from html import escape

from fxsum.views.diagram.drawing import Drawing
from fxsum.views.diagram.engine import pictures
from fxsum.views.diagram.flow import Flow
from fxsum.views.diagram.streams import Streams
from fxsum.views.options import View
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import Part
from fxsum.views.outline.rows import Row

_MOST_DRAWINGS = 1000
_SVG_CLUTTER = re.compile(
    r'<!--.*?-->|<title>.*?</title>| (?:xmlns(?::\w+)?|font-family)="[^"]*"(?=[^<>]*>)', re.S
)


def _alike_rows(outline: Outline, rows: Sequence[Row]) -> list[list[int]]:
    """Group the rows that open by what they hold, the costliest first."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for at, row in enumerate(rows[1:], 1):
        stop = at + 1
        while stop < len(rows) and rows[stop].level > row.level:
            stop += 1
        if stop > at + 1 and not row.part.is_minor:
            part = row.part
            figures = part.each if part.kind == "run" else part.figures
            inside = tuple((inner.part.label, inner.figures) for inner in rows[at + 1 : stop])
            groups[outline.likeness(part), figures, inside].append(at)
    ranked = sorted(groups.values(), key=lambda group: -outline.importance(rows[group[0]].in_all))
    return ranked[:_MOST_DRAWINGS]


def _rows_of(parts: Sequence[Part], places: Mapping[Part, int]) -> list[int]:
    """Return the rows that a box stands for. One that bundles layers to save room has several."""
    held = (member for part in parts for member in ([part] if part in places else part.members))
    return list(dict.fromkeys(places[member] for member in held if member in places))


def drawings_of(
    outline: Outline, view: View, rows: Sequence[Row]
) -> tuple[list[str], dict[int, int]]:
    """Return the svg templates, and the number of each row's.

    A template links its boxes to rows by their distance from its own row, so alike rows share it.
    """
    streams = Streams(outline.measurements)
    groups, drawings = [[0], *_alike_rows(outline, rows)], []
    inner_view = View(direction=view.direction, heat=view.heat, frames=view.frames)
    for first, *rest in groups:
        focused = outline.focused_on(rows[first].part) if first else outline
        own = inner_view if first else view
        is_shared = bool(rest) or rows[first].times * rows[first].part.count > 1
        drawings.append(Drawing(focused, Flow(focused, streams).for_view(own), own, is_shared))
    places = {member: at for at, row in enumerate(rows) for member in row.part.members}
    places |= {row.part: at for at, row in enumerate(rows)}
    drawn, templates = pictures([drawing.diagram for drawing in drawings], "svg"), []
    for number, (group, drawing, picture) in enumerate(zip(groups, drawings, drawn, strict=True)):
        svg = picture.decode()
        links = {
            name: [at - group[0] for at in _rows_of(parts, places)]
            for name, parts in drawing.parts.items()
        }
        templates.append(
            f'<template id="diagram-{number}" data-rows="{escape(json.dumps(links))}">'
            f"{_SVG_CLUTTER.sub('', svg[svg.index('<svg') :])}</template>"
        )
    return templates, {at: number for number, group in enumerate(groups) for at in group}
