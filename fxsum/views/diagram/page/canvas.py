"""Shapes and arrows at fixed places, in points from the top left."""

from __future__ import annotations

import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, TypeAlias

from fxsum.errors import printable
from fxsum.views.diagram.geometry import Point
from fxsum.views.diagram.lettering import shortened
from fxsum.views.diagram.paper.layers import ENDS, JOINS, Layer

Look: TypeAlias = Literal["box", "circle", "frame", "text", "note", "caption", "title"]
Role: TypeAlias = Literal["main", "skip", "side"]

SIZE, SMALL = 9.0, 8.0  # of type
LINE = 1.2  # a line's height, in sizes
SHADOW = 3.0  # how far the box behind a stack shows
_CIRCLE, _PADDING, _LONGEST_LINE = 13.0, 6.0, 38
# In ems, as in DejaVu Sans, the widest of the fonts that Graphviz is likely to be given.
_NARROW = dict.fromkeys("ijlI.,:;|' ", 0.32) | dict.fromkeys("frt()/-", 0.41)
_WIDTHS = _NARROW | dict.fromkeys("mwMW×↑+&@%…", 0.92)


@dataclass(slots=True, eq=False)
class Shape:
    """A box, a circle, a frame or a text. `x` and `y` are its centre."""

    look: Look
    lines: Sequence[str]
    width: float
    height: float
    x: float = 0.0
    y: float = 0.0
    layer: Layer | None = None
    is_stack: bool = False

    @property
    def left(self) -> float:
        return self.x - self.width / 2

    @property
    def right(self) -> float:
        return self.x + self.width / 2

    @property
    def top(self) -> float:
        return self.y - self.height / 2

    @property
    def bottom(self) -> float:
        return self.y + self.height / 2


@dataclass(slots=True, eq=False)
class Arrow:
    """A path between two shapes: the control points of its Bézier curves, and then its tip."""

    source: Shape
    target: Shape
    points: list[Point]
    role: Role = "main"


def square(source: Shape, target: Shape, *corners: Point, role: Role = "main") -> Arrow:
    """Return an arrow along straight lines. Its last corner is its tip."""
    *path, tip = corners
    (x, y), head = path[-1], 4.5
    length = abs(tip[0] - x) + abs(tip[1] - y) or 1
    path.append((tip[0] - (tip[0] - x) * head / length, tip[1] - (tip[1] - y) * head / length))
    points = [path[0], *(point for a, b in pairwise(path) for point in (a, b, b)), tip]
    return Arrow(source, target, points, role)


def _ems(letter: str) -> float:
    if unicodedata.east_asian_width(letter) in "WF":
        return 1.05
    return _WIDTHS.get(letter, 0.72 if letter.isupper() else 0.63)


def text_of(words: str, look: Look = "note", wrap: int = 0) -> Shape:
    """Return a text of its natural size, in lines of at most `wrap` letters."""
    lines = [printable(words)]
    if wrap:
        lines = textwrap.wrap(lines[0], wrap) if look == "caption" else _broken(words, wrap)
    size = SMALL if look in ("note", "caption") else SIZE
    width = max(sum(map(_ems, line)) for line in lines) * size * (1.14 if look == "title" else 1)
    return Shape(look, lines, width, len(lines) * size * LINE)


def _broken(label: str, longest: int) -> list[str]:
    """Break a label into lines, after its commas where it can."""
    lines: list[str] = []
    for piece in printable(label).replace(", ", ",\0").split("\0"):
        if lines and len(lines[-1]) + len(piece) < longest:
            lines[-1] += f" {piece}"
        else:
            lines += textwrap.wrap(piece, max(longest, 20), break_long_words=False) or [""]
    return [shortened(line) for line in lines[:4]]


def box_of(layer: Layer, longest: int = _LONGEST_LINE) -> Shape:
    """Return a layer's shape, of its natural size."""
    if layer.kind in JOINS and layer.text is None:
        return Shape("circle", [layer.name], _CIRCLE, _CIRCLE, layer=layer)
    lines = [line for part in layer.label.split("\n") for line in _broken(part, longest)]
    width = max(text_of(line, "text").width for line in lines)
    height = len(lines) * SIZE * LINE
    if layer.kind in ENDS:
        return Shape("text", lines, width + 2, height + 2 if layer.label else 0.1, layer=layer)
    return Shape(
        "box", lines, width + 2 * _PADDING, height + 6, layer=layer, is_stack=layer.count > 1
    )


@dataclass(slots=True)
class Canvas:
    shapes: list[Shape] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)

    def put(self, shape: Shape, x: float, y: float) -> Shape:
        shape.x, shape.y = x, y
        self.shapes.append(shape)
        return shape

    def bounds(self) -> Shape:
        """Return the frame that just holds everything."""
        points = [point for arrow in self.arrows for point in arrow.points]
        for shape in self.shapes:
            more = SHADOW if shape.is_stack else 0
            points += [(shape.left, shape.top), (shape.right + more, shape.bottom + more)]
        xs, ys = zip(*points, strict=True)
        return frame_of(min(xs), min(ys), max(xs), max(ys))

    def transform(self, change: Callable[[float, float], Point]) -> None:
        for shape in self.shapes:
            shape.x, shape.y = change(shape.x, shape.y)
        for arrow in self.arrows:
            arrow.points = [change(*point) for point in arrow.points]

    def add(self, other: Canvas, right: float = 0, down: float = 0) -> None:
        """Move another canvas's contents, and take them in."""
        other.transform(lambda x, y: (x + right, y + down))
        self.shapes += other.shapes
        self.arrows += other.arrows

    def add_at(self, other: Canvas, left: float, top: float) -> None:
        bounds = other.bounds()
        self.add(other, left - bounds.left, top - bounds.top)

    def turn(self, direction: str) -> None:
        """Make a drawing that flows down flow up or right. For right, its shapes were `lying`."""
        if direction == "up":
            self.transform(lambda x, y: (x, -y))
        elif direction == "right":
            self.transform(lambda x, y: (y, x))
            lying(self.shapes)


def lying(shapes: Iterable[Shape]) -> None:
    """Swap the widths and heights of shapes."""
    for shape in shapes:
        shape.width, shape.height = shape.height, shape.width


def frame_of(left: float, top: float, right: float, bottom: float) -> Shape:
    return Shape("frame", (), right - left, bottom - top, (left + right) / 2, (top + bottom) / 2)
