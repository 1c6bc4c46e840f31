"""The time of collectives, by their size, their devices and the machines that they span."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy

from fxsum.dag.kernels import Collective, Kernel
from fxsum.simulate.kernels.columns import Array, Times, column, flags
from fxsum.simulate.kernels.rates import Rates

_FASTEST_PCIE_GB_S = 64


def _steps(collective: Collective) -> int:
    """Count the exchanges that follow one another. In a ring each waits for the one before."""
    if collective.kind in ("send", "all_to_all"):
        return 1
    return (collective.devices - 1) * (2 if collective.kind == "all_reduce" else 1)


class Collectives:
    def __init__(self, kernels: Sequence[Kernel]) -> None:
        details = [cast(Collective, kernel.detail) for kernel in kernels]
        self._nbytes = column(each.nbytes for each in details)
        self._moved = column(each.moved_bytes for each in details)
        self._devices = column(each.devices for each in details)
        self._reach = column(max(each.reach, each.devices) for each in details)
        self._steps = column(map(_steps, details))
        self._is_all_reduce = flags(each.kind == "all_reduce" for each in details)
        self._is_pairwise = flags(each.kind in ("send", "all_to_all") for each in details)
        self._is_direct = flags(each.is_direct for each in details)

    def _link_seconds(self, rates: Rates, local: Array) -> Array:
        """Return the time that the bytes take on the links among a machine's `local` devices."""
        gpu, constants = rates.gpu, rates.constants
        if gpu.link_gb_s <= _FASTEST_PCIE_GB_S:
            share = numpy.where(local > 2, constants.host_bridge_efficiency, 1)
        else:  # NCCL opens fewer channels for fewer peers, and does not fill the links
            share = 1 - constants.few_peers_loss / local.clip(2)
        seconds: Array = self._moved / (rates.link_bytes * share)
        if gpu.reduces_in_switch:  # each device sends the tensor once, and not twice
            once = self._nbytes * (1 + 1 / self._devices) / rates.link_bytes
            summed = numpy.minimum(seconds, once / constants.switch_efficiency)
            seconds = numpy.where(self._is_all_reduce, summed, seconds)
        return seconds

    def times(self, rates: Rates) -> Times:
        gpu, constants = rates.gpu, rates.constants
        local = (gpu.gpus_per_machine * self._devices / self._reach).clip(1, self._devices)
        machines = self._devices / local
        on_links = self._link_seconds(rates, local) * (local > 1)
        # A machine's devices share out a ring's traffic to the others. Pairs each send their own.
        leaving = numpy.where(
            self._is_pairwise,
            self._moved * (self._devices - local) / (self._devices - 1).clip(1),
            self._moved / local * (machines > 1),
        )
        on_network = leaving / (gpu.network_gb_s * 1e9 * constants.network_efficiency)
        sending = numpy.maximum(on_links, on_network)

        start = constants.collective_microseconds * 1e-6
        latency = start + self._steps * constants.hop_microseconds * 1e-6
        crossings = numpy.where(self._is_pairwise, 1, self._steps / local) * (machines > 1)
        # An all-reduce can take a tree, up and down, in place of the ring.
        crossings = numpy.where(
            self._is_all_reduce, numpy.minimum(crossings, 2 * numpy.log2(machines)), crossings
        )
        latency += crossings * (gpu.network_microseconds or constants.network_microseconds) * 1e-6
        # The message goes in chunks. With the best size, filling the pipeline costs such a root.
        filling = numpy.sqrt(sending * constants.chunk_microseconds * 1e-6)
        total = latency + sending + filling * (gpu.link_gb_s > _FASTEST_PCIE_GB_S)

        direct = constants.direct_microseconds * 1e-6 + on_links / constants.direct_efficiency
        is_direct = self._is_direct & self._is_all_reduce & (machines == 1)
        total = numpy.where(is_direct, numpy.minimum(total, direct), total) * (self._devices > 1)
        return Times(total, numpy.zeros_like(total), total)
