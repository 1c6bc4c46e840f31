"""Memory over a whole call, step or generation, as the page and the plot draw it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, groupby
from math import ceil
from typing import NamedTuple

from fxsum._utils.units import format_bytes
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import STEP_KINDS
from fxsum.errors import printable
from fxsum.views.outline.facts import PHASES

_MOST_MOMENTS = 1200
_NARROWEST_PHASE = 0.12  # of the chart: an optimizer's step is one moment, and has to be seen
_PHASES = {**PHASES, "prefill": "the prefill", "decoding": "decoding"}


class Moment(NamedTuple):
    """The bytes of each kind that are alive while a module runs."""

    phase: str
    module: str
    sizes: tuple[int, ...]

    @property
    def total(self) -> int:
        return sum(self.sizes)

    def __str__(self) -> str:
        place = f" at {printable(self.module)}" if self.module else ""
        return f"{format_bytes(self.total)} in {_PHASES[self.phase]}{place}"


class Stretch(NamedTuple):
    """A phase, and where it lies across a chart that is 1 wide."""

    phase: str
    left: float
    right: float


class MemoryCurve(NamedTuple):
    """Moments in their order. Moment n lies between `edges[n]` and `edges[n + 1]`."""

    kinds: Sequence[str]
    moments: Sequence[Moment]
    edges: Sequence[float]
    stretches: Sequence[Stretch]
    is_whole: bool  # False for a training step that fxsum 0.1 saved, which has the forward pass

    @property
    def peak(self) -> int:
        """The number of the fullest moment."""
        return max(range(len(self.moments)), key=lambda at: self.moments[at].total)


def _forward_moments(measurements: Measurements) -> list[Moment]:
    """Return the fullest of every few operations, and decoding if a generation peaks there."""
    peak, generation = measurements.peak, measurements.generation
    nodes = [node for node in measurements.nodes if node["kind"] == "operation"]
    if peak is None or not nodes:
        return []
    weights, width = peak.weights + peak.buffers, ceil(len(nodes) / _MOST_MOMENTS)
    groups = (nodes[at : at + width] for at in range(0, len(nodes), width))
    fullest = (max(group, key=lambda node: node["live_bytes"]) for group in groups)
    phase = "prefill" if generation else "forward"
    found = [(phase, node["module"], node["live_bytes"]) for node in fullest]
    if generation and generation.peak_bytes > peak.total:
        found.append(("decoding", "", generation.peak_bytes))
    return [
        Moment(phase, module, (min(weights, alive), max(alive - weights, 0)))
        for phase, module, alive in found
    ]


def memory_curve(measurements: Measurements) -> MemoryCurve | None:
    """Return a report's memory over time, or None if nothing ran."""
    if measurements.profile:
        kinds = [kind.replace("_", " ") for kind in STEP_KINDS]
        moments = [
            Moment(high.phase, high.module, tuple(getattr(high, kind) for kind in STEP_KINDS))
            for high in measurements.profile
        ]
    else:
        kinds = ["weights", "activations and cache" if measurements.cache_bytes else "activations"]
        moments = _forward_moments(measurements)
    if not moments:
        return None
    phases = [(phase, len([*alike])) for phase, alike in groupby(m.phase for m in moments)]
    least = min(_NARROWEST_PHASE, 1 / len(phases)) * len(moments)
    widths = [max(count, least) / count for _, count in phases for _ in range(count)]
    whole = sum(widths)
    edges = [edge / whole for edge in accumulate(widths, initial=0.0)]
    starts = list(accumulate((count for _, count in phases), initial=0))
    stretches = [
        Stretch(phase, edges[start], edges[start + count])
        for (phase, count), start in zip(phases, starts, strict=False)
    ]
    is_whole = measurements.step is None or bool(measurements.profile)
    return MemoryCurve(kinds, moments, edges, stretches, is_whole)
