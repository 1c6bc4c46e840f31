"""Every allocation and free of a call or a step, and the bytes that are alive because of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from math import ceil
from operator import attrgetter, itemgetter
from typing import Literal, TypeAlias

from fxsum.dag.records import STEP_KINDS, Phase, StepPeak

Kind = Literal["weights", "buffers", "inputs", "cache", "gradients", "activations", "temporaries"]
# An allocation's id, and the bytes that it gains or loses. Its first change makes it, unless it is
# a weight that `forward` drops.
Change: TypeAlias = tuple[int, int]
# The changes from a start up to a stop, their phase, and the node that ran then or `NO_NODE`.
Span: TypeAlias = tuple[int, int, Phase, int]
NO_NODE = -1

_PROFILE_POINTS = 600
_COLUMNS = {kind: column for column, kind in enumerate(STEP_KINDS)}
_COLUMNS |= {"buffers": _COLUMNS["weights"]}
_COLUMNS |= dict.fromkeys(("inputs", "cache"), _COLUMNS["activations"])


def usual_kind(phase: Phase) -> Kind:
    return "activations" if phase == "forward" else "temporaries"


@dataclass(frozen=True, eq=False)
class Events:
    """The changes of one device's memory in order. Those between two spans belong to no node."""

    changes: Sequence[Change]
    spans: Sequence[Span]
    unusual_kinds: Mapping[int, Kind]  # any other allocation has the `usual_kind` of its phase
    resident_bytes: int  # of weights, buffers and constants, which are there from the start
    state_bytes: int = 0  # of the optimizer, which is there throughout

    @cached_property
    def makers(self) -> dict[int, Span]:
        """For each allocation, the span in which or just before which it was made."""
        found: dict[int, Span] = {}
        position = 0
        for span in self.spans:
            for allocation, _ in self.changes[position : span[1]]:
                found.setdefault(allocation, span)
            position = max(position, span[1])
        return found

    @cached_property
    def kinds(self) -> dict[int, Kind]:
        """The kind of each allocation."""
        stated = self.unusual_kinds
        return {key: stated.get(key) or usual_kind(span[2]) for key, span in self.makers.items()}

    @cached_property
    def peak_bytes(self) -> int:
        """The most bytes that are alive during any span."""
        levels = list(accumulate(map(itemgetter(1), self.changes), initial=0))
        highs = (max(levels[start : stop + 1]) for start, stop, _, _ in self.spans)
        return self.resident_bytes + self.state_bytes + max(highs, default=0)

    def highs(self, module_of: Callable[[int], str]) -> Iterator[StepPeak]:
        """Yield the bytes of each kind at the high point of each span."""
        columns = {allocation: _COLUMNS[kind] for allocation, kind in self.kinds.items()}
        alive, position = [self.resident_bytes, 0, self.state_bytes, 0, 0], 0
        for start, stop, phase, node in self.spans:
            for allocation, nbytes in self.changes[position:start]:
                alive[columns[allocation]] += nbytes
            high, rise, most = alive.copy(), 0, 0
            for allocation, nbytes in self.changes[max(start, position) : stop]:
                alive[columns[allocation]] += nbytes
                rise += nbytes
                if rise > most:
                    high, most = alive.copy(), rise
            position = max(position, stop)
            module = "" if node == NO_NODE else module_of(node)
            yield StepPeak(phase, module, *high)

    def profile(self, module_of: Callable[[int], str]) -> tuple[StepPeak, ...]:
        """Return the highest of every few `highs` in a phase, so that a chart has the peak."""
        width = ceil(len(self.spans) / _PROFILE_POINTS)
        numbered = enumerate(self.highs(module_of))
        groups = groupby(numbered, lambda item: (item[0] // width, item[1].phase))
        return tuple(max(map(itemgetter(1), group), key=attrgetter("total")) for _, group in groups)
