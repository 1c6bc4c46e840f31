"""Keeps a fake tensor and a NumPy array in step, as real ones are when they share their memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.undo import Undo
from fxsum.fake.history import Contents, Source
from fxsum.fake.layout import Layouts
from fxsum.fake.storage import Storage
from fxsum.fake.tensor import Fake, make_fake
from fxsum.shape_prop.values.replay import Values, view_of

_MOST_BYTES = 2**24  # each use compares the whole array


@dataclass(slots=True)
class _Share:
    memory: Tensor  # the array's, as bytes
    known: Tensor  # a copy of those, as the storage's `contents` have them
    contents: Contents
    is_borrowed: bool = False  # the array may be the user's, and is still as it came


def _restore(memory: Tensor, known: Tensor) -> None:
    with _torch.no_modes():
        memory.copy_(known)


class SharedArrays:
    """The storages of one trace that an array has a part in."""

    def __init__(self, values: Values, layouts: Layouts, on_drawn: Callable[[str], None]) -> None:
        self.is_active = False
        self.undo: Undo = []  # puts back the arrays that tensors were made from and wrote to
        self._values, self._layouts, self._on_drawn = values, layouts, on_drawn

    def _bytes_of(self, storage: Storage) -> tuple[Tensor, bool]:
        with _torch.no_modes():
            whole = make_fake(self._layouts.dense((storage.nbytes,), torch.uint8), storage)
        return self._values.of(whole)

    def lend(self, fake: Fake, value: Tensor) -> Tensor:
        """Return a real tensor for NumPy, whose memory stays in step with the fake one's."""
        storage = fake.fx_storage
        if storage.share is None:
            if not 0 < storage.nbytes <= _MOST_BYTES or fake.fx_layout.stored is not None:
                return value.clone()
            known = self._bytes_of(storage)[0].clone()
            storage.share, self.is_active = _Share(known.clone(), known, storage.contents), True
        return view_of(storage.share.memory, fake.fx_layout)

    def borrow(self, fake: Fake, real: Tensor) -> None:
        """Follow the array that `torch.from_numpy` has made `real` of, if it has."""
        if real.layout is not torch.strided or real.untyped_storage().resizable():
            return
        storage, layout = fake.fx_storage, fake.fx_layout
        if 0 < storage.nbytes <= _MOST_BYTES and real.stride() == layout.strides:
            memory = real.as_strided((storage.nbytes // real.itemsize,), (1,)).view(torch.uint8)
            storage.share, self.is_active = _Share(memory, memory, storage.contents, True), True
            self._take(storage)

    def _take(self, storage: Storage) -> None:
        share, earlier = storage.share, storage.contents[0]
        share.known = share.memory.clone()
        source = Source(self._layouts.dense((storage.nbytes,), torch.uint8), share.known.clone)
        source.drawn, source.invented = earlier.drawn, earlier.invented
        share.contents = storage.contents = source, 0

    def take_in(self, tensors: Iterable[Fake]) -> None:
        """Give tensors what NumPy has written to their memory."""
        with _torch.no_modes():
            for storage in (tensor.fx_storage for tensor in tensors):
                if storage.share is not None and not storage.share.memory.equal(
                    storage.share.known
                ):
                    self._take(storage)

    def give_out(self, tensors: Iterable[Fake]) -> None:
        """Give arrays what a torch call has written to their tensors."""
        for storage in (tensor.fx_storage for tensor in tensors):
            share = storage.share
            if share is not None and share.contents is not storage.contents:
                value, drawn = self._bytes_of(storage)
                with _torch.no_modes():
                    if share.is_borrowed:
                        self.undo.append(partial(_restore, share.memory, share.known))
                        share.is_borrowed = False
                    share.known, share.contents = value.clone(), storage.contents
                    share.memory.copy_(value)
                if drawn:
                    self._on_drawn("an array")
