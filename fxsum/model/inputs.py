"""The arguments of a call: shapes made into `Spec`s, and the dtypes that their names suggest."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fxsum._utils.numbers import is_shape
from fxsum.errors import FxsumError
from fxsum.spec import Spec


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def arguments_of(inputs: tuple[Any, ...], args: object, kwargs: object) -> Arguments | None:
    """Gather the inputs of `analyze`, or return None if none was given."""
    if inputs and args is not None:
        raise FxsumError("Inputs were given both by position and as args=. Pass them one way.")
    if args is not None and not isinstance(args, tuple | list):
        raise FxsumError(f"args= is a {type(args).__name__}. Pass a tuple, as in args=(x,).")
    if kwargs is not None and not (
        isinstance(kwargs, Mapping) and all(isinstance(name, str) for name in kwargs)
    ):
        raise FxsumError(
            f"kwargs= is a {type(kwargs).__name__} that does not map names to values. Pass a "
            'dict, as in kwargs={"mask": mask}.'
        )
    if not inputs and args is None and kwargs is None:
        return None
    shaped = tuple(Spec(given) if is_shape(given) else given for given in inputs)
    return Arguments(shaped or tuple(args or ()), dict(kwargs or {}))


def dtype_by_name(name: str) -> torch.dtype | None:
    """Guess a dtype from an argument's name. A failed call can still correct it."""
    if name.endswith(("attention_mask", "input_ids", "type_ids", "position_ids")):
        return torch.long
    return torch.bool if name.endswith("mask") else None
