"""Cuts a long diagram into strips that stand side by side, to give it the shape of a page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from string import ascii_uppercase

from fxsum.views.diagram.boxes import Box, Frame, targets_of
from fxsum.views.diagram.sizes import extent

_MOST_STRIPS = 16
_LEAST_BOXES = 3
_UNEVEN_COST = 24  # in arrows, for missing the even cut by a whole strip
_FRAME_COST = 2  # cutting through a frame is as bad as cutting so many arrows


def _cuts(boxes: Sequence[Box], count: int, direction: str) -> list[int]:
    """Choose where strips start: near equal lengths, where few arrows and frames are cut."""
    position = {box: at for at, box in enumerate(boxes)}
    changes = [0] * (len(boxes) + 1)
    for source, targets in targets_of(boxes).items():
        if targets:
            changes[position[source] + 1] += 1
            changes[max(map(position.__getitem__, targets)) + 1] -= 1
    crossing = list(accumulate(changes))
    lengths = list(accumulate((extent([box], direction)[0] for box in boxes), initial=0))

    def cost(wanted: float, at: int) -> float:
        frames = len(set(boxes[at - 1].frames) & set(boxes[at].frames))
        return (
            crossing[at]
            + _FRAME_COST * frames
            + _UNEVEN_COST * abs(lengths[at] - wanted) * count / lengths[-1]
        )

    allowed = [
        at
        for at in range(1, len(boxes))
        if boxes[at].kind not in ("input", "output") and boxes[at - 1].kind not in ("input", "fork")
    ]
    wanted = (lengths[-1] * strip / count for strip in range(1, count if allowed else 1))
    return sorted({min(allowed, key=partial(cost, length)) for length in wanted})


def _letter(number: int) -> str:
    lap, letter = divmod(number, len(ascii_uppercase))
    return ascii_uppercase[letter] + (str(lap + 1) if lap else "")


def _reframed(frame: Frame | None, copies: dict[Frame, Frame]) -> Frame | None:
    """Return a strip's own copy of a frame, which may go on in the next strip."""
    if frame is not None and frame not in copies:
        copies[frame] = Frame(frame.part, frame.label, _reframed(frame.parent, copies))
    return frame and copies[frame]


def most_strips(boxes: Sequence[Box]) -> int:
    """Return how many strips the boxes can be cut into."""
    has_flow = any(box.sources for box in boxes)
    return max(min(_MOST_STRIPS, len(boxes) // _LEAST_BOXES) * has_flow, 1)


def wrapped(originals: Sequence[Box], count: int, direction: str) -> list[Box]:
    """Return copies of the boxes in `count` strips, with connectors where an arrow is cut."""
    copies = {box: replace(box) for box in originals}
    boxes = list(copies.values())
    for box in boxes:
        box.sources = {copies[source]: link for source, link in box.sources.items()}
    cuts = set(_cuts(boxes, count, direction))
    frames: dict[int, dict[Frame, Frame]] = defaultdict(dict)
    for box, strip in zip(boxes, accumulate(at in cuts for at in range(len(boxes))), strict=True):
        box.strip, box.frame = int(strip), _reframed(box.frame, frames[strip])
    for box, targets in targets_of(boxes).items():
        if box.kind == "input" and targets:  # it starts where it is first needed
            box.strip = min(target.strip for target in targets)
    for box in boxes:
        if box.kind == "output" and box.sources:
            box.strip = max(source.strip for source in box.sources)
    leaving: dict[Box, Box] = {}
    entering: dict[tuple[Box, int], Box] = {}
    for box in boxes:
        for source in [source for source in box.sources if source.strip != box.strip]:
            link = box.sources.pop(source)
            if source not in leaving:
                exit_link = link._replace(role="main") if link.role == "loop" else link
                leaving[source] = Box(
                    "connector",
                    prefix=_letter(len(leaving)),
                    strip=source.strip,
                    sources={source: exit_link},
                )
            entry = Box("connector", prefix=leaving[source].prefix, strip=box.strip)
            box.sources[entering.setdefault((source, box.strip), entry)] = link._replace(
                tensor=None
            )
    return sorted([*entering.values(), *boxes, *leaving.values()], key=lambda box: box.strip)
