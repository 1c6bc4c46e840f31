"""How the repeats of a run are related: by their modules, and by the data between them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fxsum.dag.measurements import Measurements
from fxsum.views.outline.parts import Part, runs_of
from fxsum.views.outline.repeats import repeats

_MOST_APART = 4
_SUMS = ("add", "index_add", "scatter_add", "setitem", "cat")


def _cut(members: Sequence[Part], period: int) -> list[Sequence[Part]]:
    return [members[at : at + period] for at in range(0, len(members), period)]


def _span(parts: Sequence[Part]) -> range:
    spans = [part.span for part in parts if part.span]
    return range(spans[0].start, spans[-1].stop) if spans else range(0)


def runs_by_lap(members: Sequence[Part], period: int) -> list[Part]:
    """As `runs_of`, but a stack that runs several times is a loop around the stack."""
    names = [member.module for member in members if member.kind == "module"]
    if len(set(names)) < len(names):
        visits = [[part.module for part in repeat] for repeat in _cut(members, period)]
        lap = visits.index(visits[0], 1) if visits[0] in visits[1:] else 1
        if lap > 1 and len(visits) % lap == 0 and visits[lap:] == visits[:-lap]:
            period *= lap
    return runs_of(members, period)


def runs_by_flow(measurements: Measurements, members: Sequence[Part], period: int) -> list[Part]:
    """As `runs_by_lap`, for a picture, where one repeat's arrows have to stand for all."""
    sources = measurements.graph.pred
    spans = [_span(repeat) for repeat in _cut(members, period)]
    if len(spans) <= _MOST_APART and _are_parallel(measurements, spans):
        feeds = {
            frozenset(each for node in span for each in sources[node] if each < spans[0].start)
            for span in spans
        }
        if len(feeds) > 1:  # folded, two towers would seem to mix their inputs
            return list(members)
    numbers: dict[Hashable, int] = {}
    keys = []
    for span in spans:
        inner = frozenset(
            (each - span.start, node - span.start)
            for node in span
            for each in sources[node]
            if each in span
        )
        keys.append(numbers.setdefault(inner, len(numbers)))
    parts: list[Part] = []
    for start, length, count in repeats(keys, lambda *_: 2):
        alike = members[start * period : (start + length * count) * period]
        parts += runs_by_lap(alike, length * period) if count > 1 else alike
    return parts


def is_parallel(measurements: Measurements, part: Part) -> bool:
    """Whether a part is a run of branches, as against a stack."""
    if part.kind != "run":
        return False
    return _are_parallel(measurements, list(map(_span, _cut(part.members, len(part.period)))))


def _are_parallel(measurements: Measurements, spans: Sequence[range]) -> bool:
    """No repeat works on an earlier one's result, except to add its own to it."""
    nodes, sources, first = measurements.nodes, measurements.graph.pred, spans[0]
    layers = {at for at, node in enumerate(first) if nodes[node]["params"] or nodes[node]["macs"]}
    for span in spans[1:]:
        fed: set[int] = set()
        for at, node in enumerate(span):
            if any(first.start <= each < span.start or each in fed for each in sources[node]):
                is_sum = nodes[node]["name"].rstrip("_") in _SUMS
                if not (is_sum and layers) or at in layers:
                    return False
                fed.add(node)
    return bool(first)
