"""Follows the tensors that a model's saved-tensor hooks move to the host, as `save_on_cpu` does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum.fake.devices import on_the_cpu
from fxsum.fake.storage import Storage
from fxsum.fake.tensor import Fake, make_fake


class _HostStorage(Storage):
    """It is on no timeline, as it takes none of the device's memory."""

    __slots__ = ()


def _names_the_host(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name == "to":
        places = (*args[1:2], kwargs.get("device"))
        return any(
            isinstance(place, str | torch.device) and str(place) == "cpu" for place in places
        )
    return name in ("cpu", "pin_memory") or "pin_memory" in kwargs or kwargs.get("device") == "cpu"


class _MovesToHost(_torch.FunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_move = _names_the_host(name, args, kwargs)
        args, kwargs = on_the_cpu(name, args, kwargs)
        result = args[0] if name == "pin_memory" else func(*args, **kwargs)
        if is_move and isinstance(result, Fake):
            layout = result.fx_layout
            return make_fake(layout, _HostStorage(layout.span, result.fx_storage.contents))
        return result


def following_moves(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> Any:
    """Return hooks that do as these, and that keep what they move to the host off the timeline."""

    def packed(tensor: Tensor) -> Any:
        with _MovesToHost(), _torch.with_function_modes():
            return pack(tensor)

    def unpacked(kept: Any) -> Tensor:
        tensor = unpack(kept)
        is_on_host = isinstance(tensor, Fake) and isinstance(tensor.fx_storage, _HostStorage)
        return tensor.clone() if is_on_host else tensor

    return torch.autograd.graph.saved_tensors_hooks(packed, unpacked)
