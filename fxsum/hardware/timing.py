"""The time of kernels on a GPU: a roofline for each, with the losses that its shape brings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy

from fxsum.dag.records import Kernel
from fxsum.errors import FxsumError, named
from fxsum.hardware.constants import Constants
from fxsum.hardware.gpus import Gpu

Array: TypeAlias = "numpy.ndarray[Any, numpy.dtype[Any]]"

_HALVES = ("float16", "bfloat16")
_TILE = 128
_FEWEST_TILED_QUERIES = 16  # with fewer, attention only streams its keys and values
# The share of the half-precision peak that the best measured product reaches, by
# stas00/ml-engineering. Power limits it, so the small server cards keep their float32 share.
_SUSTAINED = {"a100": 0.87, "h100": 0.8, "h200": 0.8, "b200": 0.78, "mi300x": 0.51}
_POWER_LIMITED, _USUALLY_SUSTAINED = ("t4", "l4"), 0.8


def peak_tflops(gpu: Gpu, kernel: Kernel) -> float:
    """Return the peak rate for a product, or raise an error if the GPU lacks its dtype."""
    dtype = kernel.dtype
    if dtype in _HALVES:
        rate: float | None = getattr(gpu, f"{dtype}_tflops")
        rate = (gpu.float8_tflops or rate) if rate and kernel.weight_format == "fp8" else rate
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
        has = [name for name in (*_HALVES, "float32") if getattr(gpu, f"{name}_tflops")]
        raise FxsumError(
            f"The model computes in {dtype}, for which {gpu.name} has no rate. Pass "
            + named("dtype")
            + f" with {' or '.join(has)}, or another GPU.",
            option="gpu",
            expected=tuple(has),
            got=dtype,
        )
    return rate


def _sustained(gpu: Gpu, constants: Constants) -> tuple[float, float]:
    """Return the shares of the peak that a GPU keeps up on its tensor cores and in float32."""
    plain = constants.float32_rates.get(gpu.name, constants.float32_rates[""])
    if gpu.name in _POWER_LIMITED:
        return plain, plain
    # A gaming card's tensor cores run at half speed, so nothing holds them back.
    is_capped = (gpu.float16_tflops or 0) < 2.1 * gpu.float32_tflops
    return _SUSTAINED.get(gpu.name.partition("-")[0], 1 if is_capped else _USUALLY_SUSTAINED), plain


def _kinds(kernel: Kernel) -> tuple[str, str]:
    """Name a kernel's rate, if it is a product, and its flow."""
    name, first = kernel.name, "_first" * (kernel.layout == "channels first")
    if kernel.family == "convolution" and kernel.shape:
        if kernel.shape[0] > 1 and kernel.shape[3] == kernel.window:
            return f"depthwise{first}_rate", f"depthwise{first}_flow"
        return "convolution_rate", "convolution_flow"
    if kernel.family == "attention" and kernel.shape:
        count, queries, keys, width = kernel.shape
        has_mask = kernel.read_bytes > count * (queries + 2 * keys) * width * 2
        is_flash = kernel.dtype in _HALVES and (name.endswith("backward") or not has_mask)
        return "attention_rate" if is_flash else "masked_attention_rate", "product_flow"
    if kernel.macs:
        return "matmul_rate", "packed_flow" if kernel.weight_format else "product_flow"
    if name == "fused":
        return "", "fused_flow"
    if kernel.family == "pooling":
        return "", "pooling_backward_flow" if "backward" in name else f"pooling{first}_flow"
    if "batch_norm" in name:
        return "", "batch_norm_backward_flow" if "backward" in name else f"batch_norm{first}_flow"
    if kernel.family == "normalization":
        kind = "softmax" if "softmax" in name else "row_norm" if kernel.shape else "group_norm"
        return "", f"{kind}_flow"
    if kernel.family == "reduction" or name == "cat":
        return "", "cat_flow" if name == "cat" else "reduction_flow"
    return "", "transposed_flow" if first else f"{kernel.layout}_flow"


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
        kinds = list(map(_kinds, kernels))
        self._kinds = list(dict.fromkeys(kinds))
        self._kind = column(map(self._kinds.index, kinds)).astype(int)
        shapes = [kernel.shape if len(kernel.shape) == 4 else (1, 1, 1, 1) for kernel in kernels]
        sides = numpy.array(shapes, float).reshape(-1, 4).clip(1)
        self._count, self._rows, self._columns, self._inner = sides.T
        self._window = column(max(kernel.window, 1) for kernel in kernels)
        self._flops = column(2 * kernel.macs for kernel in kernels)
        self._softmax_flops = column(k.flops * (k.family == "attention") for k in kernels)
        self._bytes = column(kernel.read_bytes + kernel.written_bytes for kernel in kernels)
        self._is_depthwise = column(rate.startswith("depthwise") for rate, _ in kinds) > 0
        self._is_convolution = column(rate == "convolution_rate" for rate, _ in kinds) > 0
        self._is_attention = column("attention" in rate for rate, _ in kinds) > 0
        self._is_matmul = (
            column(k.family != "convolution" and len(k.shape) == 4 for k in kernels) > 0
        )
        self._is_matmul &= ~self._is_attention
        peaks = column(peak_tflops(gpu, kernel) if kernel.macs else 1 for kernel in kernels)
        self._peak = 1e12 * numpy.where(self._is_depthwise, gpu.float32_tflops, peaks)
        self._is_plain = self._peak == 1e12 * gpu.float32_tflops
        is_half = column(kernel.dtype in _HALVES for kernel in kernels) > 0
        is_odd = (self._columns % 8 + self._inner % 8 > 0) & (self._rows > _FEWEST_TILED_QUERIES)
        self._is_unaligned = is_half & is_odd & self._is_matmul
        is_first = column(kernel.layout == "channels first" for kernel in kernels) > 0
        self._relayout_bytes = 2 * self._bytes * (is_first & self._is_convolution & is_half)
        self._is_weight_gradient = column(k.name.endswith("backward_weight") for k in kernels) > 0
        self._is_packed = column(bool(kernel.weight_format) for kernel in kernels)
        self._norm_rows = column(
            kernel.shape[0] if flow == "row_norm_flow" else 0
            for kernel, (_, flow) in zip(kernels, kinds, strict=True)
        )
        self._copy_bytes = self._bytes * column(
            kernel.family == "normalization" and kernel.layout == "transposed" for kernel in kernels
        )
        self._launches = column(map(launches_of, kernels))
        self._collectives = [(at, k) for at, k in enumerate(kernels) if k.family == "collective"]

    def _by_kind(self, constants: Constants, which: int) -> Array:
        values = [getattr(constants, kind[which], 1.0) for kind in self._kinds]
        return numpy.array(values)[self._kind]  # type: ignore[no-any-return]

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
        tensor_cores, plain = _sustained(self._gpu, constants)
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
    if kernel.family == "recurrent":
        return kernel.window
    return int(kernel.name != "fused" or kernel.written_bytes > 0)


def _collective_seconds(kernel: Kernel, gpu: Gpu, constants: Constants) -> float:
    """Time a ring, in which each device sends and receives all but its own part."""
    devices, reach = kernel.shape[:2]
    passes = 2 if kernel.name == "all_reduce" else 1
    bandwidth = gpu.link_gb_s
    if reach > gpu.gpus_per_machine:  # those of one machine share out the traffic to the others
        local = max(gpu.gpus_per_machine * devices // reach, 1)
        bandwidth = min(bandwidth, gpu.network_gb_s * local)
    hops = passes * (devices - 1) * constants.hop_microseconds + constants.kernel_microseconds
    return kernel.moved_bytes / (bandwidth * 1e9 * constants.link_flow) + hops * 1e-6
