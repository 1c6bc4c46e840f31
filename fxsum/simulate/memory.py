"""The GPU memory that a report's call, step or generation needs."""

from __future__ import annotations

import os
import re
from collections import Counter
from dataclasses import replace
from itertools import count
from math import ceil

from fxsum.dag.events import NO_NODE, Change, Events, Span
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Estimate, Generation
from fxsum.hardware.gpus import Gpu
from fxsum.simulate.replay import Replay

# CUDA's context, its loaded kernels and the workspaces of cuBLAS and cuDNN. This is assumed.
CONTEXT_BYTES = 768 * 2**20
_DECODING_STEPS = 8  # that stand for all of a generation's
_SETTINGS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def has_expandable_segments() -> bool:
    """Whether the environment turns that on. As in torch, the first variable that is set counts."""
    settings = next((os.environ[name] for name in _SETTINGS if name in os.environ), "")
    return re.search(r"\bexpandable_segments\s*:\s*True\b", settings) is not None


def _from_totals(measurements: Measurements) -> Events:
    """Stand in for events that a report lacks: all beyond the weights and the state is one."""
    step = measurements.step
    resident = (step or measurements.totals).param_bytes + measurements.buffer_bytes
    peak, state = measurements.memory_bytes or resident, step.optimizer_bytes if step else 0
    resident = min(resident, peak - state)
    return Events([(0, peak - state - resident)], [(0, 1, "forward", NO_NODE)], {}, resident, state)


def _with_decoding(events: Events, measurements: Measurements, generation: Generation) -> Events:
    """Add a few steps to a prefill, each of which copies the cache's tensors into longer ones."""
    held = Counter[int]()
    for allocation, nbytes in events.changes:
        held[allocation] += nbytes
    changes: list[Change] = [(it, -nbytes) for it, nbytes in held.items() if nbytes > 0]
    level = events.resident_bytes + sum(min(nbytes, 0) for nbytes in held.values())
    first = [node["outputs"][0].nbytes for node in measurements.outputs if node["is_cache"]]
    growth = generation.cache_bytes / (sum(first) or 1) - 1
    numbers = count(max(held, default=0) + 1)
    steps = min(_DECODING_STEPS, measurements.settings["generate"] - 1)
    cache = [(next(numbers), nbytes) for nbytes in first]
    changes += cache
    for step in range(1, steps + 1):
        for at, (allocation, nbytes) in enumerate(cache):
            cache[at] = next(numbers), ceil(first[at] * (1 + growth * step / steps))
            changes += cache[at], (allocation, -nbytes)
    if generation.peak_bytes > events.peak_bytes:
        rest = generation.peak_bytes - level - sum(nbytes for _, nbytes in cache)
        changes.append((next(numbers), max(rest, 0)))
    start = len(events.changes)
    spans: list[Span] = [*events.spans, (start, start + len(changes), "forward", NO_NODE)]
    return replace(events, changes=[*events.changes, *changes], spans=spans)


def whole_events(measurements: Measurements) -> Events:
    """Return the events of the whole call, step or generation."""
    events, generation = measurements.events, measurements.generation
    if events is None:
        return _from_totals(measurements)
    return events if generation is None else _with_decoding(events, measurements, generation)


def replay_of(measurements: Measurements, events: Events) -> Replay:
    """Return the run of some events with a report's weights."""
    weights = measurements.weights
    trained = [weight.nbytes for weight in weights if weight.trainable]
    return Replay(events, [weight.nbytes for weight in weights], trained)


def fit_on(measurements: Measurements, gpu: Gpu) -> Estimate:
    """Return an estimate of memory alone."""
    is_expandable = has_expandable_segments()
    reserved, least = replay_of(measurements, whole_events(measurements)).footprint(is_expandable)
    needed, usable = least + CONTEXT_BYTES, gpu.memory_bytes
    estimate = Estimate(gpu.name, needed, usable, needed <= usable)
    return replace(estimate, reserved_bytes=reserved, expandable_segments=is_expandable)


def memory_needed(measurements: Measurements) -> int:
    """Return the least GPU memory in which the call runs; with no call, that of the weights."""
    if measurements.estimate is not None:  # the figure is the same for every GPU
        return measurements.estimate.memory_bytes
    replay = replay_of(measurements, whole_events(measurements))
    return replay.footprint(has_expandable_segments()).least_bytes + CONTEXT_BYTES
