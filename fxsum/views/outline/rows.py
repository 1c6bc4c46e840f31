"""Which parts of an outline a tree or a table lists, and in what order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count, groupby
from typing import NamedTuple, TypeAlias

from fxsum.views.options import View, modules_to_expand
from fxsum.views.outline.costly import Children, children_for
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT, MACS, Figures, Part, bundle_of, whole
from fxsum.views.outline.repeats import stem

Opened: TypeAlias = dict[Part, Sequence[Part]]  # each open part, and the children shown under it

_DEEPEST_FITTED = 8
_LEAST_SQUEEZED = 8
_FIRST_SHOWN = 40
_LEAST_OF_A_REFUSED = 0.5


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
            *(whole(figure * self.times) for figure in figures[MACS:]),
        )


def squeezed(outline: Outline, parts: Sequence[Part], room: int) -> Sequence[Part]:
    """Reduce parts to at most `room`, keeping the costliest and bundling those between them."""
    if len(parts) <= room:
        return parts
    seconds = outline.root.figures[AT["seconds"]] or 1
    costs = [max(outline.importance(p.figures), p.figures[AT["seconds"]] / seconds) for p in parts]
    kept: set[int] = set()
    size = 1
    for at in sorted(range(len(parts)), key=lambda at: -costs[at]):
        size += sum(0 <= side < len(parts) and side not in kept for side in (at - 1, at + 1))
        if size > room:
            break
        kept.add(at)
    stretches = groupby(range(len(parts)), lambda at: at if at in kept else None)
    return [bundle_of([parts[at] for at in stretch]) for _, stretch in stretches]


def _alike(outline: Outline, parts: Sequence[Part]) -> Iterator[tuple[list[Part], bool]]:
    """Group siblings that open together: those of one type, and a pair of towers, marked True."""
    groups: dict[object, list[Part]] = defaultdict(list)
    for part in parts:
        # Containers are alike only by what they hold.
        is_container = part.type == "Sequential"
        held = frozenset(step.type for step in outline.steps(part)) if is_container else None
        groups[part.type, held].append(part)
    single = [group[0] for group in groups.values() if not group[1:] and group[0].kind == "module"]
    pair = sorted(single, key=lambda part: -outline.importance(part.figures))[:2]
    names = [
        {step.label for step in outline.steps(part) if not step.is_functional} for part in pair
    ]
    is_pair = len(pair) == 2 and 3 * len(names[0] & names[1]) >= len(names[0] | names[1]) > 1
    if is_pair:
        yield pair, True
    yield from ((group, False) for group in groups.values() if not (is_pair and group[0] in pair))


def open_costliest(
    outline: Outline, attempt: Callable[[Sequence[Part], int, float], Opened]
) -> None:
    """Call `attempt(parts, level, importance)` on groups of alike parts, the costliest first.

    `attempt` returns the children of those that it opened, which are then visited too. Once it has
    refused a group, no much cheaper one is tried.
    """
    order = count()
    waiting: list[tuple[float, int, list[Part], int, bool]] = [
        (-1.0, next(order), [outline.root], 0, False)
    ]
    times, least = {outline.root: 1}, 0.0
    while waiting:
        rank, _, parts, level, are_towers = heappop(waiting)
        if -rank < least:
            return
        opened = attempt(parts, level, -rank)
        least = least if opened else max(least, -rank * _LEAST_OF_A_REFUSED)
        inside = []
        for part, children in opened.items():
            inside.append([child for child in children if is_worth_opening(outline, child)])
            times |= dict.fromkeys(inside[-1], times[part] * part.count)
        groups = [found for children in inside for found in _alike(outline, children)]
        for group, is_pair in _across_towers(groups) if are_towers else groups:
            importance = max(outline.importance(part.figures) * times[part] for part in group)
            heappush(waiting, (-importance, next(order), group, level + 1, is_pair))


def _across_towers(groups: list[tuple[list[Part], bool]]) -> list[tuple[list[Part], bool]]:
    """Join the groups that have one name in both towers."""
    joined: dict[str, list[Part]] = defaultdict(list)
    for group, _ in groups:
        joined[stem(group[0].label)] += group
    return [(group, True) for group in joined.values()]


def is_worth_opening(outline: Outline, part: Part) -> bool:
    """Whether a part contains submodules or several matrix products."""
    if part.kind in ("operation", "parameter", "bundle"):
        return False
    if outline.has_submodules(part):
        return not (part.is_minor or outline.is_uncalled(part))
    if len(next(part.pieces()).span) < 2 or not part.figures[MACS]:
        return False
    return sum(step.count for step in outline.steps(part) if step.figures[MACS]) > 1


def opened_to_fit(outline: Outline, room: int, inside: Children) -> Opened:
    """Open the costliest parts first, as long as the rows fit."""
    opened: Opened = {}

    def attempt(parts: Sequence[Part], level: int, importance: float) -> Opened:
        nonlocal room
        left = room - sum(part.kind == "run" for part in parts)
        more: Opened = {part: inside(part) for part in parts if inside(part)}
        if more and (level == 0 or (importance > 0.5 and left >= _LEAST_SQUEEZED * len(more))):
            more = {part: squeezed(outline, more[part], left // len(more)) for part in more}
        rows = sum(map(len, more.values()))
        if level > _DEEPEST_FITTED or rows > left:
            return {}
        opened.update(more)
        room = left - rows
        return more

    open_costliest(outline, attempt)
    return opened


def opened_as_asked(outline: Outline, view: View, inside: Children) -> Opened:
    """Open the parts down to the view's depth, and those that it names. `inside` gives children."""
    depth = 1 if view.expand is not None and view.depth is None else view.depth
    named = modules_to_expand(outline.measurements, view.expand or ())
    opened: Opened = {}
    pending = [(outline.root, 0)]
    while pending:
        part, level = pending.pop()
        is_named = bool(named) and any(
            piece.kind == "module" and piece.module in named for piece in part.pieces()
        )
        if (depth is None or level < depth or is_named) and (children := inside(part)):
            opened[part] = children
            pending += [(child, level + 1) for child in children]
            if is_named and part.kind == "run":  # its first repeat stands for the one that is named
                named |= _in_first_repeat(part, named)
    return opened


def _in_first_repeat(run: Part, names: set[str]) -> set[str]:
    firsts = [member.module for member in run.period]
    return {
        firsts[at % len(firsts)] + name.removeprefix(member.module)
        for at, member in enumerate(run.members)
        if member.kind == "module" and member.module in names
        for name in names
        if f"{name}.".startswith(f"{member.module}.")
    }


def opened_for(outline: Outline, view: View, room: int, inside: Children | None = None) -> Opened:
    """Choose the parts that a tree opens: by the view's options, or else to fit `room` rows."""
    inside = inside or children_for(outline, view.sort)
    if view.fitted:
        return opened_to_fit(outline, room, inside)
    return opened_as_asked(outline, view, inside)


def opened_with_more(outline: Outline, view: View, most: int) -> tuple[Opened, Opened]:
    """Return the parts that start open, and all that a reader can open, in about `most` rows."""
    inside = children_for(outline, view.sort)
    shown = opened_for(outline, view, _FIRST_SHOWN, inside)
    opened, order = dict(shown), count()
    room = most - sum(map(len, shown.values()))
    waiting = [(0.0, next(order), outline.root, 1)]
    while waiting:
        _, _, part, times = heappop(waiting)
        if part not in opened and room >= _LEAST_SQUEEZED and inside(part):
            opened[part] = squeezed(outline, inside(part), room)
            room -= len(opened[part])
        times *= part.count
        for child in opened.get(part, ()):
            heappush(
                waiting, (-outline.importance(child.figures) * times, next(order), child, times)
            )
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
    opened = opened_as_asked(outline, view, outline.steps)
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


def paths_of(rows: Sequence[Row]) -> list[str]:
    """Return each row's qualified name, with ranges for runs, as in "layer3.1-5.conv2"."""
    paths: list[str] = []
    prefixes: dict[int, str] = {}  # by level
    for row in rows:
        part, above = row.part, prefixes.get(row.level - 1, "")
        is_qualified = part.kind == "module" and part.label == part.module
        paths.append(part.label if is_qualified else above + part.label)
        is_one_module = len(part.period or [part]) == 1 and next(part.pieces()).kind == "module"
        if not row.is_each:
            has_name = is_one_module and part.kind != "bundle" and part.module
            prefixes[row.level] = f"{paths[-1]}." if has_name else above
    return paths
