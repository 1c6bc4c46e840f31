"""Prices waste: applies a rule's change to a copy of the DAG, and measures that again."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from fxsum.checks.waste.registry import Edit, Waste, gpu_of, waste_in
from fxsum.dag.graph import with_attributes
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Advice
from fxsum.hardware.gpus import Gpu


def _saved_bytes(measurements: Measurements, edit: Edit) -> int:
    """Return how far the peak falls. A dropped parameter takes its gradient and state along."""
    saved, step, events = edit.dropped_param_bytes, measurements.step, measurements.events
    if step is not None and step.param_bytes:
        held = step.param_bytes + step.optimizer_bytes + (step.peak.gradients if step.peak else 0)
        saved = saved * held // max(measurements.totals.param_bytes, 1)
    if events is None or not edit.sizes:
        return saved
    scales: dict[int, tuple[int, int]] = {}
    changes = []
    for allocation, nbytes in events.changes:
        if allocation not in scales:
            _, _, phase, node = events.makers[allocation]
            is_own = nbytes > 0 and events.kinds[allocation] in ("activations", "temporaries")
            resize = edit.sizes.get(node) if is_own else None
            scales[allocation] = (resize(nbytes, phase), nbytes) if resize else (1, 1)
        new, old = scales[allocation]
        changes.append((allocation, nbytes * new // old))
    fall = events.peak_bytes - replace(events, changes=changes).peak_bytes
    if measurements.generation is not None:  # the events are its prefill's
        fall = fall if events.peak_bytes >= measurements.generation.peak_bytes else 0
    return saved + max(fall, 0)


def _seconds(measurements: Measurements, edit: Edit, gpu: Gpu) -> float:
    from fxsum.simulate.cluster.estimate import estimated_on_devices  # it imports NumPy

    changes: list[dict[str, Any]] = [{} for _ in measurements.nodes]
    for number, (forward, backward) in edit.kernels.items():
        changes[number] = {"kernels": tuple(forward), "backward_kernels": tuple(backward)}
    changed = replace(measurements, graph=with_attributes(measurements.graph, changes))
    estimate = estimated_on_devices(changed, gpu).estimate
    return (estimate and estimate.seconds) or 0.0


def advice_on(measurements: Measurements, gpu: Gpu | None) -> tuple[Advice, ...]:
    """Return the advice, ordered by the share of the time or of the peak that it saves."""
    groups: dict[tuple[str, str, str], list[Waste]] = defaultdict(list)
    gpu = gpu or gpu_of(measurements)
    for code, found in waste_in(measurements, gpu).items():
        for each in found:
            groups[code, measurements.nodes[each.node]["source"], each.message].append(each)
    seconds = _seconds(measurements, Edit(), gpu) if gpu and groups else 0.0
    advice = []
    for (code, source, message), group in groups.items():
        edit = Edit()
        for each in group:
            each.apply(edit)
        advice.append(
            Advice(
                code,
                measurements.nodes[group[0].node]["module"],
                source,
                message if len(group) == 1 else f"({len(group):,} alike) {message}",
                _saved_bytes(measurements, edit),
                max(seconds - _seconds(measurements, edit, gpu), 0.0) if gpu else 0.0,
            )
        )

    def share(each: Advice) -> float:
        peak = measurements.memory_bytes or 1
        return max(each.saved_bytes / peak, each.saved_seconds / (seconds or 1))

    return tuple(sorted(advice, key=share, reverse=True))
