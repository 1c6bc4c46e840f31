"""The time of convolutions, which cuDNN runs as products unless they are depthwise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy

from fxsum.dag.kernels import HALVES, Convolution, Kernel
from fxsum.simulate.kernels.columns import Labels, Times, column, flags, overlapped
from fxsum.simulate.kernels.rates import Rates, precision_of
from fxsum.simulate.kernels.traffic import byte_seconds

_WIDEST_TUNED = 7 * 7  # of the depthwise windows that cuDNN has a fast kernel for
_CHANNELS_A_LOAD = 8  # in half precision; cuDNN pads other counts in a copy


def is_depthwise(convolution: Convolution) -> bool:
    return convolution.groups > 1 and convolution.in_channels == 1


class Convolutions:
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        details = [cast(Convolution, kernel.detail) for kernel in kernels]
        sides = numpy.array([each[:5] for each in details], float).clip(1)
        self._groups, self._positions, self._outputs, self._inputs, self._window = sides.T
        self._bytes = column(kernel.read_bytes + kernel.written_bytes for kernel in kernels)
        self._precisions = Labels(map(precision_of, kernels))
        self._is_weight_gradient = flags(k.name.endswith("backward_weight") for k in kernels)
        is_half = flags(kernel.dtype in HALVES for kernel in kernels)
        self._is_reordered = is_half & flags(k.layout == "channels first" for k in kernels)
        self._is_padded = (
            is_half
            & (self._groups == 1)
            & (self._outputs % _CHANNELS_A_LOAD + self._inputs % _CHANNELS_A_LOAD > 0)
        )

    def times(self, rates: Rates) -> Times:
        constants = rates.constants
        edge = numpy.where(self._groups > 1, constants.group_edge, constants.channel_edge)
        flops = 2 * self._groups * self._positions * self._window
        flops *= (self._outputs + edge) * (self._inputs + edge)
        share = numpy.where(self._is_weight_gradient, constants.weight_gradient_efficiency, 1)
        compute = flops / (self._precisions.map(rates.product_flops) * share)
        streaming = self._bytes * byte_seconds(self._bytes, rates)
        memory = streaming / constants.convolution_bandwidth_efficiency
        # Tensor cores want the channels last, so cuDNN reorders the images there and back.
        copies = numpy.where(self._window > 1, constants.reorder_passes, constants.pointwise_passes)
        copies = numpy.where(self._is_reordered, copies, 0) + self._is_padded * constants.pad_passes
        total = overlapped(compute, memory, constants.convolution_overlap) + copies * streaming
        return Times(total + rates.launch_seconds, compute, memory + copies * streaming)


class DepthwiseConvolutions:
    """Tensor cores are no help to these, so their arithmetic is in cycles."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        self._macs = column(kernel.macs for kernel in kernels)
        self._bytes = column(kernel.read_bytes + kernel.written_bytes for kernel in kernels)
        self._is_first = flags(kernel.layout == "channels first" for kernel in kernels)
        self._is_wide = flags(cast(Convolution, k.detail).window > _WIDEST_TUNED for k in kernels)
        self._is_backward = flags("backward" in kernel.name for kernel in kernels)

    def times(self, rates: Rates) -> Times:
        constants = rates.constants
        last = numpy.where(
            self._is_wide, constants.wide_depthwise_cycles, constants.depthwise_cycles
        )
        cycles = numpy.where(self._is_first, constants.depthwise_first_cycles, last)
        cycles /= numpy.where(self._is_backward, constants.depthwise_backward_efficiency, 1)
        compute = self._macs * cycles / rates.cycles
        memory = self._bytes * byte_seconds(self._bytes, rates)
        memory /= constants.depthwise_bandwidth_efficiency
        total = overlapped(compute, memory, constants.convolution_overlap)
        return Times(total + rates.launch_seconds, compute, memory)
