"""Weights that accelerate or diffusers keep off the GPU, and bring there for a call.

Their hooks would read real weights from the disk or from pinned memory. On the model's copy they
are switched off, and buffers are made and freed when they would move the weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from fxsum.fake.storage import Storage
from fxsum.fake.tensor import Fake
from fxsum.what_if.buffers import Buffers


class _Offloaded:
    """Weights that come to the device together."""

    def __init__(self, tensors: Iterable[Tensor], buffers: Buffers) -> None:
        fakes = (tensor for tensor in tensors if isinstance(tensor, Fake))
        residents = {fake.fx_storage.resident: None for fake in fakes}
        self._residents = [resident for resident in residents if resident is not None]
        for resident in self._residents:
            resident.is_on_host = True
        self._buffers = buffers
        self._on_device: Storage | None = None

    def load(self) -> None:
        if self._on_device is None:
            nbytes = sum(resident.nbytes for resident in self._residents)
            self._on_device = self._buffers.new(nbytes, "weights")

    def free(self) -> None:
        self._on_device = None

    def around(self, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.load()
        try:
            return plain(*args, **kwargs)
        finally:
            self.free()


def _accelerates_hooks(module: nn.Module) -> Iterator[Any]:
    hooks = [vars(module)["_hf_hook"]] if "_hf_hook" in vars(module) else []
    for hook in hooks:
        hooks += getattr(hook, "hooks", ())
        if getattr(hook, "offload", False) is True:
            yield hook


def _diffusers_groups(module: nn.Module) -> Iterator[Any]:
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
    return (hook.group for hook in hooks.values() if hasattr(hook, "next_group"))


def follow_offloading(modules: Iterable[nn.Module], buffers: Buffers, is_training: bool) -> bool:
    """Take over the modules' offloading hooks, and return whether there are any.

    In training the weights count as on the device, since autograd keeps them there.
    """
    found, groups = False, dict[int, Any]()
    for module in modules:
        attributes = vars(module)
        if "_hf_hook" not in attributes and "_diffusers_hook" not in attributes:
            continue
        groups |= {id(group): group for group in _diffusers_groups(module)}
        for hook in _accelerates_hooks(module):
            found, hook.offload, deep = True, False, hook.place_submodules
            tensors = [
                *module.parameters(deep),
                *(module.buffers(deep) if hook.offload_buffers else ()),
            ]
            if not is_training:
                attributes["forward"] = partial(_Offloaded(tensors, buffers).around, module.forward)
    for group in groups.values():
        tensors = [*group.parameters, *group.buffers]
        for module in group.modules:
            tensors += (*module.parameters(), *module.buffers())
        weights = _Offloaded(() if is_training else tensors, buffers)
        group.onload_, group.offload_, group.stream = weights.load, weights.free, None
    return found or bool(groups)
