"""Tries one call under many changes: quickly on a shortened model, and in full to confirm."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from fxsum.dag.measurements import Measurements
from fxsum.errors import TraceError
from fxsum.model.inputs import Arguments
from fxsum.model.shortening import Shortened, shortened
from fxsum.pipeline import Analyst, replica_of
from fxsum.plans.plan import Plan
from fxsum.report import Report, measurements_of
from fxsum.simulate.cluster.layouts import Replica
from fxsum.simulate.cluster.parts import blocks_of, lengthened, parts_of
from fxsum.simulate.memory import memory_needed
from fxsum.simulate.segments import Lengthened

Changes = dict[str, Any]  # to options and to sizes, such as "batch"


class Job(NamedTuple):
    model: Any
    arguments: Arguments | None
    plan: Plan


class Forecast(NamedTuple):
    """What a full trace is expected to give, or has given."""

    peak_bytes: int
    needed_bytes: int  # with what a GPU adds
    fixed_bytes: int  # that no smaller batch and no checkpointing can take away
    is_in_range: bool  # no look-up passes the end of a table


def _is_in_range(measurements: Measurements) -> bool:
    return all(note.code != "out-of-range" for note in measurements.notes)


def figures_of(report: Report) -> Forecast:
    whole = measurements_of(report)
    peak = whole.memory_bytes or whole.totals.param_bytes + whole.buffer_bytes
    return Forecast(
        peak, memory_needed(whole), Lengthened(whole, {}).fixed_bytes, _is_in_range(whole)
    )


class Trials:
    """`job_of` gives the model, the inputs and the plan under some changes."""

    def __init__(
        self, job_of: Callable[[Changes], Job], checks_large_indices: bool = False
    ) -> None:
        self._job_of, self._analyst = job_of, Analyst(checks_large_indices)
        self._shortened: dict[int, tuple[Any, Shortened | None]] = {}  # by the model's id
        self._is_shortening = True

    def report(self, changes: Changes) -> Report:
        """Trace the whole model."""
        return self._analyst.report(*self._job_of(changes))

    def _short(self, job: Job) -> Shortened | None:
        """Return the shortened model, or None if there is none that can stand in."""
        if not self._is_shortening or job.plan.generate:
            return None
        if id(job.model) not in self._shortened:
            self._shortened = {id(job.model): (job.model, shortened(job.model))}
        return self._shortened[id(job.model)][1]

    def lengthened(self, changes: Changes) -> Lengthened | None:
        """Return the whole model's figures as the shortened one gives them, if there is one."""
        job = self._job_of(changes)
        if job.plan.is_staged or (short := self._short(job)) is None:
            return None
        report = self._analyst.report(short.model, job.arguments, job.plan)
        return Lengthened(measurements_of(report), short.repeats)

    def replica(self, changes: Changes) -> Replica:
        """Return one replica's micro-batch, from the shortened model if that runs as expected."""
        model, arguments, plan = job = self._job_of(changes)
        if short := self._short(job):
            with suppress(TraceError):
                measured = self._analyst.replica(short.model, arguments, plan)
                if parts := lengthened(parts_of(measured, short.repeats), short.stand_ins):
                    return replica_of(model, measured, parts, plan)
        measured = self._analyst.replica(model, arguments, plan)
        self.stop_shortening()
        return replica_of(model, measured, parts_of(measured, blocks_of(measured)), plan)

    def forecast(self, changes: Changes) -> Forecast | None:
        """Return what the shortened model foretells of memory, if there is one."""
        if (whole := self.lengthened(changes)) is None:
            return None
        # The allocator's gaps come mostly from a few large tensors, which the short model has too.
        peak, short = whole.peak_bytes, whole.short
        needed = peak + memory_needed(short) - (short.memory_bytes or short.totals.param_bytes)
        return Forecast(peak, needed, whole.fixed_bytes, _is_in_range(whole.short))

    def stop_shortening(self) -> None:
        """Give up on the shortened model, as it has failed or misled."""
        self._is_shortening = False
