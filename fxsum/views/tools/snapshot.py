"""A memory snapshot as `torch.cuda.memory._snapshot` gives one, for pytorch.org/memory_viz."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from fxsum.dag.events import NO_NODE
from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError
from fxsum.simulate.allocator import Allocator, ExpandableAllocator
from fxsum.simulate.memory import has_expandable_segments, replay_of, whole_events

_Frames = list[dict[str, Any]]  # the innermost first


class _Tensor(NamedTuple):
    nbytes: int
    kind: str
    frames: _Frames


def _frame(name: str, source: str = "") -> dict[str, Any]:
    file, _, line = source.rpartition(":")
    return {"name": name, "filename": file, "line": int(line) if line.isdigit() else 0}


def _frames(measurements: Measurements, phase: str, number: int) -> _Frames:
    """Return an operation, the module calls around it and its phase, each with its source line."""
    if number == NO_NODE:
        return [_frame(phase)]
    node = measurements.nodes[number]
    frames, at = [_frame(node["name"], node["source"])], node["call"]
    while at:
        call = measurements.calls[at]
        frames.append(_frame(call.module, call.source))
        at = call.parent
    return [*frames, _frame(phase)]


def _blocks(allocator: Allocator, span: range, tensors: dict[int, _Tensor]) -> Iterator[Any]:
    """Yield the blocks of the segment at a span of addresses."""
    address = span.start
    while address < span.stop:
        tensor = tensors.get(address)
        size = allocator.blocks.get(address) or allocator.free_blocks.get(address)
        size = size or span.stop - address  # the free end of an expandable segment
        yield {
            "address": address,
            "size": size,
            "requested_size": tensor.nbytes if tensor else 0,
            "state": "active_allocated" if tensor else "inactive",
            "frames": tensor.frames if tensor else [],
            "category": tensor.kind if tensor else "",
        }
        address += size


def _segments(allocator: Allocator, tensors: dict[int, _Tensor]) -> Iterator[dict[str, Any]]:
    for start, size in sorted(allocator.segments.items()):
        blocks = list(_blocks(allocator, range(start, start + size), tensors))
        in_use = sum(block["size"] for block in blocks if block["requested_size"])
        yield {
            "device": 0,
            "address": start,
            "total_size": size,
            "allocated_size": in_use,
            "active_size": in_use,
            "requested_size": sum(block["requested_size"] for block in blocks),
            "stream": 0,
            "segment_type": "small" if allocator.is_small(start) else "large",
            "segment_pool_id": (0, 0),
            "is_expandable": isinstance(allocator, ExpandableAllocator),
            "frames": [],
            "blocks": blocks,
        }


def snapshot_of(measurements: Measurements) -> bytes:
    """Return the pickle of the last step of a run that has settled, and of the state at its end."""
    if measurements.events is None:
        raise FxsumError(
            "A memory snapshot needs the allocations of a call. This report has no input, or is "
            "from fxsum 0.2 or earlier. Analyse the model with an input."
        )
    events, estimate = whole_events(measurements), measurements.estimate
    is_expandable = estimate.expandable_segments if estimate else has_expandable_segments()
    allocator = ExpandableAllocator() if is_expandable else Allocator()
    replay, frames_of = replay_of(measurements, events), cache(partial(_frames, measurements))
    replay.settle(allocator)
    tensors = {
        address: _Tensor(nbytes, kind, [_frame(kind)])
        for address, (nbytes, kind) in replay.lasting.items()
    }
    addresses: dict[int, int] = {}
    entries = []
    for _, slot, nbytes in replay.requests:
        if nbytes:
            address = addresses[slot] = allocator.allocate(nbytes)
            frames = frames_of(*events.makers[slot][2:])
            tensor = tensors[address] = _Tensor(nbytes, events.kinds[slot], frames)
        else:
            allocator.free(address := addresses[slot])
            tensor = tensors.pop(address)
        entry = {"addr": address, "size": tensor.nbytes, "stream": 0, "frames": tensor.frames}
        for action in ("alloc",) if nbytes else ("free_requested", "free_completed"):
            entries.append({"action": action, "category": tensor.kind, **entry})
    segments = list(_segments(allocator, tensors))
    return pickle.dumps({"segments": segments, "device_traces": [entries]}, protocol=4)
