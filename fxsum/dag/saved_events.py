"""The json form of a report's events: short lists of small numbers, as there are many."""

from __future__ import annotations

from typing import Any, get_args

from fxsum.dag.consistency import require
from fxsum.dag.events import NO_NODE, Change, Events, Kind, Span, usual_kind
from fxsum.dag.records import Phase

_PHASES, _KINDS = get_args(Phase), get_args(Kind)


def events_data(events: Events) -> dict[str, Any]:
    """Return events as plain data. docs/saved-reports.md describes it."""
    sizes: dict[int, int] = {}
    numbers: dict[int, int] = {}  # of the allocations, as they are made
    alive: dict[int, int] = {}
    changes: list[Any] = []
    for allocation, nbytes in events.changes:
        if allocation not in numbers:
            numbers[allocation] = len(numbers)
            changes.append(sizes.setdefault(nbytes, len(sizes)))
        else:
            back = numbers[allocation] - len(numbers)
            changes.append(back if nbytes == -alive[allocation] else [back, nbytes])
        alive[allocation] = alive.get(allocation, 0) + nbytes
    kinds: dict[str, list[int]] = {}
    for allocation, kind in events.kinds.items():
        if kind != usual_kind(events.makers[allocation][2]):
            kinds.setdefault(kind, []).append(numbers[allocation])
    phases: list[list[Any]] = []
    position = latest = 0
    for start, stop, phase, node in events.spans:
        if not phases or phases[-1][0] != phase:
            phases.append([phase])
        phases[-1] += start - position, stop - start, node - latest
        position, latest = stop, node
    held = {"resident_bytes": events.resident_bytes, "state_bytes": events.state_bytes}
    return held | {"sizes": list(sizes), "changes": changes, "kinds": kinds, "spans": phases}


def _ints(values: Any) -> list[int]:
    require(all(type(value) is int for value in values), "its events are not whole numbers")
    return list(values)


def events_from(data: Any, operations: range) -> Events:
    """Read what `events_data` wrote, for a report whose operations are those nodes."""
    sizes, alive, changes = _ints(data["sizes"]), list[int](), list[Change]()
    for entry in data["changes"]:
        code, *stated = _ints(entry if isinstance(entry, list) else [entry])
        require(-len(alive) <= code < len(sizes), "an event has no allocation")
        if code >= 0:
            changes.append((len(alive), sizes[code]))
            alive.append(sizes[code])
        else:
            changes.append((len(alive) + code, stated[0] if stated else -alive[code]))
            alive[code] += changes[-1][1]
    spans: list[Span] = []
    position = node = 0
    for phase, *rest in data["spans"]:
        numbers = _ints(rest)
        for gap, length, step in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True):
            start, position, node = position + gap, position + gap + length, node + step
            is_sound = phase in _PHASES and min(gap, length) >= 0
            require(is_sound and (node == NO_NODE or node in operations), "a span is out of place")
            spans.append((start, position, phase, node))
    require(spans and position == len(changes), "its spans do not cover its events")
    stated_kinds = dict(data["kinds"])
    require(set(stated_kinds) <= set(_KINDS), "an allocation's kind is unknown")
    kinds = {number: kind for kind, numbers in stated_kinds.items() for number in _ints(numbers)}
    return Events(changes, spans, kinds, *_ints([data["resident_bytes"], data["state_bytes"]]))
