"""Tensor subclasses that hold other tensors and have their own dispatch, as quantised ones do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.objects import attributes_of
from fxsum._utils.trees import replaced
from fxsum.fake.tensor import Fake


def is_wrapper(value: object) -> bool:
    kind = type(value)
    is_own = issubclass(kind, Tensor) and not issubclass(kind, Fake)
    return is_own and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def inner_tensors(wrapper: Any) -> list[Tensor]:
    """List the tensors that a wrapper holds."""
    if hasattr(wrapper, "__tensor_flatten__"):
        held = [getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]]
    else:
        held = list(attributes_of(wrapper).values())
    found: list[Tensor] = []
    replaced(held, Tensor, found.append)
    return found


def is_traced_through(value: Any) -> bool:
    """Whether it is a wrapper whose own code is to run, on the fake tensors inside it."""
    if not is_wrapper(value):
        return False
    held = inner_tensors(value)
    return value.layout is torch.jagged or any(
        isinstance(inner, Fake) or is_traced_through(inner) for inner in held
    )


def is_quantised(wrapper: Tensor) -> bool:
    """Whether most of a wrapper's bytes are integers or 8-bit floats, as packed weights are."""
    inner = max(inner_tensors(wrapper), key=stored_bytes, default=wrapper)
    if inner is not wrapper and is_wrapper(inner):
        return is_quantised(inner)
    return not inner.dtype.is_floating_point or inner.dtype.itemsize == 1


def rebuilt_over(wrapper: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """Make a wrapper like this one, around what `convert` gives for each tensor inside it."""

    def converted(inner: Tensor) -> Any:
        return rebuilt_over(inner, convert) if is_wrapper(inner) else convert(inner)

    kind, shape, strides = type(wrapper), wrapper.shape, wrapper.stride()
    if hasattr(wrapper, "__tensor_flatten__"):
        names, context = wrapper.__tensor_flatten__()
        inner = {name: replaced(getattr(wrapper, name), Tensor, converted) for name in names}
        return kind.__tensor_unflatten__(inner, context, shape, strides)
    copy = _torch.make_wrapper(kind, shape, strides, 0, None, wrapper.dtype)
    for name, value in attributes_of(wrapper).items():
        object.__setattr__(copy, name, replaced(value, Tensor, converted))
    return copy


def stored_bytes(tensor: Tensor) -> int:
    """Count the bytes that a tensor occupies. A wrapper's are those of its inner tensors."""
    if is_wrapper(tensor) and (inner := inner_tensors(tensor)):
        return sum(map(stored_bytes, inner))
    if tensor.layout is not torch.strided:
        return sum(map(stored_bytes, _torch.sparse_parts(tensor)))
    return tensor.numel() * tensor.dtype.itemsize
