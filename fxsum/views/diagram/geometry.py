"""Rectangles and curves of a laid-out diagram, read from Graphviz's json."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import ceil, dist
from typing import Any, NamedTuple

Point = tuple[float, float]
_STEP, _CELL = 2.0, 64.0  # in points: between samples of a curve, and of a cell of the index
_ASCENT, _DESCENT = 0.8, 0.2  # of a font's size


class Rectangle(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    def moved(self, x: float, y: float) -> Rectangle:
        return Rectangle(self.left + x, self.bottom + y, self.right + x, self.top + y)

    def grown(self, by: float) -> Rectangle:
        return Rectangle(self.left - by, self.bottom - by, self.right + by, self.top + by)

    def meets(self, other: Rectangle) -> bool:
        is_beside = self.right < other.left or other.right < self.left
        return not (is_beside or self.top < other.bottom or other.top < self.bottom)


def around(points: Iterable[Sequence[float]]) -> Rectangle:
    xs, ys = zip(*points, strict=True)
    return Rectangle(min(xs), min(ys), max(xs), max(ys))


class Text(NamedTuple):
    words: str
    size: float
    is_bold: bool
    width: float
    left: float
    baseline: float


def texts_of(element: dict[str, Any]) -> Iterator[Text]:
    size, is_bold = 0.0, False
    for step in element.get("_ldraw_", ()):
        if step["op"] == "F":
            size = step["size"]
        elif step["op"] == "t":
            is_bold = bool(step["fontchar"] & 1)
        elif step["op"] == "T":
            (x, y), width = step["pt"], step["width"]
            left = x - width * {"l": 0, "c": 0.5, "r": 1}[step["align"]]
            yield Text(step["text"], size, is_bold, width, left, y)


def lines_of(element: dict[str, Any]) -> Iterator[Rectangle]:
    """Yield a rectangle around each piece of an element's text."""
    for text in texts_of(element):
        bottom, top = text.baseline - _DESCENT * text.size, text.baseline + _ASCENT * text.size
        yield Rectangle(text.left, bottom, text.left + text.width, top)


def label_of(element: dict[str, Any]) -> Rectangle | None:
    """Return the rectangle around all of an element's text, if it has any."""
    corners = [corner for line in lines_of(element) for corner in (line[:2], line[2:])]
    return around(corners) if corners else None


def curve_of(edge: dict[str, Any]) -> list[Point]:
    """Return points along an edge's Bézier curves, a couple of points apart."""
    points: list[Point] = []
    for controls in (step["points"] for step in edge.get("_draw_", ()) if step["op"] == "b"):
        for at in range(0, len(controls) - 1, 3):
            a, b, c, d = controls[at : at + 4]
            count = max(ceil((dist(a, b) + dist(b, c) + dist(c, d)) / _STEP), 1)
            for t in (step / count for step in range(count + 1)):
                u = 1 - t
                p, q, r, s = u**3, 3 * u * u * t, 3 * u * t * t, t**3
                points.append(
                    (
                        p * a[0] + q * b[0] + r * c[0] + s * d[0],
                        p * a[1] + q * b[1] + r * c[1] + s * d[1],
                    )
                )
    return points


class Obstacles:
    """Rectangles in a grid, so that finding those near one takes no longer in a large diagram."""

    def __init__(self) -> None:
        self._cells: dict[tuple[int, int], list[Rectangle]] = defaultdict(list)

    @staticmethod
    def _covered(area: Rectangle) -> Iterator[tuple[int, int]]:
        for column in range(int(area.left // _CELL), int(area.right // _CELL) + 1):
            for row in range(int(area.bottom // _CELL), int(area.top // _CELL) + 1):
                yield column, row

    def add(self, area: Rectangle) -> None:
        for cell in self._covered(area):
            self._cells[cell].append(area)

    def add_points(self, points: Iterable[Point]) -> None:
        for x, y in points:
            self._cells[int(x // _CELL), int(y // _CELL)].append(Rectangle(x, y, x, y))

    def meet(self, area: Rectangle) -> bool:
        return any(
            area.meets(other) for cell in self._covered(area) for other in self._cells.get(cell, ())
        )
