"""The memory of a training step: what is alive at each moment, by kind."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, groupby
from math import ceil
from operator import attrgetter
from typing import NamedTuple

from fxsum.dag.records import STEP_KINDS, Phase, StepPeak, Training
from fxsum.memory.peak import resident_bytes
from fxsum.plans import Settings
from fxsum.tracing.trace import Step, Trace
from fxsum.what_if.weights import share_of

_PROFILE_POINTS = 600
_WEIGHTS, _GRADIENTS, _STATE, _ACTIVATIONS, _TEMPORARIES = range(len(STEP_KINDS))
_KINDS = {"buffers": _WEIGHTS} | {kind: number for number, kind in enumerate(STEP_KINDS)}


class _Stretch(NamedTuple):
    """The events of the timeline during which one operation ran."""

    start: int
    stop: int
    phase: Phase
    module: str


def _stretches(trace: Trace, step: Step) -> list[_Stretch]:
    """List the recorded parts of the timeline in order."""
    found = [_Stretch(start, stop, "optimizer", "") for start, stop in step.updates]
    for operation in trace.operations:
        found += [
            _Stretch(part.start, part.stop, "backward", operation.module)
            for part in operation.backward
        ]
    if step.fused_bytes[0] and not step.updates:  # a fused optimizer allocates nothing
        found.append(_Stretch(len(trace.timeline), len(trace.timeline), "optimizer", ""))
    first_backward = min((start for start, *_ in found), default=len(trace.timeline))
    for start, operation in zip(trace.starts, trace.operations, strict=True):
        # A step function's own work between its backward pass and its optimizer, such as clipping.
        is_late = operation.start > first_backward and not (operation.call or operation.backward)
        phase: Phase = "optimizer" if is_late else "forward"
        found.append(_Stretch(start, operation.stop, phase, operation.module))
    return sorted(found, key=lambda stretch: stretch[:2])


def _highs(trace: Trace, step: Step, weights: int, shed: dict[int, int]) -> Iterator[StepPeak]:
    """Yield the high point of each stretch. `shed` is what other devices take of a gradient."""
    timeline, alive, position = trace.timeline, [0] * len(STEP_KINDS), 0
    kinds = dict.fromkeys(step.recomputed_blocks, _ACTIVATIONS)
    kinds |= dict.fromkeys(step.gradient_blocks, _GRADIENTS)
    kinds |= {block: _KINDS[kind] for block, kind in trace.buffer_kinds.items()}
    kinds |= dict.fromkeys(step.state_blocks, _STATE)  # which counts throughout, in `state_bytes`
    leaving: list[int] = []

    def advance(stop: int, new_kind: int) -> list[int]:
        nonlocal position
        high, rise, most = alive.copy(), 0, 0
        for block, nbytes in timeline[position:stop]:
            kind = kinds.setdefault(block, new_kind)
            if kind == _STATE:
                continue
            if block in shed and nbytes > 0:
                leaving.append(block)
            elif block in shed and block not in leaving:
                nbytes += shed[block]
            alive[kind] += nbytes
            rise += nbytes
            if rise > most:
                high, most = alive.copy(), rise
        position = max(position, stop)
        while leaving:
            alive[_GRADIENTS] -= shed[leaving.pop()]
        return high

    for start, stop, phase, module in _stretches(trace, step) or [_Stretch(0, 0, "forward", "")]:
        new_kind = _ACTIVATIONS if phase == "forward" else _TEMPORARIES
        advance(start, new_kind)
        gathered, gradients, _, *passing = advance(stop, new_kind)
        yield StepPeak(phase, module, weights + gathered, gradients, step.state_bytes, *passing)


def _thinned(highs: list[StepPeak]) -> Iterator[StepPeak]:
    """Keep the highest of every few in a phase, so that a chart of them still has the peak."""
    width = ceil(len(highs) / _PROFILE_POINTS)
    for _, group in groupby(enumerate(highs), lambda item: (item[0] // width, item[1].phase)):
        yield max((high for _, high in group), key=attrgetter("total"))


def step_memory(
    trace: Trace, step: Step, settings: Settings
) -> tuple[Training, tuple[StepPeak, ...]]:
    """Work out one device's bytes in a training step, and their profile over time."""
    param_bytes, buffer_bytes = resident_bytes(trace)
    splits = settings["devices"] if settings["sharding"] == "zero2" else 1
    gradients = list(chain.from_iterable(step.gradients.values()))
    kept = [share_of(gradient.nbytes, gradient.shape, splits) for gradient in gradients]
    shed = {
        gradient.block: gradient.nbytes - share
        for gradient, share in zip(gradients, kept, strict=True)
        if share < gradient.nbytes
    }
    highs = list(_highs(trace, step, param_bytes + buffer_bytes, shed))
    profile = tuple(_thinned(highs))
    peak = max(profile, key=attrgetter("total"))
    training = Training(
        0, 0, 0, param_bytes, sum(kept), step.state_bytes, peak.total, peak, step.loss
    )
    return training, profile
