"""FSDP2's buffers, made and freed when its hooks would. Tests hold this to torch's own tracker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxsum import _torch
from fxsum._utils.trees import replaced, tensors_by_path
from fxsum.fake.conversion import Converter
from fxsum.fake.storage import Resident, Storage
from fxsum.fake.tensor import Fake, alias_of
from fxsum.plans.mesh import Group
from fxsum.what_if.buffers import Buffers
from fxsum.what_if.parallel.collectives import send
from fxsum.what_if.weights import new_weight, replace_weights, resident_of, share_of

_ALONE = Group(1, 1)


class Policy(NamedTuple):
    """How one module was, or is taken to be, given to `fully_shard`."""

    group: Group
    dtype: torch.dtype | None = None  # that its weights are gathered in
    reduce_dtype: torch.dtype | None = None  # that its gradients are sent in; None for their own
    output_dtype: torch.dtype | None = None
    casts_inputs: bool = True
    # The devices that share a weight after forward. By default all do, unless it is the root's.
    reshards_to: int | None = None
    replicas: Group = _ALONE  # the devices that have the same shards
    offloads: bool = False  # shards, their gradients and the optimizer are on the host
    key: int | None = None  # the same for modules that are gathered together
    forward_prefetch: tuple[int, ...] = ()  # other modules' keys
    backward_prefetch: tuple[int, ...] = ()
    shard_dtype: torch.dtype | None = None  # that trainable shards are kept in; None for their own


def policy_of(unit: _torch.FsdpUnit) -> Policy:
    """Return the policy of a module that the user has given to `fully_shard`."""
    mixed, replicas = unit.policy, Group(unit.replicas, unit.replicas * unit.reach)
    return Policy(
        Group(unit.shards, unit.reach), mixed.param_dtype, mixed.reduce_dtype, mixed.output_dtype,
        mixed.cast_forward_inputs, unit.reshards_to, replicas, unit.offloads, unit.key,
        unit.forward_prefetch, unit.backward_prefetch,
    )  # fmt: skip


@dataclass(eq=False)
class _Streams:
    """What the units under one root share."""

    order: list[_Unit] = field(default_factory=list)  # as their forward passes ended
    depth: int = 0
    last_arrived: Storage | None = None  # which is kept while the next one is fetched
    last_sent: Storage | None = None


@dataclass(eq=False)
class _Unit:
    """The weights that are gathered together."""

    policy: Policy
    streams: _Streams
    reshards_to: int
    modules: list[nn.Module] = field(default_factory=list)
    to_run: set[nn.Module] = field(default_factory=set)  # those of them that forward has yet to end
    weights: list[Fake] = field(default_factory=list)
    gathered_bytes: int = 0
    arriving: Storage | None = None  # the all-gather's own buffer
    whole: Storage | None = None
    part: Storage | None = None  # what is kept after forward, if fewer devices share it then
    gradients: Storage | None = None  # this device's shards
    unsent: Storage | None = None  # whole gradients that earlier micro-batches have added up
    turns: list[int] = field(default_factory=list)  # its places in the streams' order
    is_in_backward: bool = False


class _AfterBackward(torch.autograd.Function):
    """Calls a function once a module's backward pass has reached its inputs."""

    @staticmethod
    def forward(ctx: Any, then: Callable[[], None], *inputs: Any) -> Any:
        ctx.then = then
        ctx.set_materialize_grads(False)
        return tuple(map(alias_of, inputs))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        ctx.then()
        return None, *grads


class Fsdp:
    """Shards a model's weights, and gathers each unit's around its calls."""

    def __init__(
        self,
        root: nn.Module,
        policies: dict[nn.Module, Policy],
        converter: Converter,
        buffers: Buffers,
        reduces_once: bool,
    ) -> None:
        self._reduces_once, self._syncs = reduces_once, True
        self.gradient_bytes: dict[Resident, int] = {}  # of this device's shards
        self._buffers = buffers
        self._units: dict[nn.Module, _Unit] = {}
        self._by_key: dict[int, _Unit] = {}
        self._add_units(root, policies)
        halves: dict[int, Fake] = {}
        for weight, unit in self._owners(root):
            self._shard(weight, unit, converter, halves)
        replace_weights(root, halves)
        for module in self._units:
            vars(module)["forward"] = partial(self._forward, module, module.forward)

    @contextmanager
    def earlier_micro_batch(self) -> Iterator[None]:
        """Inside runs a micro-batch that is not its step's last."""
        self._syncs = not self._reduces_once
        yield
        self._syncs = True

    def _add_units(self, root: nn.Module, policies: dict[nn.Module, Policy]) -> None:
        pending: list[tuple[nn.Module, _Streams | None]] = [(root, None)]
        for module, streams in pending:
            if (policy := policies.get(module)) and module not in self._units:
                reshards_to = policy.reshards_to or (policy.group.devices if streams else 1)
                new = _Unit(policy, streams or _Streams(), reshards_to)
                unit = self._units[module] = self._by_key.setdefault(policy.key or id(module), new)
                unit.modules.append(module)
                streams = unit.streams
            pending += [(child, streams) for child in module.children()]

    def _owners(self, root: nn.Module) -> Iterable[tuple[Fake, _Unit]]:
        """Give each weight to the nearest unit around it. A tied one goes to the outermost."""
        found: dict[int, tuple[Fake, _Unit]] = {}
        pending = [(root, self._units.get(root))]
        for module, unit in pending:
            for weight in vars(module)[_torch.PARAMETERS].values() if unit else ():
                weight = _torch.local_part(weight) if _torch.is_dtensor(weight) else weight
                if isinstance(weight, Fake) and unit:
                    is_tied = found.setdefault(id(weight), (weight, unit))[1] is not unit
                    found[id(weight)] = weight, self._units.get(root, unit) if is_tied else unit
            pending += [(child, self._units.get(child, unit)) for child in module.children()]
        return found.values()

    @staticmethod
    def _shard(weight: Fake, unit: _Unit, converter: Converter, halves: dict[int, Fake]) -> None:
        resident, shape, policy = resident_of(weight), weight.fx_layout.shape, unit.policy
        shard = gathered = share_of(resident.nbytes, shape, policy.group.devices)
        resident.nbytes, resident.dtype, resident.shards = shard, weight.dtype, policy.group.devices
        resident.is_on_host = policy.offloads
        if policy.shard_dtype and weight.requires_grad:
            resident.dtype = policy.shard_dtype
            resident.nbytes = shard * policy.shard_dtype.itemsize // weight.itemsize
        if policy.dtype not in (None, weight.dtype) and weight.is_floating_point():
            assert policy.dtype is not None
            half = halves[id(weight)] = new_weight(
                converter, shape, policy.dtype, weight.requires_grad
            )
            half.fx_storage.resident = resident
            gathered = shard if resident.stored_as else shard * half.itemsize // weight.itemsize
            weight = half
        unit.weights.append(weight)
        unit.gathered_bytes += gathered * policy.group.devices

    def _fetch(self, unit: _Unit) -> None:
        if unit.weights and unit.whole is None and unit.arriving is None:
            unit.arriving = self._buffers.new(unit.gathered_bytes, "weights")
            group = unit.policy.group
            group = group if unit.part is None else Group(unit.reshards_to, unit.reshards_to)
            send(group, "all_gather", unit.gathered_bytes)

    def _prefetch(self, keys: Iterable[int]) -> None:
        for unit in filter(None, map(self._by_key.get, keys)):
            self._fetch(unit)

    def _gather(self, unit: _Unit, is_forward: bool) -> None:
        self._fetch(unit)
        if unit.arriving is not None:
            unit.whole, unit.part = self._buffers.new(unit.gathered_bytes, "weights"), None
            unit.streams.last_arrived, unit.arriving = unit.arriving if is_forward else None, None

    def _forward(
        self, module: nn.Module, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        unit = self._units[module]
        policy, streams = unit.policy, unit.streams
        if policy.casts_inputs:
            args, kwargs = _cast((args, kwargs), policy.dtype)
        if unit.is_in_backward:  # checkpointing runs it again
            return _cast(plain(*args, **kwargs), policy.output_dtype)
        if not unit.to_run:
            unit.to_run.update(unit.modules)
            self._gather(unit, is_forward=True)
            args, kwargs = self._watched(unit, (args, kwargs))
            self._prefetch(policy.forward_prefetch)
        streams.depth += 1
        try:
            result = plain(*args, **kwargs)
        finally:
            streams.depth -= 1
            unit.to_run.discard(module)
        if not unit.to_run:
            self._after_forward(unit, result)
        return _cast(result, policy.output_dtype)

    def _after_forward(self, unit: _Unit, result: Any) -> None:
        if 1 < unit.reshards_to < unit.policy.group.devices:
            unit.part = self._buffers.new(unit.gathered_bytes // unit.reshards_to, "weights")
        if unit.reshards_to > 1:
            unit.whole = None
        if not unit.streams.depth:
            unit.streams.last_arrived = None
        if unit.weights:
            unit.turns.append(len(unit.streams.order))
            unit.streams.order.append(unit)
        for _, output in tensors_by_path(result) if torch.is_grad_enabled() else ():
            if output.requires_grad:
                output.register_hook(lambda grad: self._before_backward(unit))

    def _watched(self, unit: _Unit, arguments: Any) -> Any:
        """Return the arguments with tensors whose gradients mark the end of the unit's backward."""
        tensors: list[Fake] = []
        replaced(arguments, Fake, tensors.append)
        learnt = {id(tensor): tensor for tensor in tensors if tensor.requires_grad}
        if not (learnt and unit.weights and torch.is_grad_enabled()):
            return arguments
        marked = _AfterBackward.apply(partial(self._after_backward, unit), *learnt.values())
        by_id = dict(zip(learnt, marked, strict=True))
        return replaced(arguments, Fake, lambda tensor: by_id.get(id(tensor), tensor))

    def _before_backward(self, unit: _Unit) -> None:
        if not unit.is_in_backward:
            unit.is_in_backward = True
            self._gather(unit, is_forward=False)
            self._prefetch(unit.policy.backward_prefetch)
            if not unit.policy.backward_prefetch and unit.turns and (turn := unit.turns.pop()):
                self._fetch(unit.streams.order[turn - 1])

    def _after_backward(self, unit: _Unit) -> None:
        """Free the unit's whole weights, and swap its whole gradients for this device's shards."""
        policy, unit.whole, unit.is_in_backward = unit.policy, None, False
        kept = sent = 0
        learnt = [
            weight for weight in unit.weights if self._buffers.gradient_of(weight) is not None
        ]
        for weight in learnt:
            resident = resident_of(weight)
            self.gradient_bytes[resident] = 0 if policy.offloads else resident.nbytes
            assert resident.dtype is not None
            kept += resident.nbytes
            sent += (
                resident.nbytes
                // resident.dtype.itemsize
                * (policy.reduce_dtype or weight.dtype).itemsize
            )
        if not learnt:
            return
        whole = sent * policy.group.devices
        if not self._syncs or unit.unsent:
            unit.unsent = unit.unsent or self._buffers.new(whole, "gradients")
            self._drop_gradients_of(learnt)
        if not self._syncs:
            return
        unit.streams.last_sent = None
        unit.streams.last_sent, unit.unsent = self._buffers.new(whole, "temporaries"), None
        self._drop_gradients_of(learnt)
        arrived = self._buffers.new(kept, "gradients")
        unit.gradients = None if policy.offloads else unit.gradients or arrived
        send(policy.group, "reduce_scatter", whole, is_once=self._reduces_once)
        send(policy.replicas, "all_reduce", sent, is_once=self._reduces_once)

    def _drop_gradients_of(self, weights: list[Fake]) -> None:
        for weight in weights:
            self._buffers.drop_gradient(weight)

    def end_backward(self) -> None:
        for unit in self._by_key.values():
            self._after_backward(unit)
        for unit in self._by_key.values():
            unit.arriving = unit.part = unit.streams.last_sent = None
            unit.streams.order.clear()
            unit.turns.clear()

    def drop_gradients(self) -> None:
        for unit in self._by_key.values():
            unit.gradients = None


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    return replaced(value, Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x)
