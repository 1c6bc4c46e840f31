"""The time of fused attention, from a prefill to decoding over a long cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy

from fxsum.dag.kernels import Attention, Kernel
from fxsum.simulate.kernels.columns import Labels, Times, column, flags
from fxsum.simulate.kernels.products import TILE
from fxsum.simulate.kernels.rates import Rates, precision_of

_BACKWARD_WORK = 2.5  # five products against two


class Attentions:
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        details = [cast(Attention, kernel.detail) for kernel in kernels]
        self._queries = column(max(each.queries, 1) for each in details)
        self._heads = column(max(each.batch * each.heads, 1) for each in details)
        self._kv_heads = column(max(each.batch * each.kv_heads, 1) for each in details)
        self._keys = column(each.keys * each.computed_share for each in details)  # of a query
        self._widths = column(each.key_width + each.value_width for each in details)
        self._bytes = column(kernel.read_bytes + kernel.written_bytes for kernel in kernels)
        self._precisions = Labels(map(precision_of, kernels))
        self._dtypes = Labels((kernel.dtype, "") for kernel in kernels)
        self._is_quantised = flags(bool(each.compute_format) for each in details)
        self._has_mask = flags(each.has_mask for each in details)
        self._is_backward = flags(kernel.name.endswith("backward") for kernel in kernels)

    def times(self, rates: Rates) -> Times:
        constants = rates.constants
        # The queries of heads that share their keys fill one tile.
        rows = self._heads * self._queries + self._kv_heads * constants.query_edge
        # The last wave leaves multiprocessors idle. With few queries the keys are split instead.
        idle = constants.idle_attention_wave * rates.multiprocessors
        rows += idle * numpy.minimum(self._queries, TILE)
        scores = rows * (self._keys + constants.key_edge)
        wide = 1 / self._dtypes.map(rates.attention_flops)
        gain = wide - 1 / self._precisions.map(rates.attention_flops)
        products = 2 * scores * self._widths * (wide - gain * constants.fp8_attention_gain)
        compute = products + scores * constants.score_cycles / rates.cycles
        tiles = self._kv_heads + self._heads * self._queries / TILE
        compute += tiles * constants.attention_tile_cycles / rates.cycles
        compute *= numpy.where(
            self._is_backward, _BACKWARD_WORK / constants.attention_backward_efficiency, 1
        )
        compute /= numpy.where(self._has_mask, constants.masked_attention_efficiency, 1)

        memory = self._bytes / rates.bytes
        total = compute + memory + constants.attention_start_cycles * rates.cycle_seconds
        # Over an 8-bit cache, a kernel of its own rounds the queries.
        rounding = self._heads * self._queries * self._widths / 2 * constants.rounding_cycles
        total += self._is_quantised * (rates.launch_seconds + rounding / rates.cycles)
        return Times(total, compute, memory)
