"""Data parallelism of every kind: what a device keeps of the weights' state, and what it sends.

The traced FSDP, ZeRO and DDP of `what_if/` are the oracle that tests hold this to.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

from fxsum.dag.kernels import CollectiveKind, Kernel, collective, elementwise
from fxsum.dag.measurements import Measurements
from fxsum.plans.mesh import SENT, Group
from fxsum.plans.plan import Plan
from fxsum.simulate.cluster.parts import Part

_ELEMENT_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
_FLOAT32 = 4


class Load(NamedTuple):
    """The bytes that some weights cause on one device."""

    stored: int = 0
    whole: int = 0  # in the dtype that they compute in
    gradients: int = 0  # that the device keeps
    sent: int = 0  # its whole gradients, in the dtype that they are added up in
    stepped: int = 0  # that its optimizer updates
    stepped_elements: int = 0
    masters: int = 0  # float32 copies, which count as the optimizer's state
    updated: int = 0  # the part of `whole` that is trained


def total_of(loads: Iterable[Load]) -> Load:
    return Load(*map(sum, zip(*loads, strict=True)))


class Traffic(NamedTuple):
    forward: tuple[Kernel, ...]
    backward: tuple[Kernel, ...]
    after: tuple[Kernel, ...]


class Sharding:
    """A plan's data parallelism, for a report that was traced without any.

    `own_dtype` is the model's, before FSDP's mixed precision.
    """

    def __init__(self, replica: Measurements, plan: Plan, own_dtype: str) -> None:
        self._weights, self._own_dtype = replica.weights, own_dtype
        self._plan, self._mesh = plan, plan.mesh
        spread = replica.experts if plan.mesh.expert > 1 else ()
        self._experts = {place for layer in spread for place in layer.weights}
        self._loads = cache(self._by_kind)
        is_syncing = plan.framework.syncs_each_micro_batch or plan.mesh.is_zero
        # torchtitan's pipelines gather once in a step, and send gradients once.
        self.stays_gathered = plan.mesh.shards_weights and plan.mesh.pipeline > 1
        self.reduces_once = self.stays_gathered or not is_syncing

    def stored_dtype(self, place: int) -> str:
        """Name the dtype that a weight is kept in. FSDP's mixed precision computes in another."""
        weight, mesh = self._weights[place], self._mesh
        is_mixed = mesh.shards_weights and self._plan.autocast and not weight.is_buffer
        if not is_mixed or _ELEMENT_BYTES.get(weight.dtype, _FLOAT32) >= _FLOAT32:
            return weight.dtype
        upcasts = weight.trainable and self._plan.framework.has_float32_shards and not mesh.is_zero
        return "float32" if upcasts else self._own_dtype

    def load_of_weight(self, place: int) -> Load:
        weight, mesh, framework = self._weights[place], self._mesh, self._plan.framework
        size = _ELEMENT_BYTES.get(weight.dtype)
        if weight.is_buffer:
            return Load(weight.nbytes)
        shards = mesh.holders(place in self._experts)[0].devices
        elements, stored = weight.nbytes // (size or 1), weight.nbytes
        kept_size = _ELEMENT_BYTES.get(self.stored_dtype(place), 1)
        if mesh.shards_weights:
            stored = elements * kept_size // shards
        if not weight.trainable:
            return Load(stored, weight.nbytes)
        has_master = kept_size < _FLOAT32 and (mesh.is_zero or framework.has_float32_gradients)
        own = elements // shards if mesh.is_zero or mesh.shards_weights else elements
        sent = elements * (_FLOAT32 if framework.has_float32_gradients else kept_size)
        gradients = sent // shards if mesh.shards_weights or mesh.sharding == "zero2" else sent
        stepped = own * (_FLOAT32 if has_master else kept_size)
        masters = stepped if has_master else 0
        return Load(stored, weight.nbytes, gradients, sent, stepped, own, masters, weight.nbytes)

    def _by_kind(self, part: Part) -> tuple[Load, Load]:
        """Return the load of a part's other weights, and that of its spread experts."""
        loads: tuple[list[Load], list[Load]] = [], []
        for place in part.weights:
            loads[place in self._experts].append(self.load_of_weight(place))
        return total_of(loads[0]), total_of(loads[1])

    def load_of(self, part: Part) -> Load:
        return total_of(self._loads(part))

    def _collective(
        self, kind: CollectiveKind, nbytes: int, group: Group, once: bool
    ) -> list[Kernel]:
        if not nbytes or group.devices == 1:
            return []
        return [collective(kind, nbytes, group.devices, group.reach, overlaps=True, is_once=once)]

    def _unit_traffic(self, part: Part) -> Iterator[Traffic]:
        """Yield FSDP's collectives for a part. What lies outside the blocks stays gathered."""
        for is_expert, load in enumerate(self._loads(part)):
            shards, copies = self._mesh.holders(bool(is_expert))
            gather = self._collective("all_gather", load.whole, shards, self.stays_gathered)
            again = gather if part.block and not self.stays_gathered else []
            reduce = self._collective("reduce_scatter", load.sent, shards, self.reduces_once)
            reduce += self._collective("all_reduce", load.gradients, copies, self.reduces_once)
            yield Traffic(tuple(gather), (*again, *reduce), ())

    def _bucket_traffic(self, parts: Sequence[Part]) -> Iterator[Traffic]:
        """Yield the collectives of DDP and of ZeRO's first two stages."""
        framework, kinds = self._plan.framework, dict(SENT[str(self._mesh.sharding)])
        if framework.has_float32_gradients and "all_gather" in kinds:
            kinds = {"reduce_scatter": True, "all_gather": True}  # each device needs only its shard
        for is_expert in False, True:
            load = total_of(self._loads(part)[is_expert] for part in parts)
            group = self._mesh.holders(is_expert)[0]
            for kind, is_once in kinds.items():
                nbytes = load.updated if kind == "all_gather" else load.sent
                sent = tuple(self._collective(kind, nbytes, group, is_once))
                is_hidden = framework.overlaps_gradients and kind != "all_gather"
                yield Traffic((), sent, ()) if is_hidden else Traffic((), (), sent)

    def traffic_of(self, parts: Sequence[Part]) -> Traffic:
        """Return the kernels that data parallelism and accumulation add to a stage's parts."""
        load, found = total_of(map(self.load_of, parts)), []
        if self._mesh.shards_weights:
            units = Counter(parts).items()
            found += [it for part, count in units for it in list(self._unit_traffic(part)) * count]
        elif self._mesh.sharding:
            found += self._bucket_traffic(parts)
        if self._plan.framework.has_float32_gradients:
            # The products add to the buffer themselves. It is read for its norm, and cleared.
            adding = elementwise(load.gradients, max(load.gradients - load.updated, 0))
            found.append(Traffic((), (adding,), (elementwise(load.stepped, load.gradients),)))
        elif self._plan.accumulation > 1:
            added = load.sent if self.reduces_once else load.gradients
            found.append(Traffic((), (elementwise(2 * added, added),), ()))
        return Traffic(*(tuple(chain(*it)) for it in zip(((), (), ()), *found, strict=True)))
