"""The memory of a training step: what is alive at each moment, by kind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from math import ceil
from typing import NamedTuple

from torch import nn

from fxsum.dag.records import Phase, StepPeak, Training, Weight
from fxsum.memory.peak import resident_bytes
from fxsum.options import Settings
from fxsum.tracing.trace import Step, Trace

_PROFILE_POINTS = 600
_GRADIENTS, _STATE, _ACTIVATIONS, _TEMPORARIES = range(4)


class _Stretch(NamedTuple):
    """The events of the timeline during which one operation ran."""

    start: int
    stop: int
    phase: Phase
    module: str


def _share(nbytes: int, shape: tuple[int, ...], devices: int) -> int:
    """Return the first device's share: whole rows, as FSDP2 splits the first dimension."""
    rows = shape[0] if shape else 1
    return nbytes * ceil(rows / devices) // rows if rows else 0


def _gathered_bytes(trace: Trace, weights: Iterable[Weight]) -> int:
    """Count what FSDP holds whole at once. Each block of a stack is a unit, and so is the rest."""
    containers = nn.ModuleList | nn.Sequential
    stacks = {name for name, kind in trace.classes.items() if issubclass(kind, containers)}
    units: Counter[str | None] = Counter()
    for weight in weights:
        parts = weight.module.split(".")
        depths = (n for n in range(len(parts)) if weight.module and ".".join(parts[:n]) in stacks)
        depth = next(depths, None)
        units[None if depth is None else ".".join(parts[: depth + 1])] += weight.nbytes
    outside = units.pop(None, 0)
    # The block that runs, and the next one, which is fetched meanwhile.
    return outside + sum(nbytes for _, nbytes in units.most_common(2))


def _stretches(trace: Trace, step: Step) -> list[_Stretch]:
    """List the recorded parts of the timeline in order."""
    found = [_Stretch(start, stop, "optimizer", "") for start, stop in step.updates]
    for operation in trace.operations:
        found += [
            _Stretch(part.start, part.stop, "backward", operation.module)
            for part in operation.backward
        ]
    first_backward = min((start for start, *_ in found), default=len(trace.timeline))
    for operation in trace.operations:
        # A step function's own work between its backward pass and its optimizer, such as clipping.
        is_late = operation.start > first_backward and not (operation.call or operation.backward)
        phase: Phase = "optimizer" if is_late else "forward"
        found.append(_Stretch(operation.start, operation.stop, phase, operation.module))
    return sorted(found, key=lambda stretch: stretch[:2])


def _highs(trace: Trace, step: Step, weights: int, shed: dict[int, int]) -> Iterator[StepPeak]:
    """Yield the high point of each stretch. `shed` is what other devices take of a gradient."""
    timeline, alive, position = trace.timeline, [0, 0, 0, 0], 0
    kinds = dict.fromkeys(step.recomputed_blocks, _ACTIVATIONS)
    kinds |= dict.fromkeys(step.gradient_blocks, _GRADIENTS)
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
        gradients, _, activations, temporaries = advance(stop, new_kind)
        yield StepPeak(
            phase, module, weights, gradients, step.state_bytes, activations, temporaries
        )


def _thinned(highs: list[StepPeak], totals: list[int]) -> tuple[StepPeak, ...]:
    """Keep the highest of every few, so that a chart of them still has the peak."""
    width = ceil(len(highs) / _PROFILE_POINTS)
    groups = (range(at, min(at + width, len(highs))) for at in range(0, len(highs), width))
    return tuple(highs[max(group, key=totals.__getitem__)] for group in groups)


def step_memory(
    trace: Trace, step: Step, settings: Settings
) -> tuple[Training, tuple[StepPeak, ...]]:
    """Work out one device's bytes in a training step, and their profile over time."""
    devices, sharding = settings["devices"], settings["sharding"]
    weights = [weight for weight in trace.weights.values() if not weight.is_buffer]
    splits = devices if sharding == "fsdp" else 1
    param_bytes = sum(_share(weight.nbytes, weight.shape, splits) for weight in weights)
    gathered = _gathered_bytes(trace, weights) if splits > 1 else 0
    splits = devices if sharding in ("zero2", "fsdp") else 1
    gradients = step.gradients.values()
    kept = [_share(gradient.nbytes, gradient.shape, splits) for gradient in gradients]
    shed = {
        gradient.block: gradient.nbytes - share
        for gradient, share in zip(gradients, kept, strict=True)
        if share < gradient.nbytes
    }
    highs = list(_highs(trace, step, param_bytes + gathered + resident_bytes(trace)[1], shed))
    totals = [high.total for high in highs]
    peak = highs[totals.index(max(totals))]
    training = Training(
        0, 0, 0, param_bytes, sum(kept), step.state_bytes, peak.total, peak, step.loss
    )
    return training, _thinned(highs, totals)
