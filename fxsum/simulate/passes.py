"""The time of passes over a model: their kernels, Python's calls, and collectives beside them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy

from fxsum.dag.kernels import Collective, Kernel, elementwise
from fxsum.dag.measurements import Measurements
from fxsum.hardware.gpus import Gpu
from fxsum.simulate.fusion import work_of
from fxsum.simulate.kernels.columns import Array
from fxsum.simulate.kernels.constants import Constants, fitted
from fxsum.simulate.kernels.table import Table

Counted: TypeAlias = Sequence[tuple[Kernel, int]]
_BUCKET_BYTES = 25 * 2**20  # DDP's default
# The places in `passes_of`: the traced call, the micro-batches before it, and the optimizer's step.
LAST, EARLIER, UPDATE = range(3)


class Pass(NamedTuple):
    """Kernels that run as one: a call, a micro-batch, a decoding step or the optimizer's update."""

    kernels: Counted
    calls: int = 0  # that Python makes meanwhile
    repeats: float = 1
    forward_share: float = 1  # of the computation
    forward_gathers: Counted = ()  # those among `kernels` that fetch weights for the forward pass


def overlaps(kernel: Kernel) -> bool:
    """Whether it runs beside the computation. ZeRO gathers after the update, when there is none."""
    detail = kernel.detail
    if not isinstance(detail, Collective):
        return False
    return detail.overlaps and not (detail.is_once and detail.kind == "all_gather")


def _is_once(kernel: Kernel) -> bool:
    return isinstance(kernel.detail, Collective) and kernel.detail.is_once


def _as_served(kernel: Kernel) -> Kernel:
    if isinstance(kernel.detail, Collective):
        return kernel._replace(detail=kernel.detail._replace(is_direct=True))
    return kernel


def passes_of(measurements: Measurements) -> tuple[list[Pass], list[Pass]]:
    """Return a report's passes in eager PyTorch, and compiled. Decoding steps come last."""
    work, totals, settings = work_of(measurements), measurements.totals, measurements.settings
    share = totals.macs / (totals.macs + totals.backward_macs) if totals.macs else 1
    gathers = Counter(
        kernel
        for node in measurements.nodes
        if node["family"] == "collective"
        for kernel in node["kernels"]
        if overlaps(kernel) and kernel.name == "all_gather"
    )

    def of_kernels(kernels: Counted, calls: int) -> list[Pass]:
        last = Pass(kernels, calls, 1, share, tuple(gathers.items()))
        each_time = [pair for pair in kernels if not _is_once(pair[0])]
        earlier = last._replace(kernels=each_time, repeats=settings["accumulation"] - 1)
        return [last, earlier, Pass(measurements.update)]

    eager, compiled = of_kernels(work.eager, work.calls), of_kernels(work.fused, 0)
    for repeats, step in measurements.steps:
        eager.append(Pass(step.eager, step.calls, repeats))
        compiled.append(Pass([(_as_served(k), count) for k, count in step.fused], 0, repeats))
    return eager, compiled


class _Uses:
    """How often some passes run some of a table's kernels."""

    def __init__(self, uses: Sequence[tuple[int, int, float]], passes: int) -> None:
        columns = numpy.array(uses, float).reshape(-1, 3).T
        self._owners, self._kernels = columns[:2].astype(int)
        self._weights, self._passes = columns[2], passes

    def sum(self, seconds: Array) -> Array:
        weighted = seconds[self._kernels] * self._weights
        return numpy.bincount(self._owners, weighted, self._passes).astype(float)

    def max(self, seconds: Array) -> Array:
        longest = numpy.zeros(self._passes)
        numpy.maximum.at(longest, self._owners, seconds[self._kernels] * self._weights)
        return longest


def _exposed(computing: Array, sending: Array, edge: Array, constants: Constants) -> Array:
    """Return the seconds that collectives add to a forward or a backward pass.

    Each block's run beside a neighbouring block, so the one at the `edge` has nothing to hide it.
    The others take multiprocessors and bandwidth from the computation for as long as they run.
    """
    hidden = numpy.minimum(sending - edge, computing)
    seconds: Array = sending - hidden * (1 - constants.contention)
    return seconds


def exposed_seconds(computing: float, beside: Sequence[tuple[Kernel, float]], gpu: Gpu) -> float:
    """Return what some collectives, each with its seconds, add to one pass that they run beside."""
    if not beside:
        return 0.0
    sending, (longest, edge) = sum(own for _, own in beside), max(beside, key=lambda it: it[1])
    if len(beside) < 3:  # whole gradients, which go a bucket at a time
        edge *= min(_BUCKET_BYTES / longest.read_bytes, 1)
    # The tensors are copied between their own storage and one flat buffer.
    copying = 2 * sum(kernel.read_bytes for kernel, _ in beside) / (gpu.bandwidth_gb_s * 1e9)
    return copying + sending - min(sending - edge, computing) * (1 - fitted().contention)


class PassTimes(NamedTuple):
    """Seconds for one run of each pass."""

    computing: Array  # with the collectives that it waits for
    exposed: Array  # what the other collectives add
    total: Array


class PassTable:
    """Passes as columns of numbers, which can be timed under any constants."""

    def __init__(self, passes: Sequence[Pass]) -> None:
        numbers: dict[Kernel, int] = {}
        computing, sending, copying, gathering, first_gathers, last_reductions = (
            list[tuple[int, int, float]]() for _ in range(6)
        )
        for at, each in enumerate(passes):
            for kernel, count in each.kernels:
                number = numbers.setdefault(kernel, len(numbers))
                if not overlaps(kernel):
                    computing.append((at, number, count))
                    continue
                sending.append((at, number, count))
                # The tensors are copied between their own storage and one flat buffer.
                copy = elementwise(kernel.read_bytes, kernel.read_bytes)
                copying.append((at, numbers.setdefault(copy, len(numbers)), count))
                if kernel.name != "all_gather":
                    # FSDP sends a block's gradients at once, and DDP and ZeRO a bucket at a time.
                    piece = 1 if each.forward_gathers else _BUCKET_BYTES / (kernel.read_bytes or 1)
                    last_reductions.append((at, number, min(piece, 1)))
            for kernel, count in each.forward_gathers:
                gathering.append((at, numbers[kernel], count))
                first_gathers.append((at, numbers[kernel], 1))
        self.kernels = list(numbers)
        self.table = Table(self.kernels)
        self._computing, self._sending, self._copying, self._gathering, self._first, self._last = (
            _Uses(uses, len(passes))
            for uses in (computing, sending, copying, gathering, first_gathers, last_reductions)
        )
        self._calls = numpy.array([each.calls for each in passes])
        self._forward_shares = numpy.array([each.forward_share for each in passes])

    def times(self, seconds: Array, constants: Constants) -> PassTimes:
        """Time the passes, given the seconds of each of `kernels`."""
        computing, gathering = self._computing.sum(seconds), self._gathering.sum(seconds)
        forward, rest = computing * self._forward_shares, self._sending.sum(seconds) - gathering
        exposed = self._copying.sum(seconds)
        exposed += _exposed(forward, gathering, self._first.max(seconds), constants)
        exposed += _exposed(computing - forward, rest, self._last.max(seconds), constants)
        # Python runs ahead of the GPU, so a pass takes as long as the slower of them.
        calling = self._calls * constants.call_microseconds * 1e-6
        return PassTimes(computing, exposed, numpy.maximum(computing + exposed, calling))
