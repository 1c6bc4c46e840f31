"""Sorts kernels by the model that times them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy

from fxsum.dag.kernels import Attention, Collective, Convolution, Kernel
from fxsum.simulate.kernels.attention import Attentions
from fxsum.simulate.kernels.collectives import Collectives
from fxsum.simulate.kernels.columns import Times
from fxsum.simulate.kernels.convolutions import Convolutions, DepthwiseConvolutions, is_depthwise
from fxsum.simulate.kernels.products import Products
from fxsum.simulate.kernels.rates import Rates
from fxsum.simulate.kernels.traffic import Traffic


class _Model(Protocol):
    def times(self, rates: Rates) -> Times: ...


def _model_for(kernel: Kernel) -> Callable[[Sequence[Kernel]], _Model]:
    detail = kernel.detail
    if isinstance(detail, Collective):
        return Collectives
    if not kernel.macs:
        return Traffic
    if isinstance(detail, Convolution):
        return DepthwiseConvolutions if is_depthwise(detail) else Convolutions
    return Attentions if isinstance(detail, Attention) else Products


class Table:
    """Kernels as columns of numbers, which can be timed on any GPU and under any constants."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        places = defaultdict(list)
        for at, kernel in enumerate(kernels):
            places[_model_for(kernel)].append(at)
        self._count = len(kernels)
        self._parts = [
            (numpy.array(own), model([kernels[at] for at in own])) for model, own in places.items()
        ]

    def times(self, rates: Rates) -> Times:
        columns = numpy.zeros((3, self._count))
        for places, model in self._parts:
            columns[:, places] = model.times(rates)
        return Times(*columns)
