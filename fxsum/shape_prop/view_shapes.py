"""Shape rules for the commonest views. Anything unusual, errors too, is left to the meta kernel."""

from __future__ import annotations

from math import prod
from typing import Any

from fxsum.fake.layout import Layout, dense_strides
from fxsum.shape_prop.shapes import Alias, shape_rule


@shape_rule("aten::permute")
def _permute(op: Any, tensor: Layout, dims: list[int]) -> Any:
    rank = len(tensor.shape)
    if sorted(dim + rank if dim < 0 else dim for dim in dims) != list(range(rank)):
        return NotImplemented
    return Alias([tensor.shape[n] for n in dims], [tensor.strides[n] for n in dims], tensor.offset)


@shape_rule("aten::transpose")
def _transpose(op: Any, tensor: Layout, first: int, second: int) -> Any:
    shape, strides = list(tensor.shape), list(tensor.strides)
    if not -len(shape) <= min(first, second) <= max(first, second) < len(shape):
        return NotImplemented
    for numbers in (shape, strides):
        numbers[first], numbers[second] = numbers[second], numbers[first]
    return Alias(shape, strides, tensor.offset)


@shape_rule("aten::t")
def _matrix_transpose(op: Any, tensor: Layout) -> Any:
    return _transpose(op, tensor, 0, 1) if len(tensor.shape) == 2 else NotImplemented


@shape_rule("aten::detach", "aten::alias")
def _alias(op: Any, tensor: Layout) -> Any:
    return Alias(tensor.shape, tensor.strides, tensor.offset)


@shape_rule("aten::view", "aten::_unsafe_view")
def _view(op: Any, tensor: Layout, sizes: Any) -> Any:
    if type(sizes) is not list or not tensor.numel or not tensor.is_contiguous:
        return NotImplemented
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes = [tensor.numel // -prod(sizes) if size == -1 else size for size in sizes]
    if prod(sizes) != tensor.numel or min(sizes, default=1) < 1:
        return NotImplemented
    return Alias(sizes, dense_strides(tuple(sizes)), tensor.offset)


@shape_rule("aten::unsqueeze")
def _unsqueeze(op: Any, tensor: Layout, dim: int) -> Any:
    shape, strides, rank = list(tensor.shape), list(tensor.strides), len(tensor.shape)
    if not -rank - 1 <= dim <= rank:
        return NotImplemented
    dim %= rank + 1
    strides.insert(dim, shape[dim] * strides[dim] if dim < rank else 1)
    shape.insert(dim, 1)
    return Alias(shape, strides, tensor.offset)


@shape_rule("aten::expand")
def _expand(op: Any, tensor: Layout, sizes: list[int], **_: bool) -> Any:
    if len(sizes) != len(tensor.shape):
        return NotImplemented
    shape, strides = list(tensor.shape), list(tensor.strides)
    for dim, size in enumerate(sizes):
        if size not in (-1, shape[dim]):
            if shape[dim] != 1 or size < 0:
                return NotImplemented
            shape[dim], strides[dim] = size, 0
    return Alias(shape, strides, tensor.offset)


@shape_rule("aten::select")
def _select(op: Any, tensor: Layout, dim: int, index: int) -> Any:
    shape, strides = list(tensor.shape), list(tensor.strides)
    if not (-len(shape) <= dim < len(shape) and -shape[dim] <= index < shape[dim]):
        return NotImplemented
    offset = tensor.offset + index % shape.pop(dim) * strides.pop(dim)
    return Alias(shape, strides, offset)


@shape_rule("aten::slice")
def _slice(
    op: Any, tensor: Layout, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    shape, strides = list(tensor.shape), list(tensor.strides)
    if not -len(shape) <= dim < len(shape) or step < 1:
        return NotImplemented
    taken = range(shape[dim])[start:end:step]
    offset = tensor.offset + taken.start * strides[dim]
    shape[dim], strides[dim] = len(taken), strides[dim] * step
    return Alias(shape, strides, offset)
