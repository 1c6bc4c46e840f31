"""Runs a call's or a step's events through the allocator, again and again as a real run does."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from fxsum.dag.events import Change, Events
from fxsum.simulate.allocator import Allocator, ExpandableAllocator

_MOST_LIMITS = 4  # that are tried
_STATE_STEP = 64  # an optimizer's tensors are whole 64ths of their weights, so that they stay round


# The position of a change among the events, its allocation, and that one's bytes; 0 frees it.
Request: TypeAlias = tuple[int, int, int]


class Footprint(NamedTuple):
    """What the allocator takes from CUDA."""

    reserved_bytes: int  # with room to spare
    least_bytes: int  # the least that it gets by with, as it gives unused memory back


def _summing_to(sizes: Sequence[int], total: int) -> list[int]:
    """Keep as many of some sizes as a total has room for, and add the rest of it as one more."""
    kept = []
    for size in sizes:
        if size <= total:
            kept.append(size)
            total -= size
    return [size for size in (*kept, total) if size > 0]


def _state_sizes(total: int, trained: Sequence[int]) -> list[int]:
    """Split an optimizer's state into up to three tensors for each trained weight."""
    whole = sum(trained) or 1
    count = min(max(round(total / whole), 1), 3)
    steps = _STATE_STEP * total // (count * whole)
    return _summing_to([it * steps // _STATE_STEP for it in trained for _ in range(count)], total)


def _requests(changes: Sequence[Change]) -> tuple[list[Request], list[Request], int, int]:
    """Return a step's requests, the frees of what it leaves, its peak's end and its dropped bytes.

    A weight that the step drops is allocated before it. A storage that changes its size moves.
    """
    requests: list[Request] = []
    dropped: list[Request] = []
    held: dict[int, int] = {}
    level = most = peak = 0
    for at, (slot, nbytes) in enumerate(changes):
        if old := held.pop(slot, 0):
            requests.append((at, slot, 0))
        elif nbytes < 0:
            dropped.append((-1, slot, -nbytes))
            requests.append((at, slot, 0))
        if old + nbytes > 0:
            held[slot] = old + nbytes
            requests.append((at, slot, old + nbytes))
        level += nbytes
        if level > most:
            most, peak = level, len(requests)
    left = [(len(changes), slot, 0) for slot in held]
    return dropped + requests, left, len(dropped) + peak, sum(it[2] for it in dropped)


class Replay:
    """A run: the weights are loaded, and the same step repeats until the allocator settles.

    `resident` has the size of each weight and buffer, and `trained` of those that an optimizer
    keeps state for. Both are made to agree with the totals in `events`.
    """

    def __init__(self, events: Events, resident: Sequence[int], trained: Sequence[int] = ()):
        self.requests, self._left, self._peak, dropped = _requests(events.changes)
        self._weights = _summing_to(resident, events.resident_bytes - dropped)
        self._state = _state_sizes(events.state_bytes, trained)
        updates = (start for start, _, phase, _ in events.spans if phase == "optimizer")
        self._update = bisect_left(self.requests, (next(updates, len(events.changes)),))
        self._addresses: dict[int, int] = {}
        # The size and the kind of each weight and of each tensor of the state, by its address.
        self.lasting: dict[int, tuple[int, str]] = {}

    def _serve(self, allocator: Allocator, requests: Iterable[Request]) -> None:
        allocate, free, addresses = allocator.allocate, allocator.free, self._addresses
        for _, slot, nbytes in requests:
            if nbytes:
                addresses[slot] = allocate(nbytes)
            else:
                free(addresses[slot])

    def _start(self, allocator: Allocator) -> None:
        """Load the weights and run the first step, whose update makes the optimizer's state."""
        self.lasting = {allocator.allocate(size): (size, "weights") for size in self._weights}
        self._serve(allocator, self.requests[: self._update])
        self.lasting |= {allocator.allocate(it): (it, "optimizer_state") for it in self._state}
        self._serve(allocator, self.requests[self._update :] + self._left)

    def settle(self, allocator: Allocator) -> None:
        """Run steps until one needs nothing more from CUDA, as no later one will then."""
        self._start(allocator)
        reserved = -1
        while reserved < allocator.reserved_bytes:
            reserved = allocator.reserved_bytes
            self._serve(allocator, self.requests + self._left)

    def _least_bytes(self, reserved: int) -> int:
        """Raise a limit until two steps pass under it. More room can mean more fragments."""
        limit = 0
        for _ in range(_MOST_LIMITS):
            allocator = Allocator(limit)
            self._start(allocator)
            self._serve(allocator, self.requests)
            has_passed, limit = allocator.limit == limit, int(allocator.limit)
            if has_passed or limit >= reserved:
                break
        return min(limit, reserved)

    def footprint(self, is_expandable: bool = False) -> Footprint:
        """Return what a run takes from CUDA, with torch's `expandable_segments` on or off."""
        allocator = ExpandableAllocator() if is_expandable else Allocator()
        self.settle(allocator)
        if isinstance(allocator, ExpandableAllocator):
            self._serve(allocator, self.requests[: self._peak])
            return Footprint(allocator.reserved_bytes, allocator.pinned_bytes)
        return Footprint(allocator.reserved_bytes, self._least_bytes(allocator.reserved_bytes))
