"""The arguments of a call: shapes made into `Spec`s, their dtypes, and the tensors inside."""

from __future__ import annotations

import inspect
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from fxsum import _torch
from fxsum._utils.objects import attributes_of, is_plain_object
from fxsum.errors import FxsumError
from fxsum.spec import Spec

# Under these names, models take and return a key-value cache or a recurrent state.
CACHE_NAME = re.compile(r"(?<![a-z])((kv)?caches?|past|presents?|kvs?|mems|states?)(?![a-z])")


def is_cache_path(path: str) -> bool:
    return bool(CACHE_NAME.search(re.sub(r"hidden_states?|encoder_states?", "", path.lower())))


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _is_shape(value: object) -> bool:
    if isinstance(value, torch.Size):
        return True
    if type(value) is not tuple:
        return False
    sizes = [each for each in value if each is not None]
    return bool(sizes) and all(isinstance(n, Integral) and not isinstance(n, bool) for n in sizes)


def arguments_of(inputs: tuple[Any, ...], args: object, kwargs: object) -> Arguments | None:
    """None when no input was given."""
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
    shaped = tuple(Spec(each) if _is_shape(each) else each for each in inputs)
    return Arguments(shaped or tuple(args or ()), dict(kwargs or {}))


def signature_of(entry: Callable[..., Any]) -> inspect.Signature | None:
    while isinstance(entry, nn.Module) and (inner := _torch.wrapped_module_name(entry)):
        entry = entry.get_submodule(inner)
    try:
        return inspect.signature(entry.forward if isinstance(entry, nn.Module) else entry)
    except (AttributeError, TypeError, ValueError):
        return None


def positional_names(entry: Callable[..., Any], count: int) -> list[str]:
    signature = signature_of(entry)
    names = [
        parameter.name
        for parameter in (signature.parameters.values() if signature else ())
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    unnamed = ["input"] if count == 1 else [f"input{number}" for number in range(count)]
    return [*names, *unnamed[len(names) :]][:count]


def dtype_by_name(name: str) -> torch.dtype | None:
    """What an argument's name says of its dtype. A failed call can still correct it."""
    if name.endswith(("attention_mask", "input_ids", "type_ids", "position_ids")):
        return torch.long
    return torch.bool if name.endswith("mask") else None


def tensors_by_path(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in any structure, depth first, each with a path such as "cache.layers.0.keys"."""
    seen: set[int] = set()
    pending = [(path, value)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, Tensor):
            yield path, value
            continue
        items: Any
        if isinstance(value, Mapping):
            items = value.items()
        elif isinstance(value, tuple | list | deque):
            items = zip(getattr(value, "_fields", range(len(value))), value, strict=False)
        elif isinstance(value, nn.Module | torch.distributions.Distribution):
            continue
        elif is_plain_object(value):
            items = attributes_of(value).items()
        else:
            continue
        if id(value) not in seen or isinstance(value, tuple):
            seen.add(id(value))
            pending += [(f"{path}.{key}" if path else str(key), item) for key, item in items][::-1]
