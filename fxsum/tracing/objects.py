"""Objects of the user's own classes: which can be taken apart, and how."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

# The rest of torch's classes are machinery, such as graphs, operators and process groups.
_TORCH_STATE = (
    "torch.nn.", "torch.distributions.", "torch.utils.hooks", "torch.ao.", "torch.amp.",
    "torch.optim.",
)  # fmt: skip
NAMESPACES = (SimpleNamespace, threading.local)


def is_plain_object(value: object) -> bool:
    """Whether it is nothing but its attributes."""
    kind: Any = type(value)
    return _is_plain_class(kind)


@lru_cache(maxsize=256)
def _is_plain_class(kind: type) -> bool:
    home = kind.__module__ or ""
    package = home.partition(".")[0]
    if kind in NAMESPACES or package == "argparse":
        return True
    if issubclass(kind, Enum | type | ModuleType):
        return False
    if package in sys.stdlib_module_names and package not in ("collections", "abc", "types"):
        return False
    if package == "torch" and not home.startswith(_TORCH_STATE):
        return False
    try:
        _blank(kind)
    except TypeError:
        return False
    return True


def own_dict(instance: object) -> dict[str, Any]:
    """Past any `__getattr__`, with which a proxy would answer for another object."""
    try:
        return object.__getattribute__(instance, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def attributes_of(instance: object) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    found = dict(own_dict(instance))
    for kind in type(instance).__mro__:
        if "__slots__" in vars(kind):
            for name, member in vars(kind).items():
                if isinstance(member, MemberDescriptorType):
                    with suppress(AttributeError):
                        found[name] = member.__get__(instance)
    return found


def is_sentinel(instance: object, files: Iterable[str]) -> bool:
    """Whether its identity is all it has: it is empty, and a constant of its own file or these."""
    kind = type(instance)
    if kind in NAMESPACES or attributes_of(instance):
        return False
    if not kind.__dictoffset__:
        return True
    holders = [kind, *filter(None, map(sys.modules.get, (kind.__module__, *files)))]
    return any(each is instance for holder in holders for each in list(vars(holder).values()))


def blank_like(instance: object) -> object:
    kind: Any = type(instance)
    return kind() if kind in NAMESPACES else _blank(kind)


def _blank(kind: type) -> object:
    return object.__new__(_without_finalizer(kind) if hasattr(kind, "__del__") else kind)


@lru_cache(maxsize=256)
def _without_finalizer(kind: type) -> type:
    """A copy's finalizer would close the files that it shares with the original."""
    members = {"__del__": lambda self: None, "__slots__": (), "__module__": kind.__module__}
    return type(kind.__name__, (kind,), members)
