"""Placeholders that outlive their trace, in an `lru_cache` or a global that `forward` filled.

The structural copy cannot reach those places. Such a tensor is nearly always a mask or a table
of positions, so it goes on working with the values that its trail gives.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fxsum.errors import FxsumError
from fxsum.tracing.effects import replaced
from fxsum.tracing.fake import Fake
from fxsum.tracing.values import TooLarge, Values

_REAL = "fx_real"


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


def run_on_real_values(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = replaced((args, kwargs), Fake, real_value)
    return op(*args, **kwargs)
