"""Arranges an overview, its insets and a caption on one page."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from math import ceil, log

from fxsum.views.diagram.page.canvas import SMALL, Arrow, Canvas, frame_of, text_of

WIDTH, HEIGHT, PAD = 7 * 72, 9 * 72, 4
LEAST_TYPE = 7.0
_SPACE, _MARGIN, _NARROWEST_CAPTION = 18.0, 9.0, 190.0


def scale_of(canvas: Canvas) -> float:
    """Return the factor, at most 1, by which a drawing has to shrink to fit the page."""
    bounds = canvas.bounds()
    room = WIDTH - 2 * PAD - 4, HEIGHT - 2 * PAD - 4
    return min(room[0] / max(bounds.width, 1), room[1] / max(bounds.height, 1), 1)


def fits(canvas: Canvas) -> bool:
    return scale_of(canvas) * SMALL >= LEAST_TYPE


def misfit(canvas: Canvas, aspect: float) -> tuple[int, float]:
    """Rank a drawing for a shape: by its excess over a page-high column, and then by its ratio."""
    bounds = canvas.bounds()
    excess = max(bounds.width - aspect * HEIGHT, 0) if aspect * HEIGHT < WIDTH else 0
    if excess:  # of drawings that are about as wide, the lowest wastes the least
        return ceil(excess / _SPACE), bounds.height
    return 0, abs(log(max(bounds.width, 1) / max(bounds.height, 1) / aspect))


def _copied(canvas: Canvas) -> Canvas:
    shapes = {shape: copy(shape) for shape in canvas.shapes}
    arrows = [Arrow(shapes[a.source], shapes[a.target], a.points, a.role) for a in canvas.arrows]
    return Canvas(list(shapes.values()), arrows)


def framed(canvas: Canvas, title: str) -> Canvas:
    """Put a frame around a drawing, and a title above that."""
    bounds, text = canvas.bounds(), text_of(title, "title", wrap=32)
    half = max(bounds.width / 2 + _MARGIN, text.width / 2)
    frame = frame_of(bounds.x - half, bounds.top - 6, bounds.x + half, bounds.bottom + 6)
    canvas.shapes.append(frame)
    canvas.put(text, frame.x, frame.top - 3 - text.height / 2)
    return canvas


def _shelved(insets: Sequence[Canvas], across: int) -> Canvas:
    """Set insets in rows of so many."""
    canvas, top = Canvas(), 0.0
    for start in range(0, len(insets), across):
        left = 0.0
        for inset in insets[start : start + across]:
            canvas.add_at(_copied(inset), left, top)
            left += inset.bounds().width + _SPACE * 0.7
        top = canvas.bounds().bottom + _SPACE * 0.7
    return canvas


def _captioned(canvas: Canvas, caption: str) -> Canvas:
    if caption:
        bounds = canvas.bounds()
        text = text_of(
            caption, "caption", int(max(bounds.width, _NARROWEST_CAPTION) / SMALL / 0.56)
        )
        x = min(bounds.left + text.width / 2, bounds.x)
        canvas.put(text, x, bounds.bottom + _MARGIN + text.height / 2)
    return canvas


def arrangements(overview: Canvas, insets: Sequence[Canvas], caption: str) -> list[Canvas]:
    """Return the ways to set the insets beside the overview or under it, the lowest first."""
    if not insets:
        return [_captioned(_copied(overview), caption)]
    bounds, pages = overview.bounds(), []
    for across in range(len(insets), 0, -1):
        beside, shelf = _copied(overview), _captioned(_shelved(insets, across), caption)
        top = max(bounds.y - shelf.bounds().height / 2, bounds.top)
        beside.add_at(shelf, bounds.right + _SPACE, top)
        under, shelf = _copied(overview), _shelved(insets, across)
        under.add_at(shelf, bounds.x - shelf.bounds().width / 2, bounds.bottom + _SPACE * 0.7)
        pages += [beside, _captioned(under, caption)]
    return sorted(pages, key=lambda page: page.bounds().height)
