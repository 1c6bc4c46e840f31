"""Runs a real kernel on tiny tensors, which settles dtypes, strides and refusals as it would."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxsum import _torch
from fxsum.fake.layout import Layout, dense_strides, order_of

_MOST_DIMENSIONS = 12


class Found(NamedTuple):
    dtype: torch.dtype
    order: tuple[int, ...]


class _Miniature(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _described(value: Any) -> Any:
    """Make an argument hashable. A tensor keeps its dtype and order, with no size above 2."""
    if type(value) is not Layout:
        return type(value), tuple(value) if type(value) is list else value
    shape = tuple([size if size < 2 else 2 for size in value.shape])
    strides = dense_strides(shape, order_of(value.shape, value.strides))
    if 0 in value.strides:
        strides = tuple(
            [new if old else 0 for new, old in zip(strides, value.strides, strict=True)]
        )
    return _Miniature(shape, strides, value.dtype)


def _described_flat(value: Any) -> Any:
    """As `_described`, with one element for a tensor. One with no dimensions promotes otherwise."""
    if type(value) is not Layout:
        return _described(value)
    ones = (1,) if value.shape else ()
    return _Miniature(ones, ones, value.dtype)


def _real(value: Any) -> Any:
    if type(value) is not _Miniature:
        return value[1]
    flat = torch.ones(2 ** len(value.shape), dtype=value.dtype)
    return flat.as_strided(value.shape, value.strides)


@lru_cache(maxsize=4096)
def _run(op: Any, default_dtype: torch.dtype, names: tuple[str, ...], *values: Any) -> Found | None:
    if any(type(value) is _Miniature and len(value.shape) > _MOST_DIMENSIONS for value in values):
        return None
    with _torch.no_modes():
        reals, count = list(map(_real, values)), len(values) - len(names)
        try:
            result = op(*reals[:count], **dict(zip(names, reals[count:], strict=True)))
        except RuntimeError as error:
            if _torch.NO_KERNEL_FOR_DTYPE.search(str(error)):  # a GPU may have one
                return None
            raise
        if not isinstance(result, Tensor):
            return None
        return Found(result.dtype, order_of(result.shape, result.stride()))


def trial(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found | None:
    """Return the dtype and order of an operator's result, or None if the CPU cannot tell."""
    values = map(_described, (*args, *kwargs.values()))
    return _run(op, torch.get_default_dtype(), tuple(kwargs), *values)


def flat_trial(
    op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Found | None:
    """As `trial`, for an elementwise operator on contiguous tensors, whose shapes cannot matter."""
    values = map(_described_flat, (*args, *kwargs.values()))
    return _run(op, torch.get_default_dtype(), tuple(kwargs), *values)
