"""The time of kernels with no products, which their traffic or their indexing bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy

from fxsum.dag.kernels import HOST_SYNC, Kernel, Rows
from fxsum.simulate.kernels.columns import Array, Labels, Times, column, flags
from fxsum.simulate.kernels.constants import Constants
from fxsum.simulate.kernels.rates import Rates

_ELEMENT_BYTES = {"float32": 4, "int32": 4, "float64": 8, "int64": 8, "bool": 1, "uint8": 1}
_Kind = Literal[
    "streaming", "transposed", "cat", "reduction", "softmax", "batch norm", "batch norm backward",
    "group norm", "norm backward", "pooling backward", "fused",
]  # fmt: skip


def _kind_of_norm(kernel: Kernel) -> _Kind:
    is_backward = "backward" in kernel.name
    if "softmax" in kernel.name:
        return "softmax"
    if "batch_norm" not in kernel.name:
        return "norm backward" if is_backward else "streaming" if kernel.detail else "group norm"
    if is_backward:
        return "batch norm backward"
    return "streaming" if kernel.layout == "channels first" else "batch norm"


def _kind_of(kernel: Kernel) -> _Kind:
    if kernel.name == "fused":
        return "fused"
    if kernel.family == "normalization":
        return _kind_of_norm(kernel)
    if kernel.family == "pooling":
        return "pooling backward" if "backward" in kernel.name else "streaming"
    if kernel.family == "reduction":
        return "reduction"
    if kernel.name == "cat":
        return "cat"
    return "transposed" if kernel.layout == "transposed" else "streaming"


def _bandwidth_efficiencies(constants: Constants) -> dict[_Kind, float]:
    return {
        "streaming": 1.0,
        "transposed": constants.transposed_efficiency,
        "cat": constants.cat_efficiency,
        "reduction": constants.reduction_efficiency,
        "softmax": constants.softmax_efficiency,
        "batch norm": constants.batch_norm_efficiency,
        "batch norm backward": constants.batch_norm_backward_efficiency,
        "group norm": constants.group_norm_efficiency,
        "norm backward": constants.norm_backward_efficiency,
        "pooling backward": constants.pooling_backward_efficiency,
        "fused": constants.fused_efficiency,
    }


def _single_accesses(kernel: Kernel) -> float:
    """Count the elements that are loaded or stored one by one, and not as vectors."""
    if kernel.layout == "flat" and "softmax" not in kernel.name:
        return 0
    return (kernel.read_bytes + kernel.written_bytes) / _ELEMENT_BYTES.get(kernel.dtype, 2)


def byte_seconds(nbytes: Array, rates: Rates) -> Array:
    """Return the time of a byte for kernels of some sizes, whose operands were just written."""
    cached = numpy.minimum(rates.gpu.cache_mib * 2**20 / nbytes.clip(1), 1)
    seconds: Array = (1 - rates.constants.cache_hits * cached) / rates.bytes
    return seconds


class Traffic:
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._kinds = Labels(map(_kind_of, kernels))
        self._bytes = column(kernel.read_bytes + kernel.written_bytes for kernel in kernels)
        self._accesses = column(map(_single_accesses, kernels))
        is_pooling = flags(kernel.family == "pooling" for kernel in kernels)
        self._window_elements = column(kernel.flops for kernel in kernels) * is_pooling
        rows = [k.detail if isinstance(k.detail, Rows) else Rows(0, 0) for k in kernels]
        self._norm_rows = column(each.rows for each in rows) * flags(
            "norm" in k.name for k in kernels
        )
        self._walks = column(each.length for each in rows) * is_pooling
        self._is_backward = flags("backward" in kernel.name for kernel in kernels)
        # A norm first copies an operand whose rows are not contiguous.
        self._is_copied = flags(
            k.family == "normalization" and k.layout == "transposed" for k in kernels
        )
        # Fused work is a launch only where it ends in a write.
        self._launches = column(k.name != "fused" or k.written_bytes > 0 for k in kernels)
        self._syncs = column(kernel == HOST_SYNC for kernel in kernels)

    def times(self, rates: Rates) -> Times:
        constants = rates.constants
        streaming = self._bytes * byte_seconds(self._bytes, rates)
        memory = streaming / self._kinds.map(_bandwidth_efficiencies(constants).__getitem__)
        cycles = self._accesses * constants.element_cycles
        cycles += self._window_elements * constants.window_cycles
        cycles += self._norm_rows * numpy.where(
            self._is_backward, constants.backward_row_cycles, constants.row_cycles
        )
        walking = self._walks * constants.dependent_load_cycles * rates.cycle_seconds
        memory = numpy.maximum(numpy.maximum(memory, cycles / rates.cycles), walking)
        memory += self._is_copied * streaming / constants.transposed_efficiency
        total = memory + self._launches * rates.launch_seconds
        total += self._syncs * constants.sync_microseconds * 1e-6
        return Times(total, numpy.zeros_like(total), memory)
