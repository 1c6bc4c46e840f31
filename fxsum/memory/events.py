"""Turns a trace's timeline into the events that a report keeps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count, repeat
from operator import attrgetter, itemgetter

from fxsum.dag.events import NO_NODE, Change, Events, Kind, Span
from fxsum.dag.records import Phase
from fxsum.tracing.trace import Step, Trace


def _step_spans(trace: Trace, step: Step) -> list[Span]:
    """List the recorded parts of a training step's timeline in order."""
    spans: list[Span] = [(start, stop, "optimizer", NO_NODE) for start, stop in step.updates]
    for operation in trace.operations:
        spans += [(it.start, it.stop, "backward", operation.number) for it in operation.backward]
    end = len(trace.timeline)
    if step.fused_bytes[0] and not step.updates:  # a fused optimizer allocates nothing
        spans.append((end, end, "optimizer", NO_NODE))
    first_backward = min(map(itemgetter(0), spans), default=end)
    for start, operation in zip(trace.starts, trace.operations, strict=True):
        # A step function's own work between its backward pass and its optimizer, such as clipping.
        is_late = operation.start > first_backward and not (operation.call or operation.backward)
        phase: Phase = "optimizer" if is_late else "forward"
        spans.append((start, operation.stop, phase, operation.number))
    return sorted(spans, key=itemgetter(0, 1)) or [(0, 0, "forward", NO_NODE)]


def _net(changes: Sequence[Change]) -> Sequence[Change]:
    """Leave out the allocations that are both made and freed among some changes."""
    if len(changes) < 2:
        return changes
    sums = Counter[int]()
    for allocation, nbytes in changes:
        sums[allocation] += nbytes
    return [change for change in sums.items() if change[1]]


def _recorded(
    timeline: Sequence[Change], spans: list[Span], state: frozenset[int], shed: Mapping[int, int]
) -> tuple[list[Change], list[Span]]:
    """Leave out the optimizer's state, and what came and went in calls that were not recorded.

    `shed` is what other devices take of a gradient, as soon as the operator that made it ends.
    """
    changes: list[Change] = []
    moved: list[Span] = []
    sizes = Counter[int]()  # of the gradients that are shed
    position = 0

    def add(part: Sequence[Change]) -> int:
        made = []
        for allocation, nbytes in part:
            if allocation in shed:
                nbytes = max(nbytes, -sizes[allocation])
                sizes[allocation] += nbytes
                made.append(allocation)
            if allocation not in state:
                changes.append((allocation, nbytes))
        stop = len(changes)
        for allocation in made:
            if sizes[allocation] > shed[allocation]:
                sizes[allocation] -= shed[allocation]
                changes.append((allocation, -shed[allocation]))
        return stop

    for start, stop, phase, node in spans:
        if position < start:
            add(_net(timeline[position:start]))
        moved.append((len(changes), add(timeline[max(start, position) : stop]), phase, node))
        position = max(position, stop)
    return changes[: moved[-1][1]], moved


def call_events(trace: Trace, resident_bytes: int) -> Events:
    """Return the events of a call with no backward pass."""
    stops = map(attrgetter("stop"), trace.operations)
    spans: list[Span] = list(zip(trace.starts, stops, repeat("forward"), count(len(trace.inputs))))
    spans = spans or [(len(trace.timeline), len(trace.timeline), "forward", NO_NODE)]
    changes = trace.timeline[: spans[-1][1]]
    if any(nbytes < 0 for _, nbytes in changes[: spans[0][0]]):  # an earlier call has run
        changes, spans = _recorded(changes, spans, frozenset(), {})
    return Events(changes, spans, {**trace.buffer_kinds, **trace.callers_blocks}, resident_bytes)


def step_events(trace: Trace, step: Step, resident_bytes: int, shed: Mapping[int, int]) -> Events:
    """Return the events of a training step."""
    kinds: dict[int, Kind] = dict(trace.callers_blocks)
    kinds |= dict.fromkeys(step.recomputed_blocks, "activations")
    kinds |= dict.fromkeys(step.gradient_blocks, "gradients")
    kinds |= trace.buffer_kinds
    changes, spans = _recorded(trace.timeline, _step_spans(trace, step), step.state_blocks, shed)
    return Events(changes, spans, kinds, resident_bytes, step.state_bytes)
