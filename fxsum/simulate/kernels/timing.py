"""The time of kernels on a GPU: a roofline for each, with the losses that its shape brings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy

from fxsum.dag.kernels import (
    HALVES,
    Attention,
    Collective,
    Convolution,
    Kernel,
    Product,
    Recurrence,
    Rows,
)
from fxsum.errors import FxsumError, named
from fxsum.hardware.gpus import Gpu
from fxsum.simulate.kernels.constants import Constants

Array: TypeAlias = "numpy.ndarray[Any, numpy.dtype[Any]]"

_TILE = 128
_FEWEST_TILED_QUERIES = 16  # with fewer, attention only streams its keys and values


def peak_tflops(gpu: Gpu, kernel: Kernel) -> float:
    """Return the peak rate for a product, or raise an error if the GPU lacks its dtype."""
    dtype = kernel.dtype
    if dtype in HALVES:
        rate: float | None = getattr(gpu, f"{dtype}_tflops")
        if rate and isinstance(kernel.detail, Product) and kernel.detail.compute_format == "fp8":
            rate = gpu.float8_tflops or rate
    elif dtype.startswith("float8"):
        rate = gpu.float8_tflops
    elif dtype in ("float64", "complex128"):
        rate = None
    elif dtype.endswith("int8"):
        rate = 2 * (gpu.float16_tflops or gpu.float32_tflops)
    else:  # torch lets only cuDNN use TF32 unless it is told otherwise
        uses_tf32 = kernel.family in ("convolution", "recurrent")
        rate = (gpu.tf32_tflops if uses_tf32 else None) or gpu.float32_tflops
    if rate is None:
        has = [name for name in (*HALVES, "float32") if getattr(gpu, f"{name}_tflops")]
        raise FxsumError(
            f"The model computes in {dtype}, for which {gpu.name} has no rate. Pass "
            + named("dtype")
            + f" with {' or '.join(has)}, or another GPU.",
            option="gpu",
            expected=tuple(has),
            got=dtype,
        )
    return rate


def _sides(kernel: Kernel) -> tuple[int, int, int, int]:
    """Return a kernel as matrices: their count, and the rows, columns and inner size of each."""
    detail = kernel.detail
    if isinstance(detail, Product):
        return detail[:4]
    if isinstance(detail, Convolution):
        inner = detail.in_channels * detail.window
        return detail.groups, detail.positions, detail.out_channels, inner
    if isinstance(detail, Attention):
        return detail.batch * detail.heads, detail.queries, detail.keys, detail.key_width
    if isinstance(detail, Recurrence):
        return 1, detail.rows, detail.columns, detail.inner
    return 1, 1, 1, 1


def _is_packed(kernel: Kernel) -> bool:
    return isinstance(kernel.detail, Product) and bool(kernel.detail.weight_format)


def _efficiencies(kernel: Kernel, of: Constants) -> tuple[float, float]:
    """Return the shares of the peak rate and of the bandwidth that a kernel's kind reaches."""
    name, detail, is_first = kernel.name, kernel.detail, kernel.layout == "channels first"
    if isinstance(detail, Convolution):
        if not _is_depthwise(kernel):
            return of.convolution_rate, of.convolution_flow
        if is_first:
            return of.depthwise_first_rate, of.depthwise_first_flow
        return of.depthwise_rate, of.depthwise_flow
    if isinstance(detail, Attention):
        is_flash = kernel.dtype in HALVES and not detail.has_mask
        return of.attention_rate if is_flash else of.masked_attention_rate, of.product_flow
    if kernel.macs:
        return of.matmul_rate, of.packed_flow if _is_packed(kernel) else of.product_flow
    if name == "fused":
        return 1, of.fused_flow
    if kernel.family == "pooling":
        forward = of.pooling_first_flow if is_first else of.pooling_flow
        return 1, of.pooling_backward_flow if "backward" in name else forward
    if "batch_norm" in name:
        forward = of.batch_norm_first_flow if is_first else of.batch_norm_flow
        return 1, of.batch_norm_backward_flow if "backward" in name else forward
    if kernel.family == "normalization":
        norm = of.row_norm_flow if detail else of.group_norm_flow
        return 1, of.softmax_flow if "softmax" in name else norm
    if kernel.family == "reduction" or name == "cat":
        return 1, of.cat_flow if name == "cat" else of.reduction_flow
    walks = {"flat": of.flat_flow, "strided": of.strided_flow}
    return 1, walks.get(kernel.layout, of.transposed_flow)


def _is_depthwise(kernel: Kernel) -> bool:
    detail = kernel.detail
    return isinstance(detail, Convolution) and detail.groups > 1 and detail.in_channels == 1


class Times(NamedTuple):
    """Seconds for each kernel: in all, and of its arithmetic and its traffic alone."""

    total: Array
    compute: Array
    memory: Array


class Table:
    """Kernels as columns of numbers, which can be timed under any constants."""

    def __init__(self, kernels: Sequence[Kernel], gpu: Gpu) -> None:
        def column(values: Any) -> Array:
            return numpy.fromiter(values, float, len(kernels))

        self._gpu = gpu
        self._kernels, shapes = kernels, list(map(_sides, kernels))
        sides = numpy.array(shapes, float).reshape(-1, 4).clip(1)
        self._count, self._rows, self._columns, self._inner = sides.T
        self._window = column(
            max(k.detail.window, 1) if isinstance(k.detail, Convolution) else 1 for k in kernels
        )
        self._flops = column(2 * kernel.macs for kernel in kernels)
        self._softmax_flops = column(k.flops * (k.family == "attention") for k in kernels)
        self._bytes = column(kernel.read_bytes + kernel.written_bytes for kernel in kernels)
        self._is_depthwise = column(map(_is_depthwise, kernels)) > 0
        self._is_convolution = column(isinstance(k.detail, Convolution) for k in kernels) > 0
        self._is_convolution &= ~self._is_depthwise
        self._is_attention = column(isinstance(k.detail, Attention) for k in kernels) > 0
        self._is_matmul = column(isinstance(k.detail, Product | Recurrence) for k in kernels) > 0
        peaks = column(peak_tflops(gpu, kernel) if kernel.macs else 1 for kernel in kernels)
        self._peak = 1e12 * numpy.where(self._is_depthwise, gpu.float32_tflops, peaks)
        self._is_plain = self._peak == 1e12 * gpu.float32_tflops
        is_half = column(kernel.dtype in HALVES for kernel in kernels) > 0
        is_odd = (self._columns % 8 + self._inner % 8 > 0) & (self._rows > _FEWEST_TILED_QUERIES)
        self._is_unaligned = is_half & is_odd & self._is_matmul
        is_first = column(kernel.layout == "channels first" for kernel in kernels) > 0
        self._relayout_bytes = 2 * self._bytes * (is_first & self._is_convolution & is_half)
        self._is_weight_gradient = column(k.name.endswith("backward_weight") for k in kernels) > 0
        self._is_packed = column(map(_is_packed, kernels))
        self._norm_rows = column(
            k.detail.rows if isinstance(k.detail, Rows) and "softmax" not in k.name else 0
            for k in kernels
        )
        self._copy_bytes = self._bytes * column(
            kernel.family == "normalization" and kernel.layout == "transposed" for kernel in kernels
        )
        self._launches = column(map(launches_of, kernels))
        self._collectives = [
            (at, k.detail) for at, k in enumerate(kernels) if isinstance(k.detail, Collective)
        ]

    def _by_kind(self, constants: Constants, which: int) -> Array:
        return numpy.array([_efficiencies(kernel, constants)[which] for kernel in self._kernels])

    def _compute(self, constants: Constants) -> Array:
        rows, columns, inner, edge = self._rows, self._columns, self._inner, constants.tile_edge
        tiled = (1 + edge / rows) * (1 + edge / columns) * (1 + constants.ramp_edge / inner)
        tiles = self._count * numpy.ceil(rows / _TILE) * numpy.ceil(columns / _TILE)
        waves = 1 + constants.wave_tiles / tiles * (rows > _FEWEST_TILED_QUERIES)
        grouped = (1 + constants.group_edge / columns) * (
            1 + constants.group_edge * self._window / inner
        )
        attended = (1 + constants.attention_edge / rows) * (1 + constants.attention_edge / columns)
        waste = numpy.select(
            [
                self._is_matmul,
                self._is_convolution,
                self._is_attention & (rows >= _FEWEST_TILED_QUERIES),
            ],
            [tiled * waves, grouped * waves, attended],
            1.0,
        )
        tensor_cores, plain = self._gpu.sustained_share, self._gpu.float32_efficiency
        share = self._by_kind(constants, 0) * numpy.where(
            self._is_unaligned, constants.unaligned_rate, 1
        )
        share *= numpy.where(self._is_weight_gradient, constants.weight_gradient_rate, 1)
        share *= numpy.where(
            self._is_depthwise, 1, numpy.where(self._is_plain, plain, tensor_cores)
        )
        softmax = self._softmax_flops / (1e12 * self._gpu.float32_tflops * constants.softmax_rate)
        return self._flops * waste / (self._peak * share) + softmax  # type: ignore[no-any-return]

    def times(self, constants: Constants) -> Times:
        gpu, order = self._gpu, constants.overlap
        # A product's weights stream through the cache once. Other operands were just written.
        cached = numpy.minimum(gpu.cache_mib * 2**20 / self._bytes.clip(1), 1)
        cached *= ~(self._is_matmul | self._is_attention)
        byte_seconds = (1 - constants.cache_hits * cached) / (gpu.bandwidth_gb_s * 1e9)
        traffic = (self._bytes + self._norm_rows * constants.row_bytes) / self._by_kind(
            constants, 1
        )
        relayout = numpy.where(
            self._window > 1, constants.relayout_flow, constants.pointwise_relayout_flow
        )
        copies = self._relayout_bytes / relayout * numpy.where(self._window > 1, 1, 0.5)
        copies += self._copy_bytes / constants.transposed_flow
        compute, memory = self._compute(constants), traffic * byte_seconds
        start = constants.kernel_microseconds + self._is_packed * constants.packed_microseconds
        total = (compute**order + memory**order) ** (1 / order)
        total += copies * byte_seconds + self._launches * start * 1e-6
        for at, kernel in self._collectives:
            total[at] = memory[at] = _collective_seconds(kernel, gpu, constants)
        return Times(total, compute, memory + copies * byte_seconds)


def launches_of(kernel: Kernel) -> int:
    """Count the launches behind a kernel. Fused work is one only where it ends in a write."""
    if isinstance(kernel.detail, Recurrence):
        return kernel.detail.steps
    return int(kernel.name != "fused" or kernel.written_bytes > 0)


def _collective_seconds(kernel: Collective, gpu: Gpu, constants: Constants) -> float:
    """Time a ring, in which each device sends and receives all but its own part."""
    devices, reach = kernel.devices, kernel.reach
    passes = 2 if kernel.kind == "all_reduce" else 1
    bandwidth = gpu.link_gb_s
    if reach > gpu.gpus_per_machine:  # those of one machine share out the traffic to the others
        local = max(gpu.gpus_per_machine * devices // reach, 1)
        bandwidth = min(bandwidth, gpu.network_gb_s * local)
    hops = passes * (devices - 1) * constants.hop_microseconds + constants.kernel_microseconds
    return kernel.moved_bytes / (bandwidth * 1e9 * constants.link_flow) + hops * 1e-6
