"""Draws an encoder and a decoder as a U, with a level skip for each resolution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from math import prod
from typing import NamedTuple

from fxsum._utils.units import format_shape
from fxsum.views.diagram.page.canvas import Canvas, Shape, box_of, square, text_of
from fxsum.views.diagram.page.trunk import tree_of
from fxsum.views.diagram.paper.layers import ENDS, Layer
from fxsum.views.outline.repeats import repeats

_GAP, _STEP, _INDENT, _LINE = 11.0, 22.0, 24.0, 28


class _Level(NamedTuple):
    """One resolution of a U. `down` leads to its encoder's layers, and `up` to its decoder's."""

    down: Sequence[Layer]
    encoder: Sequence[Layer]
    joins: Sequence[Layer]
    up: Sequence[Layer]
    decoder: Sequence[Layer]


def _split(layers: Sequence[Layer]) -> tuple[Sequence[Layer], Sequence[Layer]]:
    """Split layers before the one that raises the resolution."""
    at = next((at for at, layer in enumerate(layers) if layer.kind == "resize"), len(layers))
    return (layers[:at], layers[at:]) if 0 < at >= len(layers) - 2 else (layers, ())


def _step_down(layers: Sequence[Layer]) -> int:
    """Count the first layers that only lower the resolution."""
    return int(bool(layers[1:] and layers[0].stride and layers[0].kind != "block"))


def _levels(layers: Sequence[Layer]) -> tuple[list[_Level], Sequence[Layer]] | None:
    """Return a U's levels from the top, and the layers at its bottom; None if there is no U."""
    tree = tree_of(layers)
    if tree is None or tree.towers or any(branch.layers for branch in tree.branches):
        return None
    trunk, skips = tree.trunk, sorted(tree.branches, key=lambda skip: skip[:2])
    if any(a.start == b.start or a.stop <= b.stop for a, b in pairwise(skips)):
        return None
    groups = [list(alike) for _, alike in groupby(skips, lambda s: prod(trunk[s.start].extent))]
    if len(groups) < 2 or any(
        trunk[skip.stop].kind not in ("add", "concatenate") for skip in skips
    ):
        return None
    levels, start = [], 0
    for at, group in enumerate(groups):
        encoder = trunk[start : group[-1].start + 1]
        start, first = group[-1].start + 1, group[-1].stop
        decoder = trunk[first : groups[at - 1][-1].stop if at else None]
        below = trunk[groups[at + 1][-1].stop if groups[at + 1 :] else start : first]
        joins = [trunk[skip.stop] for skip in group]
        rest = [layer for layer in (_split(decoder)[0] if at else decoder) if layer not in joins]
        steps = _step_down(encoder) if at else 0
        if not rest:
            return None
        levels.append(_Level(encoder[:steps], encoder[steps:], joins, _split(below)[1], rest))
    return levels, _split(trunk[start : groups[-1][-1].stop])[0]


def _folded(layers: Sequence[Layer]) -> list[Shape]:
    """Return boxes for a chain, where a short stretch that repeats shares one."""
    labels = [layer.label for layer in layers]
    boxes = []
    for start, period, count in repeats(list(map(labels.index, labels)), lambda *_: 2):
        group = layers[start : start + period]
        count *= group[0].count if period == 1 else 1
        lines = [
            f"{each.count}× {each.label}" if each.count > 1 < period else each.label
            for each in group
        ]
        if group[0].kind in ENDS or count == 1:
            boxes.append(box_of(group[0], _LINE))
            continue
        nodes = [node for layer in layers[start : start + period * count] for node in layer.nodes]
        text = f"{count}× " + "\n+ ".join(lines)
        if period > 1:
            names, _, sizes = zip(*(line.partition(", ") for line in lines), strict=True)
            is_shared = len(set(sizes)) == 1 and sizes[0]
            text = f"{count}× (" + "\n+ ".join(names if is_shared else lines) + ")"
            text += f", {sizes[0]}" if is_shared else ""
        boxes.append(box_of(replace(group[0], text=text, count=1, nodes=nodes), _LINE))
    widest = max((box.width for box in boxes if box.look == "box"), default=0)
    for box in boxes:
        box.width = widest if box.look == "box" else box.width
    return boxes


def _height(boxes: Sequence[Shape]) -> float:
    """Return how far a stack of boxes reaches above the centre of its lowest, which is first."""
    return sum(box.height + _GAP for box in boxes) - _GAP - boxes[0].height / 2


def _stack(canvas: Canvas, boxes: Sequence[Shape], x: float, y: float, *, is_rising: bool) -> None:
    """Place boxes from `y` upwards, the lowest first, and connect them."""
    y += boxes[0].height / 2
    for box in boxes:
        y = canvas.put(box, x, y - box.height / 2).top - _GAP
    for low, high in pairwise(boxes):
        if is_rising:
            canvas.arrows.append(square(low, high, (x, low.top), (x, high.bottom)))
        else:
            canvas.arrows.append(square(high, low, (x, high.bottom), (x, low.top)))


def _caption(canvas: Canvas, layers: Sequence[Layer], x: float, y: float, side: int) -> None:
    """Name the layers that an arrow stands for, on one side of it."""
    if layers:
        text = text_of(", ".join(layer.label for layer in layers), wrap=_LINE + 8)
        canvas.put(text, x + side * (5 + text.width / 2), y)


def u_of(layers: Sequence[Layer], direction: str) -> Canvas | None:
    """Draw layers as a U, or return None if they are not an encoder and a decoder with skips."""
    found = _levels(layers)
    if found is None:
        return None
    levels, bottom = found
    steps = _step_down(bottom)
    lefts = [_folded(level.encoder)[::-1] for level in levels]
    rights = [_folded(level.decoder) for level in levels]
    middle = _folded(bottom[steps:])
    if not middle:
        return None
    canvas = Canvas()
    # The arms lean inwards, and at the foot they are just wide enough for the bottom's boxes.
    foot = max(box.width for box in middle) / 2 + 18
    half = max(box.width for boxes in lefts for box in boxes) / 2
    note = max(text_of(_carried(level)).width for level in levels)
    inner = max(foot, (half + note + 30) / 2)
    y = 0.0
    circles: list[Shape] = []
    for at, (level, left, right) in enumerate(zip(levels, lefts, rights, strict=True)):
        out = inner + _INDENT * (len(levels) - 1 - at)
        y += max(_height(left), _height(right))
        circle = canvas.put(box_of(level.joins[0]), out, y)
        _stack(canvas, left, -out, y, is_rising=False)
        widest = max(box.width for box in right)
        _stack(canvas, right, circle.right + _GAP + widest / 2, y, is_rising=True)
        canvas.arrows.append(square(circle, right[0], (circle.right, y), (right[0].left, y)))
        canvas.arrows.append(
            square(left[0], circle, (left[0].right, y), (circle.left, y), role="skip")
        )
        text = text_of(_carried(level))
        canvas.put(text, (left[0].right + circle.left) / 2, y - 1 - text.height / 2)
        if at:
            above, top = lefts[at - 1][0], left[-1]
            canvas.arrows.append(square(above, top, (top.x, above.bottom), (top.x, top.top)))
            _caption(canvas, level.down, top.x, above.bottom + _STEP / 2, -1)
            _rise(canvas, right[-1], circles[-1], rights[at - 1][0], levels[at - 1].up)
        circles.append(circle)
        y += max(left[0].height, right[0].height) / 2 + _STEP
    y += middle[0].height / 2
    _stack(
        canvas, middle[::-1], 0, y + _height(middle[::-1]) - middle[0].height / 2, is_rising=False
    )
    source, first, last, circle = lefts[-1][0], middle[0], middle[-1], circles[-1]
    corners = (source.x, source.bottom), (source.x, first.y), (first.left, first.y)
    canvas.arrows.append(square(source, first, *corners))
    corners = (last.right, last.y), (circle.x, last.y), (circle.x, circle.bottom)
    canvas.arrows.append(square(last, circle, *corners))
    _caption(canvas, bottom[:steps], source.x, source.bottom + _STEP / 2, -1)
    _caption(canvas, levels[-1].up, circle.x, rights[-1][0].bottom + _STEP / 2, 1)
    if direction == "up":  # a U already runs from left to right
        canvas.turn(direction)
    return canvas


def _rise(canvas: Canvas, source: Shape, circle: Shape, beside: Shape, by: Sequence[Layer]) -> None:
    """Connect a decoder's level to the join of the one above it."""
    x = circle.x
    corners = [(x, source.top), (x, circle.bottom)]
    if x < source.left + 3:
        corners[:1] = [(source.left, source.y), (x, source.y)]
    canvas.arrows.append(square(source, circle, *corners))
    _caption(canvas, by, x, beside.bottom + _STEP / 2, 1)


def _carried(level: _Level) -> str:
    size = format_shape(level.encoder[-1].extent)
    return f"{size}, {len(level.joins)} skips" if level.joins[1:] else size
