"""The time of kernels on a GPU. `fxsum.dag.kernels` makes kernels from sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fxsum.dag.kernels import Kernel
from fxsum.hardware.gpus import Gpu
from fxsum.simulate.kernels.constants import fitted
from fxsum.simulate.kernels.rates import Rates
from fxsum.simulate.kernels.table import Table


def seconds_of_each(
    kernels: Sequence[Kernel], gpu: Gpu, *, is_training: bool = False
) -> list[float]:
    """Return each kernel's seconds on the GPU. One call for many is much faster than many calls.

    Training runs at the clock that the GPU can sustain.
    """
    seconds: list[float] = Table(kernels).times(Rates(gpu, fitted(), is_training)).total.tolist()
    return seconds


def seconds_of(kernels: Iterable[Kernel], gpu: Gpu, *, is_training: bool = False) -> float:
    """Return the seconds of kernels that run one after another, with no wait for Python."""
    return sum(seconds_of_each(list(kernels), gpu, is_training=is_training))
