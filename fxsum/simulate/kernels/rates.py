"""The rates that a GPU reaches: its peaks, times its efficiencies or those usual for its kind."""

from __future__ import annotations

from fxsum.dag.kernels import HALVES, Kernel
from fxsum.errors import FxsumError, named
from fxsum.hardware.gpus import Gpu
from fxsum.simulate.kernels.constants import Constants

Precision = tuple[str, str]  # a kernel's dtype, and its compute format
_NARROW = ("fp8", "float8", "fp4", "float4")
_FLOPS_A_CYCLE = 256  # of a multiprocessor in float32, on every generation since the A100


def precision_of(kernel: Kernel) -> Precision:
    return kernel.dtype, getattr(kernel.detail, "compute_format", "")


def _stated_tflops(gpu: Gpu, name: str) -> float | None:
    """Return a GPU's rate for a dtype or a compute format, or None if it has none."""
    if name in HALVES:
        return gpu.float16_tflops if name == "float16" else gpu.bfloat16_tflops
    if name.startswith(("fp8", "float8")):
        return gpu.float8_tflops
    if name.startswith(("fp4", "float4")):
        return gpu.float4_tflops
    if name.endswith("int8"):
        return gpu.int8_tops or gpu.float16_tflops or gpu.float32_tflops
    if name in ("float64", "complex128"):
        return gpu.float64_tflops
    return gpu.tf32_tflops if name == "tf32" else gpu.float32_tflops


def uses_format(gpu: Gpu, precision: Precision) -> bool:
    """Whether a GPU multiplies in a kernel's compute format. One that cannot unpacks instead."""
    return bool(precision[1] and _stated_tflops(gpu, precision[1]))


def peak_tflops(gpu: Gpu, precision: Precision) -> float:
    """Return the peak rate for a product, or raise an error if the GPU lacks its dtype."""
    dtype, compute_format = precision
    rate = _stated_tflops(gpu, dtype)
    if rate is None:
        has = [name for name in (*HALVES, "float32") if _stated_tflops(gpu, name)]
        raise FxsumError(
            f"The model computes in {dtype}, for which {gpu.name} has no rate. Pass "
            + named("dtype")
            + f" with {' or '.join(has)}, or another GPU.",
            option="gpu",
            expected=tuple(has),
            got=dtype,
        )
    return _stated_tflops(gpu, compute_format or dtype) or rate


class Rates:
    """What a GPU does in a second. If the load `is_sustained`, power slows its tensor cores."""

    def __init__(self, gpu: Gpu, constants: Constants, is_sustained: bool = False) -> None:
        self.gpu, self.constants = gpu, constants
        # A gaming card's tensor cores run at half speed, so that nothing else holds them back.
        is_capped = (gpu.float16_tflops or gpu.bfloat16_tflops or 0) < 2.1 * gpu.float32_tflops
        lasting = gpu.sustained_clock or (1.0 if is_capped else constants.sustained_clock)
        tensor = gpu.tensor_efficiency or (1.0 if is_capped else constants.tensor_efficiency)
        attention = gpu.attention_efficiency or tensor * constants.attention_efficiency
        clock = lasting if is_sustained else 1.0
        self._tensor, self._attention = tensor * clock, attention * clock
        self._float32 = gpu.float32_efficiency or constants.float32_efficiency
        hertz = gpu.clock_ghz * 1e9
        self.multiprocessors = gpu.multiprocessors or (
            gpu.float32_tflops * 1e12 / (_FLOPS_A_CYCLE * hertz)
        )
        self.cycles = self.multiprocessors * hertz  # of all multiprocessors
        self.cycle_seconds = 1 / hertz
        self.launch_seconds = constants.launch_microseconds * 1e-6
        self.bytes = (
            gpu.bandwidth_gb_s * 1e9 * (gpu.bandwidth_efficiency or constants.bandwidth_efficiency)
        )
        self.link_bytes = gpu.link_gb_s * 1e9 * (gpu.link_efficiency or constants.link_efficiency)

    def _uses_tensor_cores(self, precision: Precision) -> bool:
        name = precision[1] if uses_format(self.gpu, precision) else precision[0]
        return name == "tf32" or name.endswith(("16", "int8")) or name.startswith(_NARROW)

    def product_flops(self, precision: Precision) -> float:
        """Return the rate of a large matrix product."""
        share = self._tensor if self._uses_tensor_cores(precision) else self._float32
        return 1e12 * peak_tflops(self.gpu, precision) * share

    def attention_flops(self, precision: Precision) -> float:
        """Return the rate of the products in fused attention over long sequences."""
        share = self._attention if self._uses_tensor_cores(precision) else self._float32
        return 1e12 * peak_tflops(self.gpu, precision) * share
