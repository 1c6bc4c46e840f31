"""Takes back what a real run writes to tensors that no copy stands in for, such as globals."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.undo import Undo
from fxsum.fake.operators import traits_of, unlisted_writes


def _storages(value: Any) -> Iterable[torch.UntypedStorage]:
    for leaf in _torch.tree_leaves(value):
        if type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout is torch.strided:
            yield leaf.untyped_storage()


class OutsideWrites(_torch.DispatchMode):
    """Saves each storage that is about to be written, unless it is one of `own` or is new."""

    def __init__(self, own: Iterable[Tensor], undo: Undo) -> None:
        super().__init__()
        self._undo, self._known = undo, {storage.data_ptr() for storage in _storages(list(own))}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, traits_of(op)
        written = traits.written or unlisted_writes(traits.name, args)
        targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in written]
        for storage in _storages(targets):
            if storage.data_ptr() not in self._known:
                self._known.add(storage.data_ptr())
                self._undo.append(partial(storage.copy_, storage.clone()))
        given = {storage.data_ptr() for storage in _storages((args, kwargs))}
        result = op(*args, **kwargs)
        self._known |= {storage.data_ptr() for storage in _storages(result)} - given
        return result
