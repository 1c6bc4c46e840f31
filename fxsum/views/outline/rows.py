"""Which parts of an outline a tree or a table lists, and in what order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from itertools import count, groupby
from typing import NamedTuple, TypeAlias

from fxsum.views.options import View
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT, MACS, Figures, Part, bundle_of

Opened: TypeAlias = dict[Part, Sequence[Part]]  # each open part, and the children shown under it

_DEEPEST_FITTED = 8
_LEAST_SQUEEZED = 8
_FIRST_SHOWN = 40
_FAMILIAR = 6
_LEAST_FAMILIAR = 0.1


class Row(NamedTuple):
    """One line of a tree or a table."""

    part: Part
    figures: Figures
    level: int = 0
    times: int = 1  # how often the runs around it repeat it
    copies: int = 1  # how many of those repeats have parameters of their own
    is_last: bool = True  # among its siblings
    is_each: bool = False  # the "each of n" row: the figures of one repeat of the run `part`

    @property
    def in_all(self) -> Figures:
        """The part's figures over all its repeats."""
        figures = self.part.figures
        if self.times == 1:
            return figures
        return (
            *(figure * self.copies for figure in figures[:MACS]),
            *(figure * self.times for figure in figures[MACS:]),
        )


def squeezed(outline: Outline, parts: Sequence[Part], room: int) -> Sequence[Part]:
    """Reduce parts to at most `room`, keeping the costliest and bundling those between them."""
    if len(parts) <= room:
        return parts
    kept: set[int] = set()
    size = 1
    for at in sorted(range(len(parts)), key=lambda at: -outline.importance(parts[at].figures)):
        size += sum(0 <= side < len(parts) and side not in kept for side in (at - 1, at + 1))
        if size > room:
            break
        kept.add(at)
    stretches = groupby(range(len(parts)), lambda at: at if at in kept else None)
    return [bundle_of([parts[at] for at in stretch]) for _, stretch in stretches]


def open_costliest(
    outline: Outline,
    attempt: Callable[[Part, int, float], Sequence[Part]],
    everything: bool = False,
) -> None:
    """Call `attempt(part, level, importance)` on parts, the most important first.

    `attempt` returns the children that it opened, which are then visited too: all of them with
    `everything`, and otherwise those worth opening.
    """
    order = count()
    waiting: list[tuple[float, int, Part, int, int, float, bool]] = []

    def offer(part: Part, level: int, times: int, importance: float, has_waited: bool) -> None:
        rank = -importance / (level + 1)  # show all stages before the inside of any one
        heappush(waiting, (rank, next(order), part, level, times, importance, has_waited))

    offer(outline.root, 0, 1, 1.0, False)
    seen: set[tuple[str, int]] = set()
    is_small = len(outline.measurements.modules) <= _FIRST_SHOWN
    while waiting:
        _, _, part, level, times, importance, has_waited = heappop(waiting)
        # A second block of a kind that is already open tells the reader less.
        kind = (part.type, len(next(part.pieces()).span))
        if kind in seen and not (has_waited or is_small or part.type == "Sequential"):
            if everything or importance > _LEAST_FAMILIAR:
                offer(part, level, times, importance / _FAMILIAR, True)
            continue
        times *= part.count
        for child in attempt(part, level, importance):
            seen.add(kind)
            if everything or is_worth_opening(outline, child):
                offer(child, level + 1, times, outline.importance(child.figures) * times, False)


def is_worth_opening(outline: Outline, part: Part) -> bool:
    """Whether a part contains submodules or several matrix products."""
    if part.kind in ("operation", "parameter", "bundle"):
        return False
    if outline.has_submodules(part):
        return not (part.is_minor or outline.is_uncalled(part))
    if len(next(part.pieces()).span) < 2 or not part.figures[MACS]:
        return False
    return sum(step.count for step in outline.steps(part) if step.figures[MACS]) > 1


def opened_to_fit(outline: Outline, room: int) -> Opened:
    """Open the costliest parts first, as long as the rows fit."""
    opened: Opened = {}

    def attempt(part: Part, level: int, importance: float) -> Sequence[Part]:
        nonlocal room
        left = room - (part.kind == "run")
        if level > _DEEPEST_FITTED or left < 1:
            return ()
        children = outline.children(part)
        if level == 0 or (importance > 0.5 and left >= _LEAST_SQUEEZED):
            children = squeezed(outline, children, left)
        if not children or len(children) > left:
            return ()
        opened[part], room = children, left - len(children)
        return children

    open_costliest(outline, attempt)
    return opened


def opened_to_depth(
    outline: Outline, depth: int | None, inside: Callable[[Part], Sequence[Part]]
) -> Opened:
    """Open every part down to `depth`. `inside` gives a part's children."""
    opened: Opened = {}
    pending = [(outline.root, 0)]
    while pending:
        part, level = pending.pop()
        if (depth is None or level < depth) and (children := inside(part)):
            opened[part] = children
            pending += [(child, level + 1) for child in children]
    return opened


def opened_for(outline: Outline, view: View, room: int) -> Opened:
    """Choose the parts that a tree opens: by the view's options, or else to fit `room` rows."""
    if view.fitted:
        return opened_to_fit(outline, room)
    return opened_to_depth(outline, view.depth, outline.children)


def opened_with_more(outline: Outline, view: View, most: int) -> tuple[Opened, Opened]:
    """Return the parts that start open, and all that a reader can open, in about `most` rows."""
    shown = opened_for(outline, view, _FIRST_SHOWN)
    opened = dict(shown)
    room = most - sum(map(len, shown.values()))

    def attempt(part: Part, level: int, importance: float) -> Sequence[Part]:
        nonlocal room
        if part not in opened and room >= _LEAST_SQUEEZED and outline.children(part):
            opened[part] = squeezed(outline, outline.children(part), room)
            room -= len(opened[part])
        return opened.get(part, ())

    open_costliest(outline, attempt, everything=True)
    return shown, opened


def rows_under(row: Row, children: Sequence[Part]) -> list[Row]:
    part = row.part
    times = row.times * part.count
    copies = row.copies * (1 if part.shares_weights else part.count)
    return [
        Row(child, child.figures, row.level + 1, times, copies, child is children[-1])
        for child in children
    ]


def tree_rows(outline: Outline, opened: Opened, sort: str | None = None) -> list[Row]:
    """Return the rows under the root, parents first, or the root's own row if it is closed."""
    root = outline.root
    rows: list[Row] = []
    pending = [Row(root, root.figures, -1 if root in opened else 0)]
    while pending:
        row = pending.pop()
        if row.level >= 0:
            rows.append(row)
        children = opened.get(row.part)
        if not children:
            continue
        if sort is not None:
            children = sorted(children, key=lambda child: -child.figures[AT[sort]])
        under = rows_under(row, children)
        if row.part.kind == "run":
            each = row.part.each
            rows.append(under[0]._replace(part=row.part, figures=each, is_last=False, is_each=True))
        pending += reversed(under)
    return rows


def table_rows(outline: Outline, view: View) -> list[Row]:
    """Return a row for each operation, or each part at `view.depth`, summed over its repeats."""
    opened = opened_to_depth(outline, view.depth, outline.steps)
    rows: list[Row] = []
    pending = [Row(outline.root, outline.root.figures)]
    while pending:
        row = pending.pop()
        if row.part in opened:
            pending += reversed(rows_under(row, opened[row.part]))
        else:
            rows.append(row._replace(figures=row.in_all) if row.times > 1 else row)
    if view.sort is not None:
        position = AT[view.sort]
        rows.sort(key=lambda row: -row.figures[position])
    return rows
