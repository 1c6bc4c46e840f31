"""Prices a report's DAG on a GPU: whether it fits, how long it takes, and where the time goes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain

from fxsum.dag.graph import with_attributes
from fxsum.dag.kernels import Collective, Kernel
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Estimate, Node, Work
from fxsum.errors import FxsumError, named
from fxsum.hardware.gpus import Gpu
from fxsum.simulate.fusion import calls_of, work_of
from fxsum.simulate.kernels.constants import fitted
from fxsum.simulate.kernels.timing import Table, peak_tflops
from fxsum.simulate.memory import memory_needed


def _overlaps(kernel: Kernel) -> bool:
    return isinstance(kernel.detail, Collective) and kernel.detail.overlaps


def _is_once(kernel: Kernel) -> bool:
    return isinstance(kernel.detail, Collective) and kernel.detail.is_once


class _Clock:
    """The times of some kernels on one GPU."""

    def __init__(self, kernels: Iterable[Kernel], gpu: Gpu) -> None:
        distinct = list(dict.fromkeys(kernels))
        times = Table(distinct, gpu).times(fitted())
        self.total, self.compute, self.memory = (
            dict(zip(distinct, column.tolist(), strict=True)) for column in times
        )
        self.call = fitted().call_microseconds * 1e-6

    def _split(self, kernels: Iterable[tuple[Kernel, int]]) -> list[float]:
        """Return the seconds of the computation, and of the collectives that run beside it."""
        seconds = [0.0, 0.0]
        for kernel, count in kernels:
            seconds[_overlaps(kernel)] += self.total[kernel] * count
        return seconds

    def busy(self, kernels: Iterable[tuple[Kernel, int]]) -> float:
        return max(self._split(kernels))

    def exposed(self, work: Work) -> dict[Kernel, float]:
        """Return each kernel's seconds, less what the computation hides of a collective."""
        computing, sending = self._split(work.eager)
        share = max(sending - computing, 0) / (sending or 1)
        running = dict(work.eager)
        return {
            kernel: own * (share * (kernel in running) if _overlaps(kernel) else 1)
            for kernel, own in self.total.items()
        }

    def eager(self, work: Work) -> float:
        """Python runs ahead of the GPU, so a pass takes as long as the slower of them."""
        return max(self.busy(work.eager), work.calls * self.call)


def _by_node(nodes: Sequence[Node], clock: _Clock, work: Work) -> list[tuple[float, str]]:
    """Return each node's seconds and bound. The GPU's wait goes to the nodes that cause it."""
    exposed, waiting = clock.exposed(work), clock.eager(work) - clock.busy(work.eager)
    known: dict[tuple[int, int], tuple[float, str]] = {}
    rows = []
    for node in nodes:
        key = id(node["kernels"]), id(node["backward_kernels"])
        if key not in known:
            kernels = node["kernels"] + node["backward_kernels"]
            total, compute, memory = (
                sum(map(times.__getitem__, kernels))
                for times in (exposed, clock.compute, clock.memory)
            )
            bound = "compute" if compute > memory else "memory"
            bound = "launches" if 2 * max(compute, memory) < total else bound
            known[key] = total, "links" if node["family"] == "collective" else bound
        rows.append(known[key] if node["kernels"] or node["backward_kernels"] else (0.0, ""))
    if not waiting:
        return rows
    lags = [
        max(clock.call * calls_of(node) - seconds, 0)
        for node, (seconds, _) in zip(nodes, rows, strict=True)
    ]
    scale = waiting / (sum(lags) or 1)
    return [
        (seconds + lag * scale, "launches" if lag * scale > seconds else bound)
        for lag, (seconds, bound) in zip(lags, rows, strict=True)
    ]


def _earlier_micro_batch(work: Work) -> Work:
    """Leave out the collectives that run only with a step's last micro-batch."""

    def each_time(kernels: Iterable[tuple[Kernel, int]]) -> tuple[tuple[Kernel, int], ...]:
        return tuple(pair for pair in kernels if not _is_once(pair[0]))

    return Work(each_time(work.eager), each_time(work.fused), work.calls)


def _check_has_kernels(measurements: Measurements) -> None:
    if any(node["flops"] for node in measurements.nodes) and not any(
        node["kernels"] for node in measurements.nodes
    ):
        raise FxsumError(
            named("gpu") + " needs each operation's kernels, which a report that fxsum 0.1 saved "
            "lacks. Analyse the model again.",
            option="gpu",
        )


def estimated(measurements: Measurements, gpu: Gpu) -> Measurements:
    """Return the measurements with an estimate for a GPU, and seconds on a copy of their nodes."""
    _check_has_kernels(measurements)
    settings, memory = {**measurements.settings, "gpu": gpu.name}, memory_needed(measurements)
    estimate = Estimate(gpu.name, memory, gpu.memory_bytes, memory <= gpu.memory_bytes)
    if not measurements.traced:
        return replace(measurements, settings=settings, estimate=estimate)
    work, update, repeats = work_of(measurements), measurements.update, settings["accumulation"]
    passes = [
        (1, work),
        (repeats - 1, _earlier_micro_batch(work)),
        *((step.share, step.work) for step in measurements.steps),
    ]
    counted = chain(update, *(each.eager + each.fused for _, each in passes))
    clock = _Clock((kernel for kernel, _ in counted), gpu)
    first, updating = clock.eager(work), clock.busy(update)
    seconds = updating + sum(share * clock.eager(each) for share, each in passes)
    compiled = updating + sum(share * clock.busy(each.fused) for share, each in passes)
    at_the_peak = sum(
        share * count * 2 * kernel.macs / (1e12 * peak_tflops(gpu, kernel))
        for share, each in passes
        for kernel, count in each.eager
        if kernel.macs
    )
    if tokens := settings["generate"]:
        each_token = fitted().token_microseconds * 1e-6
        compiled += tokens * each_token
        estimate = replace(
            estimate,
            first_token_seconds=first,
            compiled_first_token_seconds=min(clock.busy(work.fused) + each_token, first),
        )
    estimate = replace(
        estimate,
        seconds=seconds,
        compiled_seconds=min(compiled, seconds),
        utilisation=at_the_peak / seconds if seconds else 0.0,
        peak_tflops=max(
            (peak_tflops(gpu, kernel) for kernel in clock.total if kernel.macs),
            default=gpu.float32_tflops,
        ),
        bandwidth_gb_s=gpu.bandwidth_gb_s,
    )
    nodes, trained = measurements.nodes, measurements.totals.trainable_params or 1
    rows = _by_node(nodes, clock, work)
    earlier = _by_node(nodes, clock, passes[1][1]) if repeats > 1 else rows
    changes = [
        {
            "seconds": own + (repeats - 1) * before + updating * node["trainable_params"] / trained,
            "bound": bound,
        }
        for node, (own, bound), (before, _) in zip(nodes, rows, earlier, strict=True)
    ]
    graph = with_attributes(measurements.graph, changes)
    return replace(measurements, settings=settings, estimate=estimate, graph=graph)
