"""Making fake tensors from real and meta ones, and finding a call's operands."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxsum import _torch
from fxsum._utils.trees import SEQUENCES, tensors_by_path
from fxsum.errors import FxsumError
from fxsum.fake.history import Source
from fxsum.fake.layout import QUANTIZED, Layout, Layouts, TraceState, dense_strides, order_of
from fxsum.fake.packed import Packed
from fxsum.fake.storage import Resident, Storage, Timeline
from fxsum.fake.tensor import (
    USUAL_FAKES,
    Fake,
    FakeParameter,
    fake_class,
    make_fake,
    real_value,
)
from fxsum.fake.wrappers import inner_tensors, is_traced_through, is_wrapper, stored_bytes

_FAKE_CLASSES: dict[type, type[Fake]] = {Tensor: Fake, nn.Parameter: FakeParameter}
STALE = "fxsum_stale"  # on a storage
_OWN_KEY = frozenset(
    {int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)


def is_stale(tensor: Tensor) -> bool:
    """Whether `empty_weights` passed over a write to its storage, for want of values."""
    return STALE in vars(tensor.untyped_storage())


def _fetch(tensor: Tensor, layout: Layout) -> Tensor:
    """Copy a tensor's values to new memory on the CPU."""
    if layout.stored is not None or layout.dtype in QUANTIZED:
        return tensor.detach().cpu().clone()
    return tensor.detach().to("cpu", layout.dtype, copy=True).resolve_conj()


def _dense_source(tensor: Tensor, layout: Layout) -> Source:
    """Start a trail at a dense tensor."""
    if tensor.is_meta or is_stale(tensor):
        return Source(layout, None)
    is_as_laid_out = (
        tensor.is_cpu
        and tensor.dtype is layout.dtype
        and tensor.stride() == layout.strides
        and not (tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )
    return Source(layout, partial(_fetch, tensor, layout), tensor if is_as_laid_out else None)


class Converter:
    """Makes the fake tensors of one trace. With `dtype`, floating ones are cast to it."""

    def __init__(
        self, value_of: Callable[[Fake], Tensor], dtype: torch.dtype | None = None
    ) -> None:
        self.dtype = dtype
        self.state = TraceState(value_of)
        self.layouts = Layouts(self.state)
        self.parameters: dict[Resident | None, Fake] = {}  # the first over each storage
        self.has_wrappers = False
        self.adopted_trainable = False  # forward reached a real tensor that requires a gradient
        self._resident: dict[int, tuple[Tensor, weakref.ref[Fake]]] = {}
        self._views: dict[tuple[Any, ...], weakref.ref[Fake]] = {}  # the first over some elements
        self._held: list[Fake] = []
        self._packed: dict[int, Packed] = {}

    def cast(self, dtype: torch.dtype) -> torch.dtype:
        return self.dtype if self.dtype is not None and dtype.is_floating_point else dtype

    def resident(self, tensor: Tensor, cast: bool = True) -> Fake:
        """Return the fake of a weight or a constant. It is always the same, so ties are kept."""
        known = self._resident.get(id(tensor))
        if known is not None and (alive := known[1]()) is not None:
            return alive
        fake = self.make(tensor, None, cast)
        self._resident[id(tensor)] = tensor, weakref.ref(fake)
        self._held.append(fake)
        if isinstance(fake, FakeParameter):
            self.parameters.setdefault(fake.fx_storage.resident, fake)
        if self.dtype is not None and vars(tensor):
            # A cast leaves alone what a weight carries.
            for _, carried in tensors_by_path(vars(tensor)):
                self.resident(carried, cast=isinstance(carried, nn.Parameter))
        return fake

    def residents(self) -> Iterator[tuple[Tensor, Fake]]:
        """Yield the weights and constants that are in use, each with its fake."""
        for tensor, reference in list(self._resident.values()):
            if (fake := reference()) is not None:
                yield tensor, fake

    def let_go(self) -> None:
        """Leave the fakes so far to the model's copy, so that one dies when `forward` drops it."""
        self._held.clear()

    def make(self, tensor: Tensor, timeline: Timeline | None, cast: bool = True) -> Fake:
        """Make a tensor's fake. With no timeline, its memory is resident."""
        kind = _FAKE_CLASSES.get(type(tensor))
        if kind is not None and tensor.layout is torch.strided and not tensor.is_nested:
            fake = self._dense(tensor, kind, timeline, cast)
        else:
            if isinstance(tensor, Fake):  # left over from an earlier trace
                with suppress(FxsumError):
                    tensor = real_value(tensor)
            fake = self._unusual(tensor, timeline, cast)
        if attributes := tensor.__dict__:
            vars(fake).update(attributes)
        return fake

    def _dense(
        self, tensor: Tensor, kind: type[Fake], timeline: Timeline | None, cast: bool
    ) -> Fake:
        shape, strides, own_dtype = tuple(tensor.shape), tensor.stride(), tensor.dtype
        dtype = self.cast(own_dtype) if cast else own_dtype
        layout = self.layouts[shape, strides, 0, dtype]
        if layout.span > layout.info.nbytes:
            # A slice of something bigger is charged for its own elements only.
            layout = self.layouts[shape, dense_strides(shape, order_of(shape, strides)), 0, dtype]
        identity, offset = _torch.storage_identity(tensor), int(tensor.storage_offset())
        # It is equal for tensors over the very same elements of a storage.
        key = identity, offset, layout.numel if layout.strides == strides else strides, own_dtype
        is_shared = timeline is None and layout.numel
        if is_shared and key in self._views and (first := self._views[key]()) is not None:
            return make_fake(layout, first.fx_storage, kind, tensor.requires_grad)
        storage = Storage(layout.span, (_dense_source(tensor, layout), 0), timeline)
        storage.start = (identity, offset * dtype.itemsize) if layout.numel else (0, 0)
        fake = make_fake(layout, storage, kind, tensor.requires_grad)
        if is_shared:
            self._views[key] = weakref.ref(fake)
        return fake

    def _unusual(self, tensor: Tensor, timeline: Timeline | None, cast: bool) -> Fake:
        """Make the fake of a subclass or of a sparse tensor."""
        if tensor.is_nested or (tensor.is_meta and tensor.layout is not torch.strided):
            what = "strided nested" if tensor.is_nested else "sparse meta"
            raise FxsumError(
                f"fxsum cannot trace a {what} tensor. Pass a dense, padded or jagged one."
            )
        kind, is_wrapped = type(tensor), is_wrapper(tensor) or isinstance(tensor, Fake)
        if is_wrapped or (isinstance(tensor, nn.Parameter) and not issubclass(kind, nn.Parameter)):
            kind = nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor
        if is_wrapped:
            dtype = self.cast(tensor.dtype) if cast else tensor.dtype
            source = Source(self.layouts.dense(tuple(tensor.shape), dtype), None)
        elif tensor.layout is torch.strided:
            return self._dense(tensor, fake_class(kind), timeline, cast)
        else:
            layout = self.layouts.of(tensor)
            source = Source(layout, partial(_fetch, tensor, layout))
            source.values = [_fetch(tensor, layout)]
        storage = Storage(stored_bytes(tensor), (source, 0), timeline)
        fake = make_fake(source.layout, storage, fake_class(kind), tensor.requires_grad)
        if is_wrapped and not isinstance(tensor, Fake):
            fake.fx_wrapper, self.has_wrappers = tensor, True
        return fake

    def given(self, source: Source, timeline: Timeline | None, kind: type[Fake] = Fake) -> Fake:
        """Make a tensor that has no original, with the values of `source`."""
        return make_fake(source.layout, Storage(source.layout.span, (source, 0), timeline), kind)

    def packed(self, handle: torch.ScriptObject) -> Packed:
        # Each trip through the dispatcher makes a new Python object; the hash is the C++ one's.
        identity = hash(handle)
        if identity not in self._packed:
            self._packed[identity] = Packed(handle, self.layouts)
        return self._packed[identity]

    def adopt(self, tensor: Tensor) -> Fake:
        """Return this trace's fake for any tensor, even one that the model's copy missed."""
        if isinstance(tensor, Fake) and tensor.fx_layout.state is self.state:
            return tensor
        if is_traced_through(tensor):
            return self.adopt(inner_tensors(tensor)[0])
        with _torch.no_modes():
            self.adopted_trainable |= tensor.requires_grad
            return self.resident(tensor, cast=isinstance(tensor, nn.Parameter))

    def cache_key(
        self, values: Any, operands: list[Any], uncacheable: list[Any]
    ) -> tuple[Any, ...]:
        """Return a cache key for arguments.

        Append tensors to `operands`, and values that cannot be cached to `uncacheable`.
        """
        key: list[Any] = []
        state = self.state
        for value in values:
            kind = type(value)
            if kind in USUAL_FAKES and value.fx_layout.state is state:
                operands.append(value)
                key.append(value.fx_layout)
            elif kind in _OWN_KEY:
                key.append(value)
            elif kind is slice:
                bounds = value.start, value.stop, value.step
                if not _OWN_KEY.issuperset(map(type, bounds)):
                    bounds = self.cache_key(bounds, operands, uncacheable)
                key.append((kind, bounds))
            elif kind is float or kind is bool or kind is complex:
                key.append((kind, value))  # 1, 1.0 and True are equal, and promote differently
            elif kind is tuple and _OWN_KEY.issuperset(map(type, value)):
                key.append(value)
            elif kind is dict:
                key.append((tuple(value), self.cache_key(value.values(), operands, uncacheable)))
            elif isinstance(value, SEQUENCES):
                key.append((kind, self.cache_key(value, operands, uncacheable)))
            elif isinstance(value, Tensor) and not is_traced_through(value):
                fake = self.adopt(value)
                operands.append(fake)
                key.append(fake.fx_layout)
                if fake is not value or kind.__torch_function__ is not _torch.NO_TORCH_FUNCTION:
                    uncacheable.append(value)
            else:
                uncacheable.append(value)
        return tuple(key)
