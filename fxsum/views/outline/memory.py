"""Memory over a whole call, step or generation, as the page and the plot draw it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, groupby
from math import ceil
from operator import sub
from typing import NamedTuple

from fxsum._utils.units import format_bytes
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import STEP_KINDS, Estimate, Peak
from fxsum.errors import printable
from fxsum.views.outline.facts import PHASES

_MOST_MOMENTS = 1200
_NARROWEST_PHASE = 0.12  # of the chart: an optimizer's step is one moment, and has to be seen
_FARTHEST_LIMIT = 4  # times what is needed; beyond it, the GPU's line would flatten the chart
ALLOWANCE = "allowance for CUDA"
FILLS = {
    "weights": "#0072b2",
    "gradients": "#009e73",
    "optimizer state": "#cc79a7",
    "cache": "#009e73",
    "activations": "#e69f00",
    "temporaries": "#56b4e9",
    ALLOWANCE: "#c3c8cf",
}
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
    # If the GPU's size is near enough to draw: that size, and what the verdict adds to the peak.
    limit: int | None = None
    allowance: int = 0

    @property
    def peak(self) -> int:
        """The number of the fullest moment."""
        return max(range(len(self.moments)), key=lambda at: self.moments[at].total)


def _maker(measurements: Measurements, number: int) -> int:
    """Return the node that made the storage of an output, looking back through views."""
    nodes, sources = measurements.nodes, measurements.graph.pred
    while not nodes[number]["activation_bytes"] and sources[number]:
        number = next(iter(sources[number]))
    return number


def _cache_levels(measurements: Measurements, peak: Peak, top: int) -> list[int]:
    """Return the cache's bytes at each node. `top` is the node of the peak.

    A report records the cache only at the peak, so the rest follows from the graph.
    """
    nodes, users = measurements.nodes, measurements.graph.succ
    made, freed = [0] * (len(nodes) + 1), [0] * (len(nodes) + 1)
    cache = [number for number, node in enumerate(nodes) if node["is_cache"]]
    returned = {at: _maker(measurements, at) for at in cache if nodes[at]["kind"] == "output"}
    makers = set(returned.values())
    for number in cache:
        nbytes = nodes[number]["outputs"][0].nbytes
        if number in returned:
            made[returned[number]] += nbytes
        elif number not in makers:
            made[0] += nbytes
            freed[max(users[number], default=len(nodes) - 1) + 1] += nbytes
    kept = list(accumulate(made))
    replaced = list(map(sub, kept, accumulate(freed)))
    # A cache that was passed in is freed as it is replaced, unless the caller still holds it.
    levels = min(replaced, kept, key=lambda levels: abs(levels[top] - peak.cache))
    levels[top] = peak.cache
    return levels


def _forward_moments(measurements: Measurements) -> list[Moment]:
    """Return the fullest of every few operations, and decoding if a generation peaks there."""
    peak, generation, nodes = measurements.peak, measurements.generation, measurements.nodes
    numbers = [number for number, node in enumerate(nodes) if node["kind"] == "operation"]
    if peak is None or not numbers:
        return []

    def fullest(among: Sequence[int]) -> int:
        return max(among, key=lambda number: nodes[number]["live_bytes"])

    def moment(phase: str, module: str, alive: int, cache: int) -> Moment:
        weights = min(peak.weights + peak.buffers, alive)
        cache = min(cache, alive - weights)
        return Moment(phase, module, (weights, cache, alive - weights - cache))

    width = ceil(len(numbers) / _MOST_MOMENTS)
    shown = [fullest(numbers[at : at + width]) for at in range(0, len(numbers), width)]
    caches = _cache_levels(measurements, peak, fullest(numbers))
    phase = "prefill" if generation else "forward"
    found = [moment(phase, nodes[n]["module"], nodes[n]["live_bytes"], caches[n]) for n in shown]
    if generation and generation.peak_bytes > peak.total:
        found.append(moment("decoding", "", generation.peak_bytes, generation.cache_bytes))
    return found


def memory_curve(measurements: Measurements) -> MemoryCurve | None:
    """Return a report's memory over time, or None if nothing ran."""
    if measurements.profile:
        kinds = [kind.replace("_", " ") for kind in STEP_KINDS]
        moments = [
            Moment(high.phase, high.module, tuple(getattr(high, kind) for kind in STEP_KINDS))
            for high in measurements.profile
        ]
    else:
        kinds = ["weights", "cache", "activations"]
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
    curve = MemoryCurve(kinds, moments, edges, stretches, is_whole)
    estimate = measurements.estimate
    if estimate is None or estimate.usable_bytes > _FARTHEST_LIMIT * estimate.memory_bytes:
        return curve
    allowance = estimate.memory_bytes - (measurements.memory_bytes or 0)
    return curve._replace(limit=estimate.usable_bytes, allowance=allowance)


def verdict_of(estimate: Estimate) -> str:
    """Say in a line whether the model fits, as a chart's caption does."""
    needed, usable = format_bytes(estimate.memory_bytes), format_bytes(estimate.usable_bytes)
    verdict = "Fits" if estimate.fits else "Does not fit"
    return f"{verdict} on {printable(estimate.gpu)}: needs {needed} of {usable}"
