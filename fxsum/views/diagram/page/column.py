"""Draws a straight trunk, with square skips on its right and towers on its left."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from fxsum.views.diagram.page.canvas import (
    SHADOW,
    Canvas,
    Shape,
    box_of,
    frame_of,
    lying,
    square,
    text_of,
)
from fxsum.views.diagram.page.panel import Panel, Repeat, shape_labels
from fxsum.views.diagram.page.trunk import Branch, Tree, tree_of
from fxsum.views.diagram.paper.layers import Layer

_GAP, _FORK, _LANE, _MARGIN, _GUTTER = 11.0, 5.0, 10.0, 7.0, 22.0
_SHORTEST_STRIP = 3
_LINE_BESIDE, _LINE_LYING, _LINE_OF_AN_ASIDE = 18, 14, 16


class Column:
    """One tree on `canvas`, flowing down from y = 0 with its trunk at x = 0.

    With `is_lying` every shape has its sides swapped, so that the drawing can be turned to flow
    right. `frame_top` pushes the first frame down, to stand level with that of another tower.
    """

    def __init__(self, tree: Tree, panel: Panel, is_lying: bool, frame_top: float = 0) -> None:
        self._tree, self._panel, self._is_lying = tree, panel, is_lying
        self.canvas = Canvas()
        self._rows = {layer: row for row, layer in enumerate(tree.trunk)}
        self.boxes = self._boxes(tree.trunk)
        self._frames = {
            (rows[0], rows[-1]): repeat
            for repeat in panel.repeats
            if (rows := [self._rows[layer] for layer in repeat.layers if layer in self._rows])
        }
        self._beside = {
            branch.layers[0]: self._boxes(branch.layers, True)
            for branch in tree.branches
            if branch.layers
        }
        self._labels = {
            self._rows[layer]: self._sized(text_of(words))
            for layer, words in shape_labels(panel).items()
            if layer in self._rows
        }
        self._tops: list[float] = []  # of each row, which a box beside the trunk may make taller
        self._forks: dict[int, float] = {}  # the y at which skips leave, inside the frames there
        self._place_rows(frame_top)
        self._left = [box.left for box in self.boxes]
        self._right = [box.right for box in self.boxes]
        self._add_notes()
        self._add_sides()
        self.frame_top = min((s.top for s in self.canvas.shapes if s.look == "frame"), default=0)

    def _sized(self, shape: Shape) -> Shape:
        lying([shape] if self._is_lying else [])
        return shape

    def _boxes(self, layers: Sequence[Layer], is_beside: bool = False) -> list[Shape]:
        """Return the shapes of a chain, with its boxes all as wide as the widest."""
        longest = _LINE_LYING if self._is_lying else _LINE_BESIDE if is_beside else None
        shapes = [
            self._sized(box_of(each, longest) if longest else box_of(each)) for each in layers
        ]
        boxes = [shape for shape in shapes if shape.look == "box"]
        widest = max((box.width for box in boxes), default=0)
        for box in boxes:
            box.width = widest
        return shapes

    def _first_row(self, branch: Branch) -> int:
        return branch.start + 1 + (branch.stop - branch.start - 1 - len(branch.layers)) // 2

    def _place_rows(self, frame_top: float) -> None:
        heights = [box.height for box in self.boxes]
        for branch in self._tree.branches:
            beside = self._beside[branch.layers[0]] if branch.layers else ()
            for row, box in enumerate(beside, self._first_row(branch)):
                heights[row] = max(heights[row], box.height)
        starts = {branch.start for branch in self._tree.branches}
        firsts = {first: repeat for (first, _), repeat in self._frames.items()}
        lasts = {last for _, last in self._frames}
        y = 0.0
        for row, (box, height) in enumerate(zip(self.boxes, heights, strict=True)):
            if row in firsts:
                y = max(y + _MARGIN, frame_top) + (12 if firsts[row].title else 0)
            if row - 1 in starts:
                y = self._forks[row - 1] = y + _FORK + (1 if row in firsts else 0)
            y += _GAP if row else 0
            self._tops.append(y)
            self.canvas.put(box, 0, y + height / 2)
            y += height + (SHADOW if box.is_stack else 0) + (_MARGIN if row in lasts else 0)
            if label := self._labels.get(row):
                self.canvas.put(label, 4 + label.width / 2, y + 1.5 + label.height / 2)
                is_followed = row in starts or row + 1 in firsts
                y += label.height - (1 if is_followed else _GAP / 2)
        for above, below in pairwise(self.boxes):
            self.canvas.arrows.append(square(above, below, (0, above.bottom), (0, below.top)))

    def _add_notes(self) -> None:
        """Write each stack's count on its right, and what else enters a layer on its left."""
        for row, (layer, box) in enumerate(zip(self._tree.trunk, self.boxes, strict=True)):
            is_joined = any(branch.stop == row for branch in self._tree.branches)
            if layer.aside:
                is_fed = any(row in rows for _, rows in self._tree.towers)
                note = self._add_aside(layer.aside, box, 1 if is_fed and not is_joined else -1)
                self._left[row] = min(self._left[row], note.left)
                self._right[row] = max(self._right[row], note.right)
            if layer.count > 1:
                y = box.y - (box.height / 2 if is_joined else 0)  # clear of the arrow that enters
                self._right[row] = self._add_count(layer.count, self._right[row] + SHADOW, y)
            if label := self._labels.get(row):
                self._right[row] = max(self._right[row], label.right)

    def _add_aside(self, words: str, box: Shape, side: int) -> Shape:
        note, edge = (
            self._sized(text_of(words, wrap=_LINE_OF_AN_ASIDE)),
            box.x + side * box.width / 2,
        )
        self.canvas.put(note, edge + side * (15 + note.width / 2), box.y)
        start, tip = (edge + side * 13, box.y), (edge, box.y)
        self.canvas.arrows.append(square(note, box, start, tip, role="side"))
        return note

    def _add_count(self, count: int, left: float, y: float) -> float:
        text = self._sized(text_of(f"×{count}", "title"))
        return self.canvas.put(text, left + 4 + text.width / 2, y).right

    def _add_sides(self) -> None:
        """Add the branches and the frames, the shortest first, each outside those before it."""
        spans: list[tuple[int, int, Branch | Repeat]] = []
        spans += [(branch.start + 1, branch.stop, branch) for branch in self._tree.branches]
        spans += [(first, last, repeat) for (first, last), repeat in self._frames.items()]
        for first, last, item in sorted(spans, key=lambda span: span[1] - span[0]):
            rows = slice(first, last + 1)
            if isinstance(item, Branch):
                reach = self._add_branch(item, max(self._right[rows]))
            else:
                reach = self._add_frame(item, first, last)
            self._right[rows] = [reach] * len(self._right[rows])

    def _add_frame(self, repeat: Repeat, first: int, last: int) -> float:
        rows = slice(first, last + 1)
        left, right = min(self._left[rows]) - _MARGIN, max(self._right[rows]) + _MARGIN
        top = self._forks.get(first - 1, self._tops[first] - 3) - _MARGIN
        if repeat.title:
            title = self._sized(text_of(repeat.title, "title"))
            left, top = min(left, -title.width - 2 * _MARGIN), top - 12
            self.canvas.put(title, left + _MARGIN + title.width / 2, top + 3 + title.height / 2)
        frame = frame_of(left, top, right, self.boxes[last].bottom + _MARGIN)
        self.canvas.shapes.append(frame)
        self._left[rows] = [left] * len(self._left[rows])
        return self._add_count(repeat.times, right, frame.y) if repeat.times > 1 else right

    def _add_branch(self, branch: Branch, reach: float) -> float:
        """Draw a branch beyond `reach`, and return how far right it goes itself."""
        beside = self._beside[branch.layers[0]] if branch.layers else []
        half = max((box.width / 2 for box in beside), default=0)
        x, fork = reach + _LANE + half, self._forks[branch.start]
        is_joined = not branch.layers or branch.layers[-1].kind != "output"
        join = self.boxes[branch.stop] if is_joined else None
        is_sum = (
            join is not None
            and join.lines[0] in ("+", "Add & Norm")
            and len(beside) < min(branch.stop - branch.start - 1, 3)
        )
        is_parallel = any(layer.kind in ("attention", "feed forward") for layer in branch.layers)
        is_skip = not beside or (is_sum and not is_parallel)
        source, corners = self.boxes[branch.start], [(0.0, fork), (x, fork)]
        reach = x + half
        for row, box in enumerate(beside, self._first_row(branch)):
            self.canvas.put(box, x, self.boxes[row].y)
            arrow = square(source, box, *corners, (x, box.top), role="skip" if is_skip else "main")
            self.canvas.arrows.append(arrow)
            source, corners = box, [(x, box.bottom)]
            if box.layer and box.layer.aside:
                reach = max(reach, self._add_aside(box.layer.aside, box, 1).right)
            elif box.layer and box.layer.count > 1:
                reach = max(reach, self._add_count(box.layer.count, box.right + SHADOW, box.y))
        if join is not None:
            corners += [(x, join.y), (join.right, join.y)]
            self.canvas.arrows.append(
                square(source, join, *corners, role="skip" if is_skip else "main")
            )
        return reach


def _with_towers(tree: Tree, panel: Panel, is_lying: bool) -> Column:
    """Draw a tree, with its towers to the left of its trunk and level with it."""
    trees = [tree, *(tower for tower, _ in tree.towers)]
    level = max(Column(each, panel, is_lying).frame_top for each in trees)
    column = Column(tree, panel, is_lying, level + 1)
    canvas = column.canvas
    for tower, rows in sorted(tree.towers, key=lambda tower: min(tower[1])):
        beside = (
            _with_towers(tower, panel, is_lying)
            if tower.towers
            else Column(tower, panel, is_lying, level + 1)
        )
        last, bounds = beside.boxes[-1], beside.canvas.bounds()
        joins = [column.boxes[row] for row in rows]
        # A short tower only has to clear the rows that it stands beside.
        depth = max(bounds.bottom + _GAP, *(join.bottom for join in joins))
        near = [shape.left for shape in canvas.shapes if shape.top < depth]
        gutter = min(near) - _GUTTER / 2
        canvas.add(beside.canvas, gutter - _GUTTER / 2 - bounds.right)
        below = bounds.bottom + _GAP
        for join in joins:
            corners = [(last.x, last.bottom), (last.x, join.y), (join.left, join.y)]
            if join.y < below - _GAP / 2:
                corners[1:2] = [(last.x, below), (gutter, below), (gutter, join.y)]
            canvas.arrows.append(square(last, join, *corners))
    return column


def _cuts(tree: Tree, panel: Panel, strips: int) -> list[int]:
    """Choose the rows that start strips: near equal lengths, and where only the trunk is cut."""
    rows = {layer: row for row, layer in enumerate(tree.trunk)}
    closed = {row for branch in tree.branches for row in range(branch.start + 1, branch.stop + 1)}
    closed.update(row for _, joins in tree.towers for row in range(max(joins) + 1))
    for repeat in panel.repeats:
        closed.update([rows[layer] for layer in repeat.layers if layer in rows][1:])
    free = [row for row in range(2, len(rows) - 1) if row not in closed]
    wanted = accumulate([len(rows) / strips] * (strips - 1)) if free else ()
    cuts = sorted({min(free, key=lambda row: abs(row - even)) for even in wanted})
    lengths = [stop - start for start, stop in pairwise([0, *cuts, len(rows)])]
    return cuts if min(lengths) >= _SHORTEST_STRIP else []


def column_of(panel: Panel, direction: str, strips: int = 1) -> Canvas | None:
    """Draw a panel as a trunk in so many strips, or return None if it has no such shape."""
    tree = tree_of(panel.layers)
    if tree is None:
        return None
    canvas, last = Canvas(), None
    for start, stop in pairwise([0, *_cuts(tree, panel, strips), len(tree.trunk)]):
        branches = [
            Branch(branch.start - start, branch.stop - start, branch.layers)
            for branch in tree.branches
            if start <= branch.start < stop
        ]
        strip = Tree(tree.trunk[start:stop], branches, () if start else tree.towers)
        column = _with_towers(strip, panel, direction == "right")
        if last is None:
            canvas.add(column.canvas)
        else:
            before, first = canvas.bounds(), column.boxes[0]
            gutter = before.right + _GUTTER / 2
            below = max(s.bottom for s in canvas.shapes if s.left <= last.x + 5 <= s.right) + _GAP
            canvas.add_at(column.canvas, gutter + _GUTTER / 2, _GAP + 4)
            corners = [(last.x, below), (gutter, below), (gutter, 0), (first.x, 0)]
            ends = (last.x, last.bottom), (first.x, first.top)
            canvas.arrows.append(square(last, first, ends[0], *corners, ends[1]))
        last = column.boxes[-1]
    canvas.turn(direction)
    return canvas
