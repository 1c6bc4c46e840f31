"""The index from a model's modules to the page's rows.

A row inside a run shows one module of each repeat, and a module that is called several times may
have several rows.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import Part
from fxsum.views.outline.rows import Row


class Place(NamedTuple):
    """A row that shows a module."""

    module: str
    row: int
    repeats: tuple[tuple[int, int], ...]  # each run around it: its row, and which repeat, from 0
    is_own: bool  # False if the row holds more, as the row around a ModuleList does


def parents_of(rows: Sequence[Row]) -> list[int | None]:
    parents: list[int | None] = []
    above: list[int] = []
    for at, row in enumerate(rows):
        del above[row.level + 1 :]
        parents.append(above[-1] if above else None)
        above.append(at)
    return parents


def _counterparts(run: Part) -> dict[str, list[str]]:
    """Map each module of a run's first repeat to its names in all repeats, if they differ."""
    length, found = len(run.period), {}
    for position in range(length):
        for pieces in zip(*(m.pieces() for m in run.members[position::length]), strict=False):
            names = [piece.module for piece in pieces]
            if pieces[0].kind == "module" and len(set(names)) > 1:
                found[names[0]] = names
    return found


def _in_each_repeat(
    place: Place, run: int, counterparts: dict[str, list[str]], modules: Container[str]
) -> list[Place]:
    """Turn a place in a run's first repeat into one for each repeat."""
    head = place.module
    while head and head not in counterparts:
        head = head.rpartition(".")[0]
    names = [other + place.module.removeprefix(head) for other in counterparts.get(head, ())]
    if not names or not all(name in modules for name in names):  # all repeats share this module
        return [place]
    return [
        place._replace(module=name, repeats=((run, repeat), *place.repeats))
        for repeat, name in enumerate(names)
    ]


def places_of(outline: Outline, rows: Sequence[Row]) -> dict[str, list[Place]]:
    """Return the rows that show each module. One with none of its own gets the row around it."""
    modules, parents = outline.measurements.modules, parents_of(rows)
    runs = {at: _counterparts(row.part) for at, row in enumerate(rows) if row.part.kind == "run"}
    opened = set(parents)
    places: dict[str, list[Place]] = defaultdict(list)
    for at, row in enumerate(rows[1:], 1):
        pieces = row.part.first_pieces()
        is_own = len(pieces) == 1
        if not is_own and at in opened:
            continue
        found = [Place(piece.module, at, (), is_own) for piece in pieces if piece.kind == "module"]
        around: int | None = at
        while found and around is not None:
            if table := runs.get(around):
                found = [p for one in found for p in _in_each_repeat(one, around, table, modules)]
            around = parents[around]
        for place in found:
            places[place.module].append(place)
    places.setdefault(outline.root.module, [Place(outline.root.module, 0, (), True)])
    for name, module in modules.items():
        if name not in places and module.parent in places:
            places[name] = [places[module.parent][0]._replace(module=name, is_own=False)]
    return {name: places[name] for name in modules if name in places}


def calls_together(
    rows: Sequence[Row], places: dict[str, list[Place]]
) -> list[tuple[list[int], int]]:
    """Group the rows that are calls of the same layers. Return each group, and its layers' count.

    Layers that run once are left out.
    """
    names: dict[int, list[str]] = defaultdict(list)
    for name, its_places in places.items():
        for place in its_places:
            if place.is_own:
                names[place.row].append(name)
    numbers: dict[Hashable, int] = {}
    seen: Counter[Hashable] = Counter()
    keys: list[int] = []
    groups: dict[int, list[int]] = defaultdict(list)
    for at, (row, parent) in enumerate(zip(rows, parents_of(rows), strict=True)):
        # A function is known by its caller, its name, and how many of that name came before it.
        seen[parent, row.part.label] += 1
        caller = None if parent is None else keys[parent]
        key = (*names[at],) or (caller, row.part.label, seen[parent, row.part.label])
        keys.append(numbers.setdefault(key, len(numbers)))
        groups[keys[-1]].append(at)
    found = []
    for group in groups.values():
        first = rows[group[0]]
        copies = first.copies * (1 if first.part.shares_weights else first.part.count)
        layers = len(names[group[0]]) or copies
        if sum(rows[at].times * rows[at].part.count for at in group) > layers:
            found.append((group, layers))
    return found
