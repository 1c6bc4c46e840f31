"""Changes the sizes and the lifetimes of the storages on a trace's timeline."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from fxsum.dag.events import Change
from fxsum.fake.storage import Timeline
from fxsum.shape_prop.record import Record
from fxsum.tracing.trace import Trace

_Value = TypeVar("_Value")


def made_in(trace: Trace, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yield the block and the bytes of each storage that a part of the timeline makes."""
    return (event for at, event in enumerate(trace.timeline[start:stop], start) if event[0] == at)


def spans_of(operation: Record) -> list[tuple[int, int]]:
    """Return the parts of the timeline in which an operation ran, forward and backward."""
    return [(operation.start, operation.stop), *((it.start, it.stop) for it in operation.backward)]


def ends_of(trace: Trace) -> dict[int, int]:
    """Return the position at which each storage is freed, for those that are."""
    return {block: at for at, (block, nbytes) in enumerate(trace.timeline) if nbytes < 0}


@dataclass
class Edits:
    """Changes to some blocks. A start or an end lies just before that position's event.

    A new block has a number past the timeline's end, and all three.
    """

    sizes: dict[int, int] = field(default_factory=dict)  # 0 leaves a block out
    starts: dict[int, int] = field(default_factory=dict)  # earlier than the block's own
    ends: dict[int, int] = field(default_factory=dict)


def _edited(events: Sequence[Change], edits: Edits) -> tuple[Timeline, list[int], dict[int, int]]:
    """Return the new timeline, the new place of each old position, and the blocks' new numbers."""
    made_at, freed_at = defaultdict(list), defaultdict(list)
    for block, position in edits.starts.items():
        made_at[position].append(block)
    for block, position in edits.ends.items():
        freed_at[max(position, edits.starts.get(block, block) + 1)].append(block)
    timeline: Timeline = []
    places: list[int] = []
    numbers: dict[int, int] = {}
    held: dict[int, int] = {}

    def make(block: int) -> None:
        nbytes = edits.sizes[block] if block in edits.sizes else events[block][1]
        if block not in numbers and (nbytes or block not in edits.sizes):
            numbers[block], held[block] = len(timeline), nbytes
            timeline.append((len(timeline), nbytes))

    def free(block: int) -> None:
        if block in held:
            timeline.append((numbers[block], -held.pop(block)))

    for at, (block, nbytes) in enumerate([*events, (-1, 0)]):
        for other in freed_at.get(at, ()):
            free(other)
        places.append(len(timeline))
        for other in made_at.get(at, ()):
            make(other)
        if block < 0:  # a weight that is dropped
            numbers[block] = block
            if nbytes:
                timeline.append((block, nbytes))
        elif block == at:
            make(block)
        elif nbytes < 0 and block not in edits.ends:
            free(block)
        elif nbytes > 0 and block in held and block not in edits.sizes:
            held[block] += nbytes
            timeline.append((numbers[block], nbytes))
    return timeline, places, numbers


def retimed(trace: Trace, edits: Edits) -> Trace:
    """Return a trace with an edited timeline. Its records are changed in place."""
    timeline, places, numbers = _edited(trace.timeline, edits)

    def kept(blocks: Iterable[int]) -> frozenset[int]:
        return frozenset(numbers[block] for block in blocks if block in numbers)

    def renumbered(kinds: Mapping[int, _Value]) -> dict[int, _Value]:
        return {numbers[block]: kind for block, kind in kinds.items() if block in numbers}

    for operation in trace.operations:
        operation.start, operation.stop = places[operation.start], places[operation.stop]
        operation.backward = [
            it._replace(start=places[it.start], stop=places[it.stop]) for it in operation.backward
        ]
    step = trace.step and trace.step._replace(
        gradients={
            weight: [it._replace(block=numbers.get(it.block, -1)) for it in gradients]
            for weight, gradients in trace.step.gradients.items()
        },
        gradient_blocks=kept(trace.step.gradient_blocks),
        recomputed_blocks=kept(trace.step.recomputed_blocks),
        state_blocks=kept(trace.step.state_blocks),
        updates=[(places[start], places[stop]) for start, stop in trace.step.updates],
    )
    return replace(
        trace,
        timeline=timeline,
        step=step,
        callers_blocks=renumbered(trace.callers_blocks),
        buffer_kinds=renumbered(trace.buffer_kinds),
    )
