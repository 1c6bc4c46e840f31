"""A tensor's shape and dtype, and where its elements lie in a storage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.fx.passes.shape_prop import TensorMetadata

from fxsum import _torch
from fxsum._utils.units import format_shape
from fxsum.dag.records import TensorInfo
from fxsum.errors import FxsumError
from fxsum.spec import dtype_name

QUANTIZED = frozenset({torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4})


@lru_cache(maxsize=4096)
def dense_strides(shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """Return strides without gaps. `order` lists the dimensions from the fastest."""
    strides, step = [1] * len(shape), 1
    for dim in range(len(shape) - 1, -1, -1) if order is None else order:
        strides[dim] = step
        step *= shape[dim] or 1
    return tuple(strides)


def order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Sort the dimensions from the fastest. Of two with one stride, that of size 1 is first."""
    keys = sorted([(step, shape[dim] > 1, -dim) for dim, step in enumerate(strides)])
    return tuple([-key[2] for key in keys])


class TraceState:
    """Tells one trace's fake tensors from another's. It is entered while `forward` runs.

    `value_of` gives a fake tensor's real values when it is used out of the trace's sight.
    """

    is_running = False
    gave_addresses = False  # `data_ptr()` was called
    has_strays = False  # another thread worked on its fake tensors

    def __init__(self, value_of: Callable[[Any], Tensor]) -> None:
        self.value_of = value_of

    def __enter__(self) -> None:
        self.is_running = True

    def __exit__(self, *error: object) -> None:
        self.is_running = False


class Layout:
    """A tensor's `shape`, `dtype` and `numel`, and where its elements lie in a storage.

    A trace makes one object for each distinct layout, so identity stands for equality.
    """

    __slots__ = (
        "dtype", "info", "is_contiguous", "metadata", "numel", "offset", "shape", "signs", "size",
        "span", "state", "stored", "strides",
    )  # fmt: skip

    def __init__(
        self,
        state: TraceState,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
        dtype: torch.dtype,
        stored: int | None = None,
        signs: tuple[bool, bool] | None = None,
    ) -> None:
        self.shape, self.strides, self.offset, self.dtype = shape, strides, offset, dtype
        self.numel = numel = prod(shape)
        if numel >= 2**63:
            raise FxsumError(f"A tensor of {format_shape(shape)} is too large for torch.")
        self.size, self.state = torch.Size(shape), state
        self.stored = stored  # the elements that a sparse tensor holds; None for a dense one
        self.signs = signs  # for a view that is lazily conjugated or negated, which of the two
        self.info = TensorInfo(shape, dtype_name(dtype), numel * dtype.itemsize)
        self.metadata: TensorMetadata | None = None  # made when a node needs it
        self.is_contiguous = strides == dense_strides(shape)  # in its dimensions of size 1 too
        reach = numel if self.is_contiguous else sum(map(mul, shape, strides)) - sum(strides) + 1
        self.span = (offset + reach) * dtype.itemsize if numel else 0  # bytes of storage reached

    def meta(self, nbytes: int = 0) -> Tensor:
        """Make a meta tensor like it, over at least `nbytes`, with floats for quantised values."""
        dtype = torch.float32 if self.dtype in QUANTIZED else self.dtype
        if not self.offset and nbytes <= self.info.nbytes:
            meta = torch.empty_strided(self.shape, self.strides, dtype=dtype, device="meta")
        else:
            size = max(nbytes, self.span) // self.dtype.itemsize
            flat = torch.empty(size, dtype=dtype, device="meta")
            meta = flat.as_strided(self.shape, self.strides, self.offset)
        return _torch.with_lazy_signs(meta, self.signs) if self.signs else meta

    def __repr__(self) -> str:
        return str(self.info)


class Layouts(dict[tuple[Any, ...], Layout]):
    """One trace's layouts, by shape, strides, offset and dtype."""

    def __init__(self, state: TraceState) -> None:
        self.state = state

    def __missing__(self, key: tuple[Any, ...]) -> Layout:
        layout = self[key] = Layout(self.state, *key)
        return layout

    def dense(self, shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
        return self[shape, dense_strides(shape), 0, dtype]

    def of(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Layout:
        shape = tuple(tensor.shape)
        if tensor.layout is not torch.strided:
            return self[
                shape, dense_strides(shape), 0, tensor.dtype, _torch.stored_elements(tensor)
            ]
        key = shape, tensor.stride(), tensor.storage_offset(), dtype or tensor.dtype
        signs = tensor.is_conj(), tensor.is_neg()
        return self[(*key, None, signs) if True in signs else key]
