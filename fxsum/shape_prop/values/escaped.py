"""Fake tensors that outlive their trace, in an `lru_cache` or a global that `forward` filled.

The structural copy cannot reach those places. Caches beside the model's code are cleared. Any other
such tensor is nearly always a mask or a table of positions, so it goes on working with the values
that its trail gives.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from fxsum._utils.undo import Undo
from fxsum.errors import FxsumError
from fxsum.fake.tensor import Fake
from fxsum.shape_prop.values.replay import TooLarge, Values

_CACHE: Any = type(lru_cache(print))


def _caches_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) in (staticmethod, classmethod):
            value = value.__func__
        if type(value) is _CACHE:
            yield value
        elif type(value) is FunctionType and value.__closure__:  # a decorator around a cache
            with suppress(ValueError):
                held = [cell.cell_contents for cell in value.__closure__]
                yield from (content for content in held if type(content) is _CACHE)


def caches_cleared(entry: Any, modules: Iterable[Any], undo: Undo) -> None:
    """Afterwards, clear each `lru_cache` in the model's classes and files that took an entry."""
    classes = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    own = [
        owner
        for owner in (*classes, entry)
        if not str(getattr(owner, "__module__", "")).startswith(("torch.", "builtins"))
    ]
    files = {sys.modules.get(getattr(owner, "__module__", "")) for owner in own}
    spaces = [vars(holder) for holder in (*own, *files) if isinstance(holder, type | ModuleType)]
    caches = [cache for space in spaces for cache in _caches_in(list(space.values()))]
    misses = [cache.cache_info().misses for cache in caches]

    def clear() -> None:
        for cache, before in zip(caches, misses, strict=True):
            if cache.cache_info().misses != before:
                cache.cache_clear()

    undo.append(clear)


def _known_value(fake: Fake) -> Tensor:
    if not hasattr(fake, "fx_real"):
        try:
            value, is_drawn = Values(lambda call: 0).of(fake)
        except TooLarge:
            is_drawn = True
        if is_drawn:
            raise FxsumError(
                f"{fake!r} has no values. `forward` stored it outside the model while fxsum was "
                "tracing; clear the cache or the global that holds it."
            )
        fake.fx_real = value.clone()
    return fake.fx_real


def escaped_value(fake: Fake) -> Tensor:
    """Return the values of a fake tensor that is used after its trace, or by another thread."""
    state = fake.fx_layout.state
    state.has_strays |= state.is_running
    try:
        return _known_value(fake)
    except FxsumError:
        if not state.is_running:
            raise
        raise FxsumError(
            "it hands tensors to another thread, where they cannot be traced. Run that work in "
            "the calling thread."
        ) from None
