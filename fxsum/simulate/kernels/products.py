"""The time of matrix products: a roofline, with the losses that shapes and formats bring."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy

from fxsum.dag.kernels import ALIGNED, Kernel, Product, Recurrence
from fxsum.simulate.kernels.columns import Labels, Times, column, flags, overlapped
from fxsum.simulate.kernels.rates import Rates, precision_of, uses_format

TILE = 128  # the rows and columns that one multiprocessor works on at a time
_FEWEST_TILED_ROWS = 16  # with fewer, a kernel only streams the other operand
_LONGEST_WALK = 8192  # along the inner side; idle multiprocessors share out a longer one
_QUANTISED = ("fp8", "fp4", "int8")


def _product_of(kernel: Kernel) -> Product:
    """Return a kernel's matrices. Those of an operator with a rule of its own count as square."""
    detail = kernel.detail
    if isinstance(detail, Product):
        return detail
    if isinstance(detail, Recurrence):
        return Product(detail.steps, detail.rows, detail.columns, detail.inner)
    side = round(kernel.macs ** (1 / 3))
    return Product(1, side, side, side)


class Products:
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        products = list(map(_product_of, kernels))
        sides = numpy.array([each[:4] for each in products], float).clip(1)
        self._matrices, _, self._columns, self._inner = sides.T
        self._macs = column(kernel.macs for kernel in kernels)
        self._rows = self._macs / (self._matrices * self._columns * self._inner)
        self._bytes = column(kernel.read_bytes + kernel.written_bytes for kernel in kernels)
        self._precisions = Labels(map(precision_of, kernels))
        self._launches = column(
            kernel.detail.steps if isinstance(kernel.detail, Recurrence) else 1
            for kernel in kernels
        )
        self._is_grouped = flags(each.is_grouped for each in products)
        self._is_packed = flags(bool(each.weight_format) for each in products)
        self._may_quantise = flags(each.compute_format in _QUANTISED for each in products)
        self._extra_loads = column(
            ALIGNED / max(each.alignment, 1) - 1
            if each.rows > _FEWEST_TILED_ROWS and (kernel.dtype != "float32" or each.compute_format)
            else 0
            for kernel, each in zip(kernels, products, strict=True)
        )

    def times(self, rates: Rates) -> Times:
        constants = rates.constants
        quantises = self._may_quantise & (self._precisions.map(partial(uses_format, rates.gpu)) > 0)
        unpacks = self._is_packed & ~quantises

        row_edge = numpy.where(self._is_grouped, constants.expert_edge, constants.tile_edge)
        area = self._matrices * (self._rows + row_edge) * (self._columns + constants.tile_edge)
        # In the last wave of tiles some multiprocessors are idle.
        idle = constants.idle_wave * rates.multiprocessors * TILE**2 * self._launches
        idle *= numpy.minimum(self._matrices * self._rows / TILE, 1)
        idle *= numpy.minimum(self._columns / TILE, 1)
        walked = numpy.minimum(self._inner, _LONGEST_WALK)
        flops = 2 * (area * (self._inner + constants.ramp_edge) + idle * walked)
        share = numpy.where(self._is_grouped, constants.grouped_efficiency, 1)
        share *= numpy.where(quantises, constants.quantised_efficiency, 1)
        compute = flops / (self._precisions.map(rates.product_flops) * share)
        compute += self._macs * self._extra_loads * constants.unaligned_cycles / rates.cycles

        memory = self._bytes / (rates.bytes * constants.product_bandwidth_efficiency)
        total = overlapped(compute, memory, constants.product_overlap)
        # However few the tiles, each walks its inner side step by step.
        walking = self._launches * walked * constants.inner_cycles * rates.cycle_seconds
        total = overlapped(total, walking, constants.product_overlap)
        total += self._launches * constants.product_start_cycles * rates.cycle_seconds
        total += unpacks * constants.unpack_microseconds * 1e-6
        # A kernel of its own finds the scales of the activations, and rounds them.
        rounding = self._matrices * self._rows * self._inner * constants.rounding_cycles
        total += quantises * (
            constants.product_start_cycles * rates.cycle_seconds + rounding / rates.cycles
        )
        return Times(total, compute, memory)
