"""Folding repeats into runs, by the modules that they call and the data that they pass."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fxsum.dag.blocks import wiring
from fxsum.dag.measurements import Measurements
from fxsum.views.outline.parts import Part, runs_of
from fxsum.views.outline.repeats import repeats

_MOST_APART = 4
_SUMS = ("add", "index_add", "scatter_add", "setitem", "cat")


def _cut(members: Sequence[Part], period: int) -> list[Sequence[Part]]:
    return [members[at : at + period] for at in range(0, len(members), period)]


def span_of(parts: Sequence[Part]) -> range:
    """Return the nodes from the first of some adjacent parts to the last."""
    spans = [part.span for part in parts if part.span]
    return range(spans[0].start, spans[-1].stop) if spans else range(0)


def runs_by_lap(members: Sequence[Part], period: int) -> list[Part]:
    """Fold repeats into runs. A stack of layers called several times repeats as a whole."""
    names = [member.module for member in members if member.kind == "module"]
    if len(set(names)) < len(names):
        visits = [[part.module for part in repeat] for repeat in _cut(members, period)]
        lap = visits.index(visits[0], 1) if visits[0] in visits[1:] else 1
        if lap > 1 and len(visits) % lap == 0 and visits[lap:] == visits[:-lap]:
            period *= lap
    return runs_of(members, period)


def runs_by_flow(measurements: Measurements, members: Sequence[Part], period: int) -> list[Part]:
    """Fold only repeats that are connected alike, since a diagram draws just the first."""
    sources = measurements.graph.pred
    spans = [span_of(repeat) for repeat in _cut(members, period)]
    if len(spans) <= _MOST_APART and _are_parallel(measurements, spans):
        feeds = {
            frozenset(
                source for node in span for source in sources[node] if source < spans[0].start
            )
            for span in spans
        }
        if len(feeds) > 1:  # folded, two towers would seem to mix their inputs
            return list(members)
    numbers: dict[Hashable, int] = {}
    wirings = (wiring(measurements, span, inner=True) for span in spans)
    keys = [numbers.setdefault(key, len(numbers)) for key in wirings]
    parts: list[Part] = []
    for start, length, count in repeats(keys, lambda *_: 2):
        alike = members[start * period : (start + length * count) * period]
        parts += runs_by_lap(alike, length * period) if count > 1 else alike
    return parts


def is_parallel(measurements: Measurements, part: Part) -> bool:
    """Whether a part is a run of parallel branches, rather than a sequential stack."""
    if part.kind != "run":
        return False
    return _are_parallel(measurements, list(map(span_of, _cut(part.members, len(part.period)))))


def _are_parallel(measurements: Measurements, spans: Sequence[range]) -> bool:
    """Whether no repeat uses an earlier repeat's result, except to add its own to it."""
    nodes, sources, first = measurements.nodes, measurements.graph.pred, spans[0]
    layers = {at for at, node in enumerate(first) if nodes[node]["params"] or nodes[node]["macs"]}
    for span in spans[1:]:
        fed: set[int] = set()
        for at, node in enumerate(span):
            if any(first.start <= source < span.start or source in fed for source in sources[node]):
                is_sum = nodes[node]["name"].rstrip("_") in _SUMS
                if not (is_sum and layers) or at in layers:
                    return False
                fed.add(node)
    return bool(first)
