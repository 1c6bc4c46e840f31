"""A whole generation, from traces of a few of its steps.

A step's cost is linear in its context until a sliding window closes, and linear again after that.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import pairwise

from fxsum.dag.measurements import Measurements
from fxsum.dag.records import DecodingStep, Generation
from fxsum.simulate.fusion import work_of

_FLOAT32_BYTES = 4


def _work(step: Measurements) -> tuple[int, int, int]:
    return step.totals.macs, step.totals.flops, step.cache_bytes


def _corners(step_at: Callable[[int], Measurements], first: int, last: int) -> list[int]:
    """Return the contexts from `first` up to `last` between which the work is linear."""
    if last - first < 2:
        return [first, last]
    middle = (first + last) // 2
    rows = zip(*(_work(step_at(context)) for context in (first, middle, last)), strict=True)
    if all((b - a) * (last - first) == (c - a) * (middle - first) for a, b, c in rows):
        return [first, last]
    start, second, centre, end = (_work(step_at(at))[0] for at in (first, first + 1, middle, last))
    early = second - start
    if centre - start == early * (middle - first):
        late = Fraction(end - _work(step_at(last - 1))[0])
    else:
        late = Fraction(end - centre, last - middle)
    # A single window closes where the lines through the two ends meet.
    if early != late:
        meeting = first + int((end - start - late * (last - first)) / (early - late))
        middle = min(max(meeting, first + 1), last - 1)
    return _corners(step_at, first, middle)[:-1] + _corners(step_at, middle, last)


def shares(corners: list[int]) -> dict[int, Fraction]:
    """Return the weights with which values at the corners sum a function that is linear between."""
    weights = dict.fromkeys(corners, Fraction())
    for first, last in pairwise(corners):
        weights[first] += Fraction(last - first, 2)
        weights[last] += Fraction(last - first, 2)
    for end in corners[:1] + corners[-1:]:
        weights[end] += Fraction(1, 2)
    return weights


def with_generation(
    prefill: Measurements, measure_step: Callable[[int], Measurements], cached: int, batch: int
) -> Measurements:
    """Add the steps after a prefill. `measure_step` traces the one after that many tokens."""
    step_at, tokens = cache(measure_step), prefill.settings["generate"]
    contexts = _corners(step_at, cached, cached + tokens - 2) if tokens > 1 else []
    steps = {context: step_at(context) for context in contexts}
    weights = shares(contexts)
    macs = int(sum(weights[at] * step.totals.macs for at, step in steps.items()))
    flops = int(sum(weights[at] * step.totals.flops for at, step in steps.items()))
    # The float32 scores that chose the last token are alive during the next step.
    logits = prefill.outputs[0]["outputs"][0] if prefill.outputs else None
    scores = batch * logits.shape[-1] * _FLOAT32_BYTES if logits and logits.shape else 0
    peaks = [step.peak.total + scores for step in steps.values() if step.peak]
    sizes = {cached - 1: prefill.cache_bytes} | {at: step.cache_bytes for at, step in steps.items()}
    ending = sorted(sizes.items())[-2:]
    growth = (ending[-1][1] - ending[0][1]) // max(ending[-1][0] - ending[0][0], 1)
    assert prefill.peak is not None
    generation = Generation(
        macs, flops, ending[-1][1], max([prefill.peak.total, *peaks]), growth // batch
    )
    doubts = [note for step in steps.values() for note in step.notes if note.inexact]
    return replace(
        prefill,
        generation=generation,
        steps=tuple(DecodingStep(float(weights[at]), work_of(step)) for at, step in steps.items()),
        notes=tuple(dict.fromkeys([*prefill.notes, *doubts])),
    )
