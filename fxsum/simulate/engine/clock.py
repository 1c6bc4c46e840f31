"""The time of a step. Kernels are timed once on a grid of sizes, and steps are interpolated."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from math import ceil
from typing import NamedTuple

from fxsum.dag.kernels import Kernel
from fxsum.hardware.gpus import Gpu
from fxsum.simulate.engine.settings import Settings
from fxsum.simulate.engine.steps import Steps
from fxsum.simulate.kernels import seconds_of_each
from fxsum.simulate.kernels.rates import peak_tflops, precision_of


class Overheads(NamedTuple):
    """The seconds that an engine adds to its kernels. `benchmarks/serving.py` fits them."""

    step: float  # to prepare its inputs and read its tokens back
    sequence: float  # more, for each sequence in a step
    launch: float  # for Python to launch one kernel, in a step too large for a CUDA graph


OVERHEADS = Overheads(step=2.4e-4, sequence=9.6e-6, launch=4.1e-5)
_MOST_GRAPH_TOKENS = 512


def _sizes(least: int, most: int, ratio: float) -> list[int]:
    """Return whole numbers from `least` to at least `most`, each about `ratio` times the last."""
    sizes = [least]
    while sizes[-1] < most or len(sizes) < 2:
        sizes.append(max(min(round(sizes[-1] * ratio), most), sizes[-1] + 1))
    return sizes


def _between(sizes: Sequence[int], size: float) -> tuple[int, float]:
    """Return the place of the grid's size below `size`, and the way from it to the next."""
    at = min(max(bisect_left(sizes, size), 1), len(sizes) - 1) - 1
    return at, (size - sizes[at]) / (sizes[at + 1] - sizes[at])


def _timed(works: Iterable[Counter[Kernel]], gpu: Gpu) -> list[float]:
    works = list(works)
    distinct = list(dict.fromkeys(chain.from_iterable(works)))
    seconds = dict(zip(distinct, seconds_of_each(distinct, gpu), strict=True))
    return [sum(seconds[kernel] * count for kernel, count in work.items()) for work in works]


class _Curve:
    def __init__(self, work_at: Callable[[int], Counter[Kernel]], most: int, gpu: Gpu) -> None:
        self._sizes = _sizes(1, most, 1.4)
        self._seconds = _timed(map(work_at, self._sizes), gpu)

    def __call__(self, size: float) -> float:
        at, way = _between(self._sizes, size)
        return self._seconds[at] * (1 - way) + self._seconds[at + 1] * way


class _Surface:
    def __init__(
        self,
        work_at: Callable[[int, int], Counter[Kernel]],
        rows: list[int],
        columns: list[int],
        gpu: Gpu,
    ) -> None:
        self._rows, self._columns = rows, columns
        self._seconds = _timed((work_at(row, column) for row in rows for column in columns), gpu)

    def __call__(self, row: float, column: float) -> float:
        (top, down), (left, right) = _between(self._rows, row), _between(self._columns, column)
        seconds, upper = self._seconds, top * len(self._columns) + left
        lower = upper + len(self._columns)
        above = seconds[upper] * (1 - right) + seconds[upper + 1] * right
        return (
            above * (1 - down) + (seconds[lower] * (1 - right) + seconds[lower + 1] * right) * down
        )


class Clock:
    """Times the steps of `replicas` that share their experts, through all of their stages.

    Requests are spread over them, and each layer of experts waits for the busiest.
    """

    def __init__(self, steps: Steps, settings: Settings, replicas: int) -> None:
        self._steps, self._gpu, self._replicas = steps, settings.gpu, replicas
        gpu, budget, seq = settings.gpu, settings.max_batched_tokens * replicas, settings.seq
        batches, contexts = _sizes(1, settings.max_sequences, 4), _sizes(seq, settings.length, 2)
        chunks, pasts = _sizes(1, min(seq, budget), 1.5), [0, *_sizes(64, seq, 4)]
        self._tokens = _Curve(steps.for_tokens, budget, gpu)
        self._experts = _Curve(steps.for_experts, budget, gpu)
        self._samples = _Curve(steps.for_samples, settings.max_sequences, gpu)
        self._decoding = _Surface(steps.for_decoding, batches, contexts, gpu)
        self._chunk = _Surface(steps.for_chunk, chunks, pasts, gpu)
        works = steps.for_tokens(1), steps.for_experts(1), steps.for_decoding(1, seq)
        self._kernels = sum(work.total() for work in works)

    def _busiest(self, shares: Sequence[float]) -> float:
        """Return the most that one replica gets, of shares that cannot be divided."""
        return max(*shares, sum(shares) / self._replicas) if shares else 0

    def seconds(
        self, overheads: Overheads, batch: int, context: float, chunks: Sequence[tuple[int, float]]
    ) -> float:
        """Time a step that decodes `batch` sequences, beside chunks of (tokens, earlier tokens)."""
        own, new = ceil(batch / self._replicas), [tokens for tokens, _ in chunks]
        tokens, sequences = own + self._busiest(new), own + ceil(len(chunks) / self._replicas)
        seconds = self._tokens(tokens) + self._experts(batch + sum(new))
        seconds += self._busiest([self._chunk(*chunk) for chunk in chunks])
        if batch:
            seconds += self._decoding(own, context)
        if tokens > _MOST_GRAPH_TOKENS:  # Python runs ahead, so the slower of the two counts
            seconds = max(seconds, self._kernels * overheads.launch)
        return seconds + self._samples(sequences) + overheads.step + sequences * overheads.sequence

    def decoding_shares(self, overheads: Overheads, batch: int, context: int) -> dict[str, float]:
        """Split the seconds of a step that only decodes by what they are spent on."""
        steps, own = self._steps, ceil(batch / self._replicas)
        work = steps.for_tokens(own) + steps.for_experts(batch) + steps.for_samples(own)
        products, links = (
            Counter({kernel: work[kernel] for kernel in work if kernel.family == family})
            for family in ("linear", "collective")
        )
        multiplying, sending = _timed((products, links), self._gpu)
        arithmetic = sum(
            count * 2 * kernel.macs / (1e12 * peak_tflops(self._gpu, precision_of(kernel)))
            for kernel, count in products.items()
        )
        traffic = sum(count * kernel.read_bytes for kernel, count in products.items())
        reading = traffic / (self._gpu.bandwidth_gb_s * 1e9)
        cache = self._decoding(own, context)
        return {
            "weights" if reading > arithmetic else "compute": multiplying,
            "cache": cache,
            "links": sending,
            "launches": self.seconds(overheads, batch, context, ()) - multiplying - sending - cache,
        }
