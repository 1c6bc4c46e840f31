"""Moves the labels of a laid-out diagram out of the way, and holds its text to its widths.

Graphviz makes no room for arrows beside a frame's title, and measures text in a font that the
viewer of an svg may lack.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from html import unescape
from itertools import groupby, pairwise
from math import dist
from typing import Any

from fxsum.views.diagram.geometry import (
    Obstacles,
    Point,
    Rectangle,
    around,
    curve_of,
    label_of,
    lines_of,
    texts_of,
)

_CLEARANCE, _SLIDE = 2.0, 6.0  # in points
_FARTHEST = 120  # samples along an arrow that its label may move
_POSITION = re.compile(r'\b(?P<key>lp|pos)="(?P<value>[^"]*)"')
_EDGE_LABEL = re.compile(r'\blabel="[^"]*",(?=(?:\s*\w+=[^,]*,)*?\s*lp="gone")')
_SVG_TEXT = re.compile(r"<text (?P<attributes>[^>]*)>(?P<words>[^<]*)</text>")


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def _shifted(position: str, x: float, y: float) -> str:
    old = _numbers(position)
    return f"{old[0] + x:.2f},{old[1] + y:.2f}"


def _title_shifts(title: Rectangle, frame: Rectangle) -> Iterator[Point]:
    """Yield moves of a frame's title: along its top, and then down its two sides."""
    room = frame.right - title.right - (title.left - frame.left)
    yield from ((0, 0), (room, 0))
    yield from ((step * _SLIDE, 0) for step in range(1, int(room / _SLIDE) + 1))
    for step in range(1, min(int((title.bottom - frame.bottom) / _SLIDE), 24)):
        yield from ((0, -step * _SLIDE), (room, -step * _SLIDE))


def _label_shifts(label: Rectangle, curve: list[Point]) -> Iterator[Point]:
    """Yield moves of an arrow's label: none, and then to each side of it, the nearest first."""
    yield 0, 0
    centre = (label.left + label.right) / 2, (label.bottom + label.top) / 2
    across, up = (label.right - label.left) / 2 + 3, (label.top - label.bottom) / 2 + 3
    for x, y in sorted(curve, key=lambda point: dist(point, centre))[:_FARTHEST:2]:
        for right, above in (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1):
            yield x + right * across - centre[0], y + above * up - centre[1]


def _border(frame: Rectangle) -> Iterator[Rectangle]:
    left, bottom, right, top = frame
    yield from (Rectangle(x, bottom, x, top) for x in (left, right))
    yield from (Rectangle(left, y, right, y) for y in (bottom, top))


def _with_gaps(position: str, curve: list[Point], hidden: Obstacles) -> str:
    """Return an edge's position with gaps where it passes behind text."""
    parts = groupby(curve, lambda point: hidden.meet(Rectangle(*point, *point)))
    pieces = [points for is_hidden, group in parts if not is_hidden and (points := [*group])[1:]]
    if pieces == [curve] or not pieces:
        return position
    splines = []
    for points in pieces:
        corners = [*points[:-1:2], points[-1]]
        controls = [corners[0], *(at for a, b in pairwise(corners) for at in (a, b, b))]
        splines.append(" ".join(f"{x:.2f},{y:.2f}" for x, y in controls))
    head = position.partition(" ")[0] + " " if position.startswith("e,") else ""
    return ";".join([*splines[:-1], head + splines[-1]])


def untangled(source: str, layout: dict[str, Any]) -> str:
    """Return a laid-out dot source with no label on an arrow, a box or another label."""
    objects, edges = layout.get("objects", ()), layout.get("edges", ())
    frames = [element for element in objects if "bb" in element and "_draw_" in element]
    curves = [curve_of(edge) for edge in edges]
    taken, borders, texts = Obstacles(), Obstacles(), Obstacles()
    moves: dict[tuple[str, str], str] = {}
    for element, curve in zip(edges, curves, strict=True):
        taken.add_points(curve)
        for step in element.get("_hdraw_", ()):
            taken.add_points(map(tuple, step.get("points", ())))
    for node in (element for element in objects if "pos" in element):
        (x, y), width, height = _numbers(node["pos"]), float(node["width"]), float(node["height"])
        taken.add(around([(x - 36 * width, y - 36 * height), (x + 36 * width, y + 36 * height)]))
        if label := label_of(node):
            texts.add(label)
    for frame in frames:
        for side in _border(Rectangle(*_numbers(frame["bb"]))):
            borders.add(side)

    def place(label: Rectangle, shifts: Iterator[Point], *avoided: Obstacles) -> Point | None:
        for shift in shifts:
            if not any(
                others.meet(label.moved(*shift).grown(_CLEARANCE / 2)) for others in avoided
            ):
                return shift
        return None

    for frame in frames:
        if title := label_of(frame):
            shifts = _title_shifts(title, Rectangle(*_numbers(frame["bb"])))
            shift = place(title.grown(_CLEARANCE), shifts, taken, borders) or (0, 0)
            moves["lp", frame["lp"]] = _shifted(frame["lp"], *shift)
            taken.add(title.moved(*shift))
            for line in lines_of(frame):
                texts.add(line.moved(*shift).grown(_CLEARANCE))
    for edge, curve in zip(edges, curves, strict=True):
        if curve and "pos" in edge:
            moves["pos", edge["pos"]] = _with_gaps(edge["pos"], curve, texts)
        if curve and "lp" in edge and (label := label_of(edge)):
            found = place(label, _label_shifts(label, curve), taken, borders)
            found = found or place(label, _label_shifts(label, curve), taken)
            moves["lp", edge["lp"]] = _shifted(edge["lp"], *found) if found else "gone"
            if found:
                taken.add(label.moved(*found))

    def moved(match: re.Match[str]) -> str:
        value = match["value"].replace("\\\n", "")  # Graphviz wraps long lines
        return f'{match["key"]}="{moves.get((match["key"], value), value)}"'

    return _EDGE_LABEL.sub("", _POSITION.sub(moved, source))


def with_text_lengths(svg: str, layout: dict[str, Any]) -> str:
    """Give each text of an svg the width that the layout gave it, whatever font shows it."""
    elements = layout, *layout.get("objects", ()), *layout.get("edges", ())
    widths = {text[:3]: text.width for element in elements for text in texts_of(element)}
    plain = {(" ".join(words.split()), *rest): width for (words, *rest), width in widths.items()}

    def fitted(match: re.Match[str]) -> str:
        attributes, words = match["attributes"], unescape(match["words"])
        size = re.search(r'font-size="([\d.]+)"', attributes)
        look = float(size[1]) if size else 0, 'font-weight="bold"' in attributes
        width = widths.get((words, *look)) or plain.get((" ".join(words.split()), *look))
        if not (width and words.strip()):
            return match[0]
        length = f'textLength="{width:g}" lengthAdjust="spacingAndGlyphs"'
        return f"<text {attributes} {length}>{match['words']}</text>"

    return _SVG_TEXT.sub(fitted, svg)
