"""`Spec`: an input described instead of allocated."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, SupportsIndex

from fxsum._utils.numbers import whole_number
from fxsum.errors import FxsumError, bad_option, did_you_mean, either

if TYPE_CHECKING:
    import torch

_SHORT_DTYPE_NAMES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "fp32": "float32",
    "f32": "float32",
    "fp64": "float64",
    "f64": "float64",
    "i32": "int32",
    "i64": "int64",
}


def as_dtype(given: object, option: str | None = None) -> torch.dtype:
    """Return a dtype itself, or the one named, as in "bfloat16", "bf16" or "torch.long"."""
    import torch

    if isinstance(given, torch.dtype):
        return given
    known = {
        name: member for name, member in vars(torch).items() if isinstance(member, torch.dtype)
    }
    name = str(given).strip().lower().removeprefix("torch.")
    found = known.get(_SHORT_DTYPE_NAMES.get(name, name)) if isinstance(given, str) else None
    if found is None:
        raise FxsumError(
            f"{given!r} is not a dtype. Pass one such as "
            + either("torch.bfloat16, or its name.", "bf16, float32 or long.")
            + did_you_mean(name, [*known, *_SHORT_DTYPE_NAMES]),
            option=option,
            expected="a dtype",
            got=given,
        )
    return found


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dimension(size: object, shape: object) -> int | str:
    if isinstance(size, str) and size.isidentifier():
        return size
    if isinstance(size, SupportsIndex) and not isinstance(size, bool) and operator.index(size) > 0:
        return operator.index(size)
    raise FxsumError(
        f"The shape {shape!r} has the dimension {size!r}. Pass a whole number of 1 or more for "
        "each dimension, the batch included, as in (1, 3, 224, 224)."
    )


@dataclass(frozen=True, init=False)
class Spec:
    """A tensor's shape and dtype, which may stand anywhere a tensor may.

    With no `dtype` it gets the one that the model needs. `fill` is the value of every element,
    and `below` makes them random indices under that number. With neither, a floating one has no
    values, and ones are assumed in any other. A dimension may be a name, for `fxsum.scaling`.
    """

    shape: tuple[int | str, ...]
    dtype: torch.dtype | None
    fill: float | None
    below: int | None = field(default=None, repr=False)

    def __init__(
        self,
        shape: Iterable[int | str],
        dtype: torch.dtype | str | None = None,
        *,
        fill: float | None = None,
        below: int | None = None,
    ) -> None:
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise FxsumError(f"{shape!r} is not a shape. Pass a tuple, as in Spec((1, 128)).")
        if fill is not None and not isinstance(fill, int | float):
            raise FxsumError(f"fill={fill!r} is not a number. Pass one such as fill=0.")
        sizes = tuple(_dimension(size, shape) for size in shape)
        kind = None if dtype is None else as_dtype(dtype)
        if below is not None:
            below, kind = whole_number("below", below), kind or as_dtype("long")
            if fill is not None or not dtype_name(kind).lstrip("u").startswith("int"):
                raise bad_option(
                    "below", below, "is for random indices", "an integer dtype, and no fill"
                )
        vars(self).update(shape=sizes, dtype=kind, fill=fill, below=below)


def spec_of(shape: tuple[int, ...], dtype: str) -> Spec:
    """Describe a traced tensor, which unlike an input may have an empty dimension."""
    spec = Spec((), dtype)
    vars(spec)["shape"] = shape
    return spec
