"""The time of kernels on a GPU. `fxsum.dag.kernels` makes kernels from sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fxsum.dag.kernels import Kernel
from fxsum.hardware.gpus import Gpu
from fxsum.simulate.kernels.constants import fitted
from fxsum.simulate.kernels.timing import Table


def seconds_of_each(kernels: Sequence[Kernel], gpu: Gpu) -> list[float]:
    """Return each kernel's seconds on the GPU. One call for many is much faster than many calls."""
    seconds: list[float] = Table(kernels, gpu).times(fitted()).total.tolist()
    return seconds


def seconds_of(kernels: Iterable[Kernel], gpu: Gpu) -> float:
    """Return the seconds of kernels that run one after another, with no wait for Python."""
    return sum(seconds_of_each(list(kernels), gpu))
