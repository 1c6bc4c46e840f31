"""A report's operations cut at its blocks, and the peak of a model with more of those blocks."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from operator import itemgetter
from typing import NamedTuple

from fxsum.dag.events import NO_NODE, Change, Events
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Phase, Weight


class Segment(NamedTuple):
    """The operations of one call of a block, or those before, between or after the blocks."""

    block: str  # its name; "" for the others
    nodes: range


class Stretch(NamedTuple):
    """The changes of memory while one segment runs in one phase."""

    phase: Phase
    segment: int | None  # None for the optimizer
    changes: Sequence[Change]

    @property
    def net(self) -> int:
        return sum(map(itemgetter(1), self.changes))

    @property
    def high(self) -> int:
        """The most bytes that are alive at once, above those at its start."""
        return max(accumulate(map(itemgetter(1), self.changes), initial=0))


def segments_of(measurements: Measurements, blocks: Container[str]) -> list[Segment]:
    """Cut the operations at the calls of some modules, none of which is inside another."""
    root = measurements.calls[0]
    segments, position = [], root.start
    for call in measurements.calls[1:]:
        if call.module in blocks and position <= call.start < call.stop:
            if position < call.start:
                segments.append(Segment("", range(position, call.start)))
            segments.append(Segment(call.module, range(call.start, call.stop)))
            position = call.stop
    return [*segments, Segment("", range(position, root.stop))]


def changes_by_span(events: Events) -> Iterator[tuple[Phase, int, Sequence[Change]]]:
    """Yield each span's phase, node and changes, with the frees that follow it."""
    position = events.spans[0][0]
    for _, stop, phase, node in events.spans:
        stop = max(stop, position)
        while stop < len(events.changes) and events.changes[stop][1] < 0:
            stop += 1
        yield phase, node, events.changes[position:stop]
        position = stop


def finder_of(segments: Sequence[Segment]) -> Callable[[int], int]:
    """Return a function from a node to its segment's place. An input counts to the first."""
    starts = [segment.nodes.start for segment in segments]
    return lambda node: max(bisect_right(starts, node) - 1, 0)


def stretches_of(events: Events, segments: Sequence[Segment]) -> Iterator[Stretch]:
    """Yield the changes from the first span on, in order."""
    segment_of = finder_of(segments)
    runs = groupby(
        changes_by_span(events), lambda it: (it[0], None if it[1] == NO_NODE else segment_of(it[1]))
    )
    for (phase, segment), spans in runs:
        yield Stretch(phase, segment, [change for *_, changes in spans for change in changes])


def block_of(module: str, blocks: Container[str]) -> str:
    """Return the block that a module is or lies in, or "" if there is none."""
    while module and module not in blocks:
        module = module.rpartition(".")[0]
    return module


class Lengthened:
    """The figures of a model in which each block of a shortened one stands for several."""

    def __init__(self, short: Measurements, repeats: Mapping[str, int]) -> None:
        self.short, self._repeats = short, repeats
        self._segments = segments_of(short, repeats) if short.traced else []
        trained = [weight for weight in short.weights if weight.trainable]
        whole = sum(weight.numel * self._count(weight.module) for weight in trained)
        # Gradients, an optimizer's state and its temporaries grow with what is trained.
        self._growth = whole / (sum(weight.numel for weight in trained) or 1) or 1

    def _count(self, module: str) -> int:
        return self._repeats.get(block_of(module, self._repeats), 1)

    def _more_bytes(self, weights: Sequence[Weight]) -> int:
        return sum(weight.nbytes * (self._count(weight.module) - 1) for weight in weights)

    @property
    def param_bytes(self) -> int:
        parameters = [weight for weight in self.short.weights if not weight.is_buffer]
        return (self.short.step or self.short.totals).param_bytes + self._more_bytes(parameters)

    @property
    def fixed_bytes(self) -> int:
        """The bytes that no smaller batch and no checkpointing can take away."""
        step = self.short.step
        trained = step.grad_bytes + step.optimizer_bytes if step else 0
        return self.param_bytes + round(trained * self._growth)

    @property
    def operations(self) -> int:
        return sum(self._count(node["module"]) for node in self.short.nodes)

    @property
    def macs(self) -> int:
        return sum(node["macs"] * self._count(node["module"]) for node in self.short.nodes)

    @property
    def cache_bytes(self) -> int:
        short, total = self.short, 0
        for number, node in enumerate(short.nodes):
            if node["kind"] == "output" and node["is_cache"]:
                maker = short.nodes[max(short.graph.predecessors(number), default=number)]
                total += node["outputs"][0].nbytes * self._count(maker["module"])
        return total

    @property
    def peak_bytes(self) -> int:
        """The peak of the call or the step, with each block's events repeated."""
        short, events = self.short, self.short.events
        if events is None:
            return short.totals.param_bytes + short.buffer_bytes + self._more_bytes(short.weights)
        level = events.resident_bytes + self._more_bytes(short.weights)
        level += round(events.state_bytes * self._growth)
        for allocation, nbytes in events.changes[: events.spans[0][0]]:
            is_trained = events.unusual_kinds.get(allocation) in ("gradients", "temporaries")
            level += round(nbytes * self._growth) if is_trained else nbytes
        peak = level
        for stretch in stretches_of(events, self._segments):
            if stretch.segment is None:
                peak = max(peak, level + round(stretch.high * self._growth))
                continue
            count, net = self._repeats.get(self._segments[stretch.segment].block, 1), stretch.net
            peak = max(peak, level + stretch.high + max((count - 1) * net, 0))
            level += count * net
        return peak
