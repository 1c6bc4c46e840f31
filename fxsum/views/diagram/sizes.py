"""Estimates the size of a diagram. Running dot to find out would take too long."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fxsum.views.diagram.boxes import Box, ranks_of

# The length of a rank in dot's layout, in points, as measured on the boxes that drawing.py makes.
_RANK_DOWN = {"input": 64, "output": 48, "layer": 67, "function": 42, "fork": 25}
_RANK_RIGHT = {"input": 190, "output": 110, "layer": 230, "function": 80, "fork": 40}
_FRAME = {"down": 50, "right": 24}
_RUN_TITLE = {"down": 42, "right": 0}
_LETTER = 7
_DETOUR = 30


def detours(boxes: Sequence[Box]) -> int:
    """Count the arrows beside the main path. Too many make it hard to follow."""
    links = [link for box in boxes if box.kind != "fork" for link in box.sources.values()]
    return sum(link.role != "main" for link in links)


def _by_rank(sources: Mapping[Box, Iterable[Box]]) -> list[list[Box]]:
    """Group boxes by the length of the longest path that leads to them."""
    groups: dict[int, list[Box]] = defaultdict(list)
    for box, rank in ranks_of(sources).items():
        groups[rank].append(box)
    return list(groups.values())


def extent(boxes: Sequence[Box], direction: str) -> tuple[int, int]:
    """Return the points that some boxes take along the flow, and across it."""
    direction = "right" if direction == "right" else "down"
    if any(box.sources or box.end for box in boxes):
        # dot may put a box anywhere between its earliest rank and its latest.
        targets: dict[Box, list[Box]] = {box: [] for box in boxes}
        sources = {box: [source for source in box.sources if source in targets] for box in boxes}
        for box in boxes:
            for source in sources[box]:
                targets[source] += [box] * (box.sources[source].role != "loop")
        early, late = _by_rank(sources), _by_rank(dict(reversed(targets.items())))
        late = [[box for box in rank if box.kind != "output"] for rank in late]
    else:
        early = late = [[box] for box in boxes]
    sizes = _RANK_DOWN if direction == "down" else _RANK_RIGHT
    length = sum(max(sizes[box.kind] for box in rank) for rank in early)
    for frame in {frame for box in boxes for frame in box.frames} if boxes[1:] else ():
        length += _FRAME[direction] + _RUN_TITLE[direction] * (frame.part.count > 1)
    if direction == "down":
        breadth = max((sum(map(_width, rank)) for rank in early + late), default=0)
    else:
        breadth = max(map(len, early + late), default=0) * _RANK_DOWN["layer"]
    return length, breadth + _DETOUR * detours(boxes)


def _width(box: Box) -> int:
    """Estimate a box's width in points, with the gap beside it."""
    if box.kind == "fork":
        return _DETOUR
    words = [box.end.label] if box.end else [box.prefix, box.part.label]
    words += [f"{row.part.type} 3×3 + " for row in box.rows if box.kind == "layer"]
    return max(_LETTER * len("".join(words)), 150 * (box.kind == "layer")) + _DETOUR


def arrow_levels(targets: dict[Box, list[Box]]) -> int:
    """Estimate how many ranks the arrows cross in total. Graphviz's time grows with this."""
    levels = ranks_of(
        {
            box: [source for source, link in box.sources.items() if link.role != "loop"]
            for box in targets
        }
    )
    for box, later in reversed(targets.items()):
        if later and len(later) >= len(box.sources):  # Graphviz moves it down to its targets
            levels[box] = min(levels[target] for target in later) - 1
    return sum(abs(levels[target] - levels[box]) for box in targets for target in targets[box])
