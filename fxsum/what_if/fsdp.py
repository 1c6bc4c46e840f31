"""FSDP2's buffers, made and freed when its hooks would. Tests hold this to torch's own tracker."""

from __future__ import annotations

from collections.abc import Callable, Iterable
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
from fxsum.what_if.buffers import Buffers
from fxsum.what_if.collectives import Group
from fxsum.what_if.weights import new_weight, replace_weights, resident_of, share_of


class Policy(NamedTuple):
    """How one module was, or is taken to be, given to `fully_shard`."""

    group: Group
    dtype: torch.dtype | None = None  # that its weights are gathered in
    reduce_dtype: torch.dtype | None = None  # that its gradients are sent in; None for their own
    reshards: bool = True  # after the forward pass
    replicas: int = 1


@dataclass(eq=False)
class _Unit:
    """The weights that are gathered together."""

    policy: Policy
    weights: list[Fake] = field(default_factory=list)
    gathered_bytes: int = 0
    arriving: Storage | None = None  # the all-gather's own buffer
    whole: Storage | None = None
    gradients: Storage | None = None  # this device's shards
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
    ) -> None:
        self.gradient_bytes: dict[Resident, int] = {}  # of this device's shards
        self._buffers = buffers
        self._units = {module: _Unit(policy) for module, policy in policies.items()}
        self._order: list[_Unit] = []  # as their forward passes ended
        self._depth = 0
        self._last_arrived: Storage | None = None  # which is kept while the next one is fetched
        self._last_sent: Storage | None = None
        halves: dict[int, Fake] = {}
        for weight, unit in self._owners(root):
            self._shard(weight, unit, converter, halves)
        replace_weights(root, halves)
        for module, unit in self._units.items():
            vars(module)["forward"] = partial(self._forward, unit, module.forward)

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
        if unit.whole is None and unit.arriving is None:
            unit.arriving = self._buffers.new(unit.gathered_bytes, "weights")
            unit.policy.group.send("all_gather", unit.gathered_bytes)

    def _gather(self, unit: _Unit, is_forward: bool) -> None:
        self._fetch(unit)
        if unit.arriving is not None:
            self._last_arrived = None
            unit.whole = self._buffers.new(unit.gathered_bytes, "weights")
            self._last_arrived, unit.arriving = unit.arriving if is_forward else None, None

    def _forward(self, unit: _Unit, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (dtype := unit.policy.dtype) is not None:
            args, kwargs = replaced(
                (args, kwargs), Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x
            )
        if unit.is_in_backward:  # checkpointing runs it again
            return plain(*args, **kwargs)
        self._gather(unit, is_forward=True)
        args, kwargs = self._watched(unit, (args, kwargs))
        self._depth += 1
        try:
            result = plain(*args, **kwargs)
        finally:
            self._depth -= 1
        if not self._depth:
            self._last_arrived = None
        if unit.policy.reshards:
            unit.whole = None
        self._order.append(unit)
        for _, output in tensors_by_path(result) if torch.is_grad_enabled() else ():
            if output.requires_grad:
                output.register_hook(lambda grad: self._before_backward(unit))
        return result

    def _watched(self, unit: _Unit, arguments: Any) -> Any:
        """Return the arguments with tensors whose gradients mark the end of the unit's backward."""
        tensors: list[Fake] = []
        replaced(arguments, Fake, tensors.append)
        learnt = {id(tensor): tensor for tensor in tensors if tensor.requires_grad}
        if not (learnt and torch.is_grad_enabled()):
            return arguments
        marked = _AfterBackward.apply(partial(self._after_backward, unit), *learnt.values())
        by_id = dict(zip(learnt, marked, strict=True))
        return replaced(arguments, Fake, lambda tensor: by_id.get(id(tensor), tensor))

    def _before_backward(self, unit: _Unit) -> None:
        if not unit.is_in_backward:
            unit.is_in_backward = True
            self._gather(unit, is_forward=False)
            while unit in self._order and self._order.pop() is not unit:
                pass
            if self._order:
                self._fetch(self._order[-1])

    def _after_backward(self, unit: _Unit) -> None:
        """Free the unit's whole weights, and swap its whole gradients for this device's shards."""
        policy, unit.whole, unit.is_in_backward = unit.policy, None, False
        kept = sent = 0
        learnt = [
            weight for weight in unit.weights if self._buffers.gradient_of(weight) is not None
        ]
        for weight in learnt:
            resident = resident_of(weight)
            self.gradient_bytes[resident] = resident.nbytes
            assert resident.dtype is not None
            kept += resident.nbytes
            sent += (
                resident.nbytes
                // resident.dtype.itemsize
                * (policy.reduce_dtype or weight.dtype).itemsize
            )
        if not learnt:
            return
        self._last_sent = None
        self._last_sent = self._buffers.new(sent * policy.group.devices, "temporaries")
        for weight in learnt:
            self._buffers.drop_gradient(weight)
        arrived = self._buffers.new(kept, "gradients")
        unit.gradients = unit.gradients or arrived
        policy.group.send("reduce_scatter", sent * policy.group.devices)
        if policy.replicas > 1:
            Group(policy.replicas, policy.replicas * policy.group.reach).send("all_reduce", sent)

    def end_backward(self) -> None:
        for unit in self._units.values():
            self._after_backward(unit)
            unit.arriving = None
        self._last_sent = None
        self._order.clear()
