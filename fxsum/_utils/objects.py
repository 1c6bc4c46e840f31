"""Objects of the user's own classes: which can be taken apart, and how."""

from __future__ import annotations

import io
import pickle
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

# Graphs, operators, streams and process groups, which a run uses and does not change.
_TORCH_MACHINERY = (
    "torch._", "torch.utils._", "torch.fx.", "torch.jit.", "torch.export.", "torch.library.",
    "torch.autograd.", "torch.backends.", "torch.cuda.", "torch.storage.", "torch.nested.",
    "torch.distributed.device_mesh.", "torch.distributed.distributed_c10d.",
    "torch.distributed.tensor._", "torch.distributed.tensor.placement_types.",
)  # fmt: skip
NAMESPACES = (SimpleNamespace, threading.local)


def is_plain_object(value: object) -> bool:
    """Whether it is nothing but its attributes."""
    kind: Any = type(value)
    return _is_plain_class(kind)


def is_machinery(kind: type) -> bool:
    return kind.__module__ == "torch" or f"{kind.__module__}.".startswith(_TORCH_MACHINERY)


@lru_cache(maxsize=256)
def _is_plain_class(kind: type) -> bool:
    home: object = kind.__module__ or ""
    if not isinstance(home, str):  # the type of Cython's functions, whose blanks would crash
        return False
    package = home.partition(".")[0]
    if kind in NAMESPACES or package == "argparse":
        return True
    if issubclass(kind, Enum | type | ModuleType):
        return False
    if package in sys.stdlib_module_names and package not in ("collections", "abc", "types"):
        return False
    if is_machinery(kind):
        return False
    try:
        _blank(kind)
    except TypeError:
        return False
    return True


def own_dict(instance: object) -> dict[str, Any]:
    """Return an object's `__dict__`, past any `__getattr__` that would answer for another."""
    try:
        return object.__getattribute__(instance, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def slots_of(instance: object) -> dict[str, Any]:
    found = {}
    for name, member in _slot_members(type(instance)):  # type: ignore[arg-type]
        with suppress(AttributeError):
            found[name] = member.__get__(instance)
    return found


@lru_cache(maxsize=256)
def _slot_members(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    members = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [(name, member) for name, member in members if isinstance(member, MemberDescriptorType)]


def attributes_of(instance: object) -> dict[str, Any]:
    """Return the attributes in an object's `__dict__` and in its slots."""
    return own_dict(instance) | slots_of(instance)


def pickled_copy(
    value: Any, copy_part: Callable[[Any], Any], is_part: Callable[[Any], bool]
) -> Any:
    """Copy an object that keeps its state in C, as an iterator or a random generator does.

    `copy_part` copies what it holds where `is_part` says so. One that cannot be pickled, such as a
    file, a lock or a queue, is a channel to the outside, and is returned as it is.
    """
    parts: list[Any] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, held: Any) -> int | None:
            if held is value or not is_part(held):
                return None
            parts.append(held)
            return len(parts) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return copy_part(parts[number])

    stream = io.BytesIO()
    try:
        Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
        stream.seek(0)
        return Unpickler(stream).load()
    except Exception:  # each class refuses in its own way
        return value


def is_sentinel(instance: object, files: Iterable[str]) -> bool:
    """Whether its identity is all it has: it is empty, and a constant of its own file or these."""
    kind = type(instance)
    if kind in NAMESPACES or attributes_of(instance):
        return False
    if not kind.__dictoffset__:
        return True
    holders = [kind, *filter(None, map(sys.modules.get, (kind.__module__, *files)))]
    return any(
        constant is instance for holder in holders for constant in list(vars(holder).values())
    )


def blank_like(instance: object) -> object:
    kind: Any = type(instance)
    return kind() if kind in NAMESPACES else _blank(kind)


def _blank(kind: type) -> object:
    return object.__new__(_without_finalizer(kind) if hasattr(kind, "__del__") else kind)


@lru_cache(maxsize=256)
def _without_finalizer(kind: type) -> type:
    """Make a subclass with no `__del__`, which in a copy would close the original's files."""
    members = {"__del__": int, "__slots__": (), "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)
