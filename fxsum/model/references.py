"""What an object or a function refers to, and so what a call could reach through it."""

from __future__ import annotations

import dis
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from fxsum._utils.frames import is_users_file
from fxsum._utils.objects import attributes_of, is_plain_object
from fxsum._utils.trees import ATOMS

CONTAINERS = (list, dict, set, deque)
CACHED_FUNCTION: Any = type(lru_cache(print))
_OPAQUE = (type, ModuleType, Tensor)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


@lru_cache(maxsize=1024)
def _globals_read_by(code: CodeType) -> frozenset[str]:
    steps = (step for part in _nested_code(code) for step in dis.get_instructions(part))
    return frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")


def globals_of(function: FunctionType) -> dict[str, Any]:
    """Return the globals that a function reads, without numbers, classes and Python modules."""
    code, space = function.__code__, function.__globals__
    named = {name: space.get(name) for part in _nested_code(code) for name in part.co_names}
    # `co_names` has attributes' names too. Disassembling tells them apart, and is slow.
    return {
        name: value
        for name, value in named.items()
        if type(value) not in ATOMS
        and not issubclass(type(value), type | ModuleType)
        and name in _globals_read_by(code)
    }


def contents(cell: CellType) -> Any:
    """Return what a closure's cell holds, or None if it is empty."""
    with suppress(ValueError):
        return cell.cell_contents
    return None


def _parts(value: Any, space: dict[str, Any] | None) -> Iterable[Any]:
    kind = type(value)
    if kind is FunctionType:
        is_near = value.__globals__ is space or is_users_file(value.__code__.co_filename)
        return (
            *map(contents, value.__closure__ or ()),
            value.__defaults__,
            value.__kwdefaults__,
            *(globals_of(value).values() if is_near else ()),
        )
    if kind is MethodType:
        return value.__self__, value.__func__
    if kind is BuiltinMethodType:
        return (value.__self__,)
    if kind is CACHED_FUNCTION:
        return (value.__wrapped__,)
    if issubclass(kind, partial):
        return value.func, value.args, value.keywords
    if issubclass(kind, weakref.ref):
        return (value(),)
    if issubclass(kind, dict):
        return [*dict.keys(value), *dict.values(value)]
    if issubclass(kind, (*CONTAINERS, tuple)):
        return list(value)
    return attributes_of(value).values() if is_plain_object(value) else ()


def leads_to(start: Any, is_target: Callable[[Any], bool], space: dict[str, Any] | None) -> bool:
    """Whether a target can be reached from `start`, through containers, attributes and closures.

    A function's globals are followed if they are `space`, or if the user wrote the function.
    """
    pending, seen = [start], {}
    while pending:
        value = pending.pop()
        if type(value) in ATOMS or id(value) in seen:
            continue
        if is_target(value):
            return True
        seen[id(value)] = value
        if not issubclass(type(value), _OPAQUE):
            parts = _parts(value, space)
            if not ATOMS.issuperset(map(type, parts)):
                pending += parts
    return False
