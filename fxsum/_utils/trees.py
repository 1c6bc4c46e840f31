"""Walking nested arguments and results. torch's pytree takes ten times as long."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from fxsum._utils.objects import attributes_of, is_plain_object

# Values with nothing inside them, which every walk passes over at once.
ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
SEQUENCES = (tuple, list)  # `tuple | list` would make a new object at each test


def is_mapping(value: Any) -> TypeGuard[Mapping[Any, Any]]:
    """Test for a `Mapping`. For a new class, `isinstance` alone would ask every known mapping."""
    return isinstance(value, dict) or (hasattr(type(value), "keys") and isinstance(value, Mapping))


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    """Return a sequence of the same type, named tuples included, with other items."""
    kind = type(sequence)
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def replaced(value: Any, kind: type | tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """Replace each instance of `kind` in nested arguments, in the order of their operands."""
    own = type(value)
    if own is kind:
        return replace(value)
    if own is tuple or own is list:
        if ATOMS.issuperset(map(type, value)):
            return own(value)
        return own(
            [item if type(item) in ATOMS else replaced(item, kind, replace) for item in value]
        )
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {
            key: item if type(item) in ATOMS else replaced(item, kind, replace)
            for key, item in value.items()
        }
    if isinstance(value, SEQUENCES):
        return rebuilt(value, replaced(list(value), kind, replace))
    if own is slice:
        return slice(*replaced((value.start, value.stop, value.step), kind, replace))
    return value


def gather(values: Iterable[Any], kind: type, found: list[Any]) -> None:
    """Append each instance of `kind` in nested arguments to `found`, in the order of `replaced`."""
    for value in values:
        own = type(value)
        if own is kind:
            found.append(value)
        elif own is list or own is tuple:
            gather(value, kind, found)
        elif own not in ATOMS:
            replaced(value, kind, found.append)


def substituted(value: Any, kind: type, items: Sequence[Any]) -> Any:
    """Replace the instances of `kind` in nested arguments by `items`, in order."""
    remaining = iter(items)
    return replaced(value, kind, lambda _: next(remaining))


def template_of(result: Any, tensors: list[Any], kind: Any = Tensor) -> Any:
    """Return a result with an ellipsis in each tensor's place, and append those to `tensors`."""
    if isinstance(result, kind):
        tensors.append(result)
        return ...
    if isinstance(result, SEQUENCES):
        return rebuilt(result, [template_of(item, tensors, kind) for item in result])
    return result


def filled(template: Any, take: Callable[[], Any]) -> Any:
    """Put tensors back into a template, taking each from `take`."""
    if template is ...:
        return take()
    if isinstance(template, SEQUENCES):
        return rebuilt(template, [filled(item, take) for item in template])
    return template


def tensors_by_path(value: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in any structure, depth first, with paths such as "cache.layers.0.keys"."""
    seen: set[int] = set()
    pending = [(path, value)]
    while pending:
        path, value = pending.pop()
        if isinstance(value, Tensor):
            yield path, value
            continue
        items: Any
        if is_mapping(value):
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
