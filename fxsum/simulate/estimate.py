"""Prices a report's DAG on a GPU: whether it fits, how long it takes, and where the time goes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fxsum.dag.graph import with_attributes
from fxsum.dag.kernels import HOST_SYNC
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Node
from fxsum.errors import FxsumError, named
from fxsum.hardware.gpus import Gpu
from fxsum.plans.plan import is_fused
from fxsum.simulate.fusion import calls_of
from fxsum.simulate.kernels.constants import fitted
from fxsum.simulate.kernels.rates import Rates, peak_tflops, precision_of
from fxsum.simulate.memory import fit_on
from fxsum.simulate.passes import EARLIER, LAST, UPDATE, Pass, PassTable, overlaps, passes_of


class _Clock:
    """The times of some passes on one GPU, and of their kernels."""

    def __init__(self, passes: Sequence[Pass], rates: Rates) -> None:
        table = PassTable(passes)
        times = table.table.times(rates)
        self.total, self.compute, self.memory = (
            dict(zip(table.kernels, column.tolist(), strict=True)) for column in times
        )
        self.passes, self.times = passes, table.times(times.total, rates.constants)
        self.call = rates.constants.call_microseconds * 1e-6

    def _waiting(self, nodes: Sequence[Node], at: int) -> float:
        """Return how long the GPU waits for Python, whose lead is lost at each host sync."""
        busy = float(self.times.computing[at] + self.times.exposed[at])
        rest, waiting, lag = self.passes[at].calls * self.call - busy, 0.0, 0.0
        for node in nodes if HOST_SYNC in self.total else ():
            lag += self.call * (node["kind"] == "operation")
            lag -= sum(self.total[kernel] for kernel in node["kernels"] if not overlaps(kernel))
            if HOST_SYNC in node["kernels"]:
                waiting, rest, lag = waiting + max(lag, 0), rest - lag, 0
        return waiting + max(rest, 0)

    def by_node(
        self, nodes: Sequence[Node], at: int, waits: bool = True
    ) -> list[tuple[float, str]]:
        """Return each node's seconds and bound in a pass. Waits go to the nodes that cause them."""
        kernels = self.passes[at].kernels
        sending = sum(self.total[kernel] * count for kernel, count in kernels if overlaps(kernel))
        share = float(self.times.exposed[at]) / (sending or 1)
        exposed = dict.fromkeys(self.total, 0.0)
        for kernel, _ in kernels:
            exposed[kernel] = self.total[kernel] * (share if overlaps(kernel) else 1)
        known: dict[tuple[int, int], tuple[float, str]] = {}
        rows = []
        for node in nodes:
            key = id(node["kernels"]), id(node["backward_kernels"])
            if key not in known:
                own = node["kernels"] + node["backward_kernels"]
                total, compute, memory = (
                    sum(map(times.__getitem__, own))
                    for times in (exposed, self.compute, self.memory)
                )
                bound = "compute" if compute > memory else "memory"
                bound = "launches" if 2 * max(compute, memory) < total else bound
                known[key] = total, "links" if node["family"] == "collective" else bound
            rows.append(known[key] if node["kernels"] or node["backward_kernels"] else (0.0, ""))
        if not (waiting := waits and self._waiting(nodes, at)):
            return rows
        lags = [
            max(self.call * calls_of(node) - seconds, 0)
            for node, (seconds, _) in zip(nodes, rows, strict=True)
        ]
        scale = waiting / (sum(lags) or 1)
        return [
            (seconds + lag * scale, "launches" if lag * scale > seconds else bound)
            for lag, (seconds, bound) in zip(lags, rows, strict=True)
        ]

    def seconds_from(self, first: int) -> float:
        """Return the time of all runs of the passes from one on."""
        pairs = zip(self.passes[first:], self.times.total[first:].tolist(), strict=True)
        return float(sum(each.repeats * seconds for each, seconds in pairs))


def _as_compiled(
    nodes: Sequence[Node], eager: _Clock, each_weight: float, seconds: float, repeats: int
) -> list[dict[str, object]]:
    """Share a compiled call's seconds out. Products, collectives and updates keep their own."""
    rows = eager.by_node(nodes, LAST, waits=False)
    kept, fused = [each_weight * node["trainable_params"] for node in nodes], [0.0] * len(nodes)
    for at, (node, (own, _)) in enumerate(zip(nodes, rows, strict=True)):
        (kept if node["macs"] or node["family"] == "collective" else fused)[at] += own * repeats
    share = max(seconds - sum(kept), 0) / (sum(fused) or 1)
    parts = [whole + share * part for whole, part in zip(kept, fused, strict=True)]
    scale = seconds / (sum(parts) or 1)
    return [
        {"seconds": part * scale, "bound": bound}
        for part, (_, bound) in zip(parts, rows, strict=True)
    ]


def _model_flops(measurements: Measurements) -> int | None:
    """Count FLOPs as MFU does: of products only, with no recomputation and no causal discount."""
    totals, step, generation = measurements.totals, measurements.step, measurements.generation
    macs = totals.macs + (generation.macs if generation else 0)
    if step is not None:
        if step.recomputed_macs is None:
            return None
        macs += totals.backward_macs - step.recomputed_macs
    return 2 * macs * int(measurements.settings["accumulation"])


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
    settings, estimate = {**measurements.settings, "gpu": gpu.name}, fit_on(measurements, gpu)
    if not measurements.traced:
        return replace(measurements, settings=settings, estimate=estimate)
    rates = Rates(gpu, fitted(), is_sustained=measurements.step is not None)
    eager, compiled = (_Clock(passes, rates) for passes in passes_of(measurements))
    nodes, repeats = measurements.nodes, settings["accumulation"]
    rows = eager.by_node(nodes, LAST)
    earlier = eager.by_node(nodes, EARLIER) if repeats > 1 else rows
    updating, trained = float(eager.times.total[UPDATE]), measurements.totals.trainable_params or 1
    changes = [
        {
            "seconds": own + (repeats - 1) * before + updating * node["trainable_params"] / trained,
            "bound": bound,
        }
        for node, (own, bound), (before, _) in zip(nodes, rows, earlier, strict=True)
    ]
    first = sum(own for own, _ in rows)
    seconds = first + (repeats - 1) * sum(own for own, _ in earlier) + eager.seconds_from(UPDATE)
    compiled_seconds = compiled.seconds_from(LAST)
    if tokens := settings["generate"]:
        each_token = rates.constants.token_microseconds * 1e-6
        compiled_seconds += tokens * each_token
        compiled_first = min(float(compiled.times.total[LAST]) + each_token, first)
        estimate = replace(
            estimate, first_token_seconds=first, compiled_first_token_seconds=compiled_first
        )
    if is_fused(settings):
        seconds, first_token = min(compiled_seconds, seconds), estimate.compiled_first_token_seconds
        estimate = replace(estimate, first_token_seconds=first_token)
        changes = _as_compiled(nodes, eager, updating / trained, first_token or seconds, repeats)
    peaks = {
        kernel: peak_tflops(gpu, precision_of(kernel)) for kernel in eager.total if kernel.macs
    }
    at_the_peak = sum(
        each.repeats * count * 2 * kernel.macs / (1e12 * peaks[kernel])
        for each in eager.passes
        for kernel, count in each.kernels
        if kernel.macs
    )
    peak, flops = max(peaks.values(), default=gpu.float32_tflops), _model_flops(measurements)
    estimate = replace(
        estimate,
        seconds=seconds,
        compiled_seconds=min(compiled_seconds, seconds),
        utilisation=at_the_peak / (seconds or 1),
        mfu=None if flops is None else flops / (1e12 * peak * (seconds or 1)),
        peak_tflops=peak,
        bandwidth_gb_s=gpu.bandwidth_gb_s,
    )
    graph = with_attributes(measurements.graph, changes)
    return replace(measurements, settings=settings, estimate=estimate, graph=graph)
