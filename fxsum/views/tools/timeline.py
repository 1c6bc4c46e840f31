"""The estimated timeline in Chrome's trace event format, for ui.perfetto.dev."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fxsum.dag.events import NO_NODE
from fxsum.dag.kernels import Kernel
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import STEP_KINDS, Estimate, StepPeak
from fxsum.errors import FxsumError, named

_NANOSECONDS = 1e9  # times are whole ones, so that a slice ends exactly where the next begins


def _roofline(kernels: Iterable[Kernel], estimate: Estimate) -> float:
    rate, bandwidth = 1e12 * (estimate.peak_tflops or 1), 1e9 * (estimate.bandwidth_gb_s or 1)
    return sum(
        max(2 * kernel.macs / rate, (kernel.read_bytes + kernel.written_bytes) / bandwidth)
        for kernel in kernels
    )


def _durations(measurements: Measurements, estimate: Estimate) -> list[list[float]]:
    """Split each node's seconds by its kernels: one forward pass, one backward pass, its update."""
    repeats = measurements.settings["accumulation"]
    updating = sum(count * _roofline([kernel], estimate) for kernel, count in measurements.update)
    each_weight = updating / (measurements.totals.trainable_params or 1)
    durations = []
    for node in measurements.nodes:
        passes = [_roofline(it, estimate) for it in (node["kernels"], node["backward_kernels"])]
        update = each_weight * node["trainable_params"]
        if whole := repeats * sum(passes) + update:
            durations.append([node["seconds"] * part / whole for part in (*passes, update)])
        else:  # it only keeps the GPU waiting for Python
            durations.append([node["seconds"] / repeats, 0, 0])
    return durations


class _Track:
    """Slices one after another, and the memory during each."""

    def __init__(self, measurements: Measurements) -> None:
        self.entries: list[dict[str, Any]] = []
        self._measurements, self._seconds = measurements, 0.0
        self._highs: dict[tuple[str, int], StepPeak] = {}
        if events := measurements.events:
            pairs = zip(events.spans, events.highs(str), strict=True)
            self._highs = {it[2:]: high for it, high in sorted(pairs, key=lambda it: it[1].total)}

    @property
    def _now(self) -> int:
        return round(self._seconds * _NANOSECONDS)

    def _slice(self, name: str, category: str, start: int, stop: int, **details: object) -> None:
        if start < stop:
            times = {"ts": start / 1000, "dur": (stop - start) / 1000}
            place = {"ph": "X", "pid": 0, "tid": 0}
            self.entries.append({"name": name, "cat": category, **place, **times, "args": details})

    def _note_memory(self, phase: str, number: int) -> None:
        if high := self._highs.get((phase, number)):
            sizes = {kind: getattr(high, kind) for kind in STEP_KINDS}
            counter = {"name": "bytes of", "ph": "C", "pid": 0, "ts": self._now / 1000}
            self.entries.append(counter | {"args": sizes})

    def add_stretch(self, name: str, seconds: float) -> None:
        """Add a phase that is not broken down."""
        start = self._now
        self._note_memory(name, NO_NODE)
        self._seconds += seconds
        self._slice(name, "phase", start, self._now)

    def add_pass(self, phase: str, order: Iterable[int], seconds: Sequence[float]) -> None:
        """Add a pass over the nodes, with its module calls and its operations nested in it."""
        nodes, start = self._measurements.nodes, self._now
        times: dict[int, tuple[int, int]] = {}
        for number in order:
            before = self._now
            self._note_memory(phase, number)
            self._seconds += seconds[number]
            times[number] = before, self._now
        self._slice(phase, "phase", start, self._now)
        for call in self._measurements.calls[1:]:
            if call.start < call.stop:
                ends = (*times[call.start], *times[call.stop - 1])
                self._slice(call.module, "module", min(ends), max(ends), source=call.source)
        for number, (begin, end) in times.items():
            node = nodes[number]
            details = {"source": node["source"], "outputs": ", ".join(map(str, node["outputs"]))}
            self._slice(node["name"], "operation", begin, end, **details, bound=node["bound"])


def _names(measurements: Measurements, estimate: Estimate) -> Iterator[dict[str, Any]]:
    for what, name in ("process", measurements.name), ("thread", f"{estimate.gpu}, estimated"):
        yield {"name": f"{what}_name", "ph": "M", "pid": 0, "tid": 0, "args": {"name": name}}


def timeline_of(measurements: Measurements) -> str:
    """Return the json of a call's or a step's slices, which add up to the estimate's seconds."""
    estimate = measurements.estimate
    if estimate is None or estimate.seconds is None:
        raise FxsumError(
            "A timeline needs an input and a GPU. Pass one such as " + named("gpu", '"h100"') + ".",
            option="gpu",
        )
    forward, backward, update = zip(*_durations(measurements, estimate), strict=True)
    track, numbers = _Track(measurements), range(len(measurements.nodes))
    earlier = measurements.settings["accumulation"] - 1
    track.add_stretch("earlier micro-batches", earlier * (sum(forward) + sum(backward)))
    track.add_pass("forward", numbers, forward)
    if measurements.step is not None:
        track.add_pass("backward", reversed(numbers), backward)
        track.add_stretch("optimizer", sum(update))
    if estimate.first_token_seconds is not None:
        track.add_stretch("decoding", estimate.seconds - estimate.first_token_seconds)
    entries = [*_names(measurements, estimate), *track.entries]
    return json.dumps({"displayTimeUnit": "ms", "traceEvents": entries}, separators=(",", ":"))
