"""Keeping costly operations in sight, where minor functions share a row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import TypeAlias

from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT, Part
from fxsum.views.outline.tidying import tidied

Children: TypeAlias = Callable[[Part], Sequence[Part]]

# Shares of the whole, over all repeats: for an operation's own row, and for a bundle's new name.
_LEAST_COSTLY, _LEAST_RENAMED = 0.05, 0.01


def _cost_at(outline: Outline, sort: str | None) -> int:
    """Return the figure to judge functions by. Those that share a row have no MACs or weights."""
    costs = ("measured_seconds", "seconds", "saved_bytes", "activation_bytes")
    if sort is not None and sort in (*costs, "flops", "backward_flops"):
        return AT[sort]
    return AT[next((name for name in costs if outline.root.figures[AT[name]]), costs[-1])]


def _named_for_costliest(part: Part, at: int, least: float) -> Part:
    """Name a bundle after its costliest function, if its list of names leaves that one out."""
    if part.kind != "bundle" or not part.label.endswith("…") or part.figures[at] < least:
        return part
    costliest = max(part.pieces(), key=lambda piece: piece.figures[at]).label
    return part if costliest in part.label.split(", ") else replace(part, label=f"{costliest}, …")


def _split(outline: Outline, bundle: Part, at: int, least: float) -> Iterator[Part]:
    """Yield a bundle's costly members on their own, and the rest in bundles."""
    if all(member.figures[at] <= least for member in bundle.members):
        yield bundle
        return
    for is_costly, group in groupby(bundle.members, lambda member: member.figures[at] > least):
        members = list(group)
        yield from members if is_costly else tidied(outline.measurements.nodes, members)


def children_for(outline: Outline, sort: str | None) -> Children:
    """Return `outline.children`, changed so that a shared row hides no costly operation."""
    at = _cost_at(outline, sort)
    times = {outline.root: 1}

    @cache
    def children(part: Part) -> Sequence[Part]:
        repeats = times.get(part, 1) * part.count
        whole = outline.root.figures[at] / repeats
        found: list[Part] = []
        for child in outline.children(part):
            if child.kind == "bundle":
                found += _split(outline, child, at, _LEAST_COSTLY * whole)
            else:
                found.append(child)
        found = [_named_for_costliest(child, at, _LEAST_RENAMED * whole) for child in found]
        times.update(dict.fromkeys(found, repeats))
        return found

    return children
