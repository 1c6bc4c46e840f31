"""The time of a step on many devices, and what it goes to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from fxsum.dag.kernels import Collective, Kernel, collective
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Causes, Stage
from fxsum.hardware.gpus import Gpu
from fxsum.plans.mesh import Mesh
from fxsum.plans.plan import Settings, is_fused
from fxsum.simulate.cluster.schedules import Durations, Schedule, ends_of
from fxsum.simulate.kernels import seconds_of_each
from fxsum.simulate.kernels.constants import fitted
from fxsum.simulate.kernels.rates import Rates
from fxsum.simulate.passes import LAST, UPDATE, PassTable, exposed_seconds, overlaps, passes_of

Seconds = dict[str, float]  # by the names of `Causes`


def _total(seconds: Seconds) -> float:
    return sum(seconds.values())


class _Passes:
    """A report's passes on a GPU, with each one's seconds by cause."""

    def __init__(self, measurements: Measurements, gpu: Gpu, fuses: bool) -> None:
        eager, fused = passes_of(measurements)
        self.passes, settings = fused if fuses else eager, measurements.settings
        if fuses and is_fused(settings) and not settings["compiled"]:
            # A framework's fused kernels are still called one by one from Python.
            pairs = zip(fused, eager, strict=True)
            self.passes = [each._replace(calls=own.calls) for each, own in pairs]
        table, rates = PassTable(self.passes), Rates(gpu, fitted(), measurements.step is not None)
        seconds = table.table.times(rates).total
        self.seconds = dict(zip(table.kernels, seconds.tolist(), strict=True))
        self.times = table.times(seconds, rates.constants)

    def causes(self, at: int) -> Seconds:
        """Split a pass's time. The overlapped collectives share what is exposed of them."""
        found, beside = defaultdict[str, float](float), defaultdict[str, float](float)
        for kernel, count in self.passes[at].kernels:
            if isinstance(kernel.detail, Collective):
                sums = beside if overlaps(kernel) else found
                sums[f"{kernel.detail.axis}_traffic"] += self.seconds[kernel] * count
        for cause, seconds in beside.items():
            found[cause] += seconds * float(self.times.exposed[at]) / (_total(beside) or 1)
        rest = float(self.times.total[at]) - _total(found)
        return {**found, "optimizer" if at == UPDATE else "compute": rest}


def traced_causes(measurements: Measurements, gpu: Gpu, seconds: float, fuses: bool) -> Causes:
    """Split the seconds of a report whose collectives were all traced."""
    passes, found = _Passes(measurements, gpu, fuses), defaultdict[str, float](float)
    for at, each in enumerate(passes.passes):
        for cause, own in passes.causes(at).items():
            found[cause] += each.repeats * own
    found["compute"] += seconds - _total(found)
    return Causes(**{cause: max(own, 0.0) for cause, own in found.items()})


class StepTime(NamedTuple):
    seconds: float
    causes: Causes
    stages: tuple[Stage, ...]  # with their seconds


class Timer:
    """Times the stages that are cut from one replica's report."""

    def __init__(self, replica: Measurements, gpu: Gpu, fuses: bool) -> None:
        self._gpu, self._seconds = gpu, dict[Kernel, float]()
        passes, nodes = _Passes(replica, gpu, fuses), replica.nodes
        self._causes, self._update = passes.causes(LAST), float(passes.times.total[UPDATE])
        self._learn(
            kernel for node in nodes for kernel in node["kernels"] + node["backward_kernels"]
        )
        # Products and collectives take their own time. The other kernels share what is left, which
        # is less where they are fused, and more where the GPU waits for Python.
        fixed, rest = ([[0.0], [0.0]] for _ in range(2))
        for node in nodes:
            for way, kernels in enumerate((node["kernels"], node["backward_kernels"])):
                own = [0.0, 0.0]
                for kernel in kernels:
                    if not overlaps(kernel):
                        own[not kernel.macs and kernel.family != "collective"] += self._seconds[
                            kernel
                        ]
                fixed[way].append(own[0])
                rest[way].append(own[1])
        left = _total(self._causes) - sum(map(sum, fixed))
        scale = max(left, 0) / (sum(map(sum, rest)) or 1)
        self._forward, self._backward = (
            list(accumulate(a + scale * b for a, b in zip(fixed[way], rest[way], strict=True)))
            for way in (0, 1)
        )

    def _learn(self, kernels: Iterable[Kernel]) -> None:
        if new := [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._seconds]:
            self._seconds |= zip(
                new, seconds_of_each(new, self._gpu, is_training=True), strict=True
            )

    def passes(self, nodes: Sequence[int]) -> tuple[float, float]:
        """Return the forward and the backward seconds of operations, given as starts and stops."""
        spans = list(zip(nodes[::2], nodes[1::2], strict=True))
        forward, backward = (
            sum(sums[stop] - sums[start] for start, stop in spans)
            for sums in (self._forward, self._backward)
        )
        return forward, backward

    def _exposed(self, kernels: Sequence[Kernel], computing: float, is_last: bool) -> float:
        """Return what a stage's collectives of data parallelism add to one pass."""
        sent = [(it, it.detail) for it in kernels if isinstance(it.detail, Collective)]
        beside = [(it, self._seconds[it]) for it, detail in sent if is_last or not detail.is_once]
        return exposed_seconds(computing, beside, self._gpu)

    def _own_seconds(self, kernels: Sequence[Kernel]) -> float:
        return sum(self._seconds[kernel] for kernel in kernels if kernel.family != "collective")

    def _stage_causes(
        self, stage: Stage, times: list[list[float]], batches: int
    ) -> tuple[Seconds, float]:
        """Return a stage's seconds by cause, and those after its last turn.

        `times` has the forward and backward seconds of its chunks, and gets their traffic added.
        """
        share = batches * sum(map(sum, times)) / (_total(self._causes) or 1)
        found = defaultdict(float, {cause: share * own for cause, own in self._causes.items()})
        clearing = self._own_seconds(stage.after)
        tail = sum(map(self._seconds.__getitem__, stage.after)) - clearing
        for way, kernels in enumerate((stage.forward, stage.backward)):
            busy, adding = sum(pair[way] for pair in times), self._own_seconds(kernels)
            each_time = self._exposed(kernels, busy, is_last=False)
            tail += self._exposed(kernels, busy, is_last=True) - each_time
            found["data_traffic"] += batches * each_time
            found["compute"] += batches * adding
            for pair in times:
                pair[way] += (each_time + adding) / len(times)
        found["data_traffic"] += tail
        found["optimizer"] = clearing + self._update * stage.update_share
        return found, tail + found["optimizer"]

    def step(self, stages: Sequence[Stage], settings: Settings) -> StepTime:
        """Play a step. A stage sends its gradients and updates its weights once it has finished."""
        schedule, mesh = Schedule.of(settings), Mesh.of(settings)
        chunks = [stage.chunks[lap] for lap in range(schedule.chunks) for stage in stages]
        sends = [
            collective("send", chunk.sent_bytes, 2, 2 * mesh.stage, axis="pipeline")
            for chunk in chunks[:-1]
        ]
        self._learn([*sends, *(it for s in stages for it in s.forward + s.backward + s.after)])
        times = [list(self.passes(chunk.nodes)) for chunk in chunks]
        tails, busiest = [], Seconds()
        for number, stage in enumerate(stages):
            own = times[number :: len(stages)]
            found, tail = self._stage_causes(stage, own, schedule.batches)
            tails.append(tail)
            busiest = max(busiest, found, key=_total)
        forward, backward = zip(*times, strict=True)
        durations = Durations(forward, backward, [self._seconds[kernel] for kernel in sends])
        seconds, unsent = (
            max(map(sum, zip(ends_of(schedule, each), tails, strict=True)))
            for each in (durations, durations._replace(send=[0.0] * len(sends)))
        )
        bubble = max(unsent - _total(busiest), 0.0) if stages[1:] else 0.0
        waits = {"bubble": bubble, "pipeline_traffic": max(seconds - unsent, 0.0)}
        triples = list(zip(forward, backward, (*durations.send, 0.0), strict=True))
        timed = [chunk._replace(seconds=own) for chunk, own in zip(chunks, triples, strict=True)]
        stages = tuple(
            stage._replace(chunks=tuple(timed[number :: len(stages)]), tail_seconds=tails[number])
            for number, stage in enumerate(stages)
        )
        return StepTime(seconds, Causes(**busiest, **waits), stages)
