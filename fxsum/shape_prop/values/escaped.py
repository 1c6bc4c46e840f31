"""Placeholders that outlive their trace, in an `lru_cache` or a global that `forward` filled.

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
from fxsum.shape_prop.effects import replaced
from fxsum.shape_prop.values.replay import TooLarge, Values

_REAL = "fx_real"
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
                yield from (each for each in held if type(each) is _CACHE)


def caches_cleared(entry: Any, modules: Iterable[Any], undo: Undo) -> None:
    """Afterwards, clear each `lru_cache` in the model's classes and files that took an entry."""
    classes = {base for kind in set(map(type, modules)) for base in kind.__mro__}
    own = [
        each
        for each in (*classes, entry)
        if not str(getattr(each, "__module__", "")).startswith(("torch.", "builtins"))
    ]
    files = {sys.modules.get(getattr(each, "__module__", "")) for each in own}
    spaces = [vars(each) for each in (*own, *files) if isinstance(each, type | ModuleType)]
    caches = [cache for space in spaces for cache in _caches_in(list(space.values()))]
    misses = [cache.cache_info().misses for cache in caches]

    def clear() -> None:
        for cache, before in zip(caches, misses, strict=True):
            if cache.cache_info().misses != before:
                cache.cache_clear()

    undo.append(clear)


def real_value(fake: Fake) -> Tensor:
    if _REAL not in vars(fake):
        try:
            value, is_drawn = Values(lambda call: 0).of(fake)
        except TooLarge:
            is_drawn = True
        if is_drawn:
            raise FxsumError(
                f"{fake!r} has no values. `forward` stored it outside the model while fxsum was "
                "tracing; clear the cache or the global that holds it."
            )
        vars(fake)[_REAL] = value.clone()
    return vars(fake)[_REAL]  # type: ignore[no-any-return]


def _stray_value(fake: Fake) -> Tensor:
    trace = fake.fx_layout.trace
    if trace is None or not trace.is_running:
        return real_value(fake)
    trace.has_strays = True
    try:
        return real_value(fake)
    except FxsumError:
        raise FxsumError(
            "it hands tensors to another thread, where they cannot be traced. Run that work in "
            "the calling thread."
        ) from None


def run_on_real_values(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = replaced((args, kwargs), Fake, _stray_value)
    return op(*args, **kwargs)
