"""Takes back what a run leaves outside the model's copy.

No copy can stand in for a global, a class attribute or an `lru_cache`. So those near the model's
code are noted before the run, and each that has gained a fake tensor is put back afterwards.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from collections.abc import Iterable
from functools import partial
from operator import is_
from types import CellType, FunctionType
from typing import Any

from torch import nn

from fxsum import _torch
from fxsum._utils.objects import is_plain_object, own_dict
from fxsum._utils.process import module_calls_watched
from fxsum._utils.trees import ATOMS, tensors_by_path
from fxsum._utils.undo import Undo
from fxsum.fake.layout import TraceState
from fxsum.fake.tensor import Fake
from fxsum.model.references import CACHED_FUNCTION, CONTAINERS, contents
from fxsum.model.subject import Subject
from fxsum.shape_prop.values.probes import Probe

_DEPTH = 3  # as of a list in a dict in a global object
_MOST_ITEMS_OPENED = 256
_MOST_ITEMS = 2**16  # a larger collection is data, and noting it would slow every call
_ABSENT = object()


def _members(holder: Any) -> dict[Any, Any] | list[Any]:
    """Return a shallow copy of what a class, a cell or a container holds."""
    if isinstance(holder, type):
        return dict(vars(holder))
    if isinstance(holder, CellType):
        return [contents(holder)]
    return dict(dict.items(holder)) if isinstance(holder, dict) else list(holder)


def _put_back(holder: Any, before: Any, keys: Iterable[Any]) -> None:
    """Restore a holder's members: those under `keys`, or all if it has no keys."""
    if isinstance(holder, CellType):
        [holder.cell_contents] = before
    elif isinstance(holder, list | deque | set):
        holder.clear()
        holder.update(before) if isinstance(holder, set) else holder.extend(before)
    elif isinstance(holder, type):
        for key in keys:
            setattr(holder, key, before[key]) if key in before else delattr(holder, key)
    else:
        for key in keys:
            holder.update({key: before[key]}) if key in before else holder.pop(key, None)


def _restore(holder: Any, before: Any) -> None:
    _put_back(holder, before, [*before, *holder] if isinstance(before, dict) else ())


class Leftovers:
    """Watches the places outside one run's copy that its code can write to."""

    def __init__(self, subject: Subject, state: TraceState) -> None:
        self._subject, self._state = subject, state
        self._noted: dict[int, tuple[Any, Any]] = {}  # each holder, and its members before the run
        self._misses: dict[Any, int] = {}  # of each `lru_cache`
        self._copies = set(map(id, subject.modules.values()))
        self._strays: dict[int, weakref.ref[nn.Module]] = {}

    def removed(self, undo: Undo) -> None:
        """Note those places now, and take the run's tensors out of them afterwards."""
        classes = {
            base
            for kind in set(map(type, self._subject.modules.values()))
            for base in kind.__mro__
            if "forward" in vars(base) and not str(base.__module__).startswith("torch.")
        }
        files = (sys.modules.get(kind.__module__) for kind in classes)
        functions = self._subject.copier.functions.seen
        global_hooks = [hook for table in _torch.GLOBAL_HOOKS for hook in table.values()]
        spaces = [vars(file) for file in files if file] + [each.__globals__ for each in functions]
        for holder in (*classes, *spaces):
            self._note(holder, _DEPTH, is_namespace=True)
        for function in (*functions, *global_hooks):
            self._note(function, _DEPTH + 1)
        undo.append(self._remove)
        module_calls_watched(partial(self._note_stray, undo), undo)

    def _note(self, value: Any, depth: int, is_namespace: bool = False) -> None:
        kind = type(value)
        if kind is FunctionType:
            for cell in value.__closure__ or ():
                self._note(cell, depth)
        elif kind is CACHED_FUNCTION:
            self._misses[value] = value.cache_info().misses
        elif kind is staticmethod or kind is classmethod:
            self._note(value.__func__, depth)
        elif is_namespace or kind is CellType or issubclass(kind, CONTAINERS):
            if id(value) in self._noted or not (is_namespace or kind is CellType or _fits(value)):
                return
            members = _members(value)
            self._noted[id(value)] = value, members
            if depth and (is_namespace or len(members) <= _MOST_ITEMS_OPENED):
                named = members.items() if isinstance(members, dict) else enumerate(members)
                for key, member in named:
                    if type(member) not in ATOMS and key != "__builtins__":
                        self._note(member, depth - 1)
        elif kind is not type and not issubclass(kind, nn.Module) and is_plain_object(value):
            self._note(own_dict(value), depth)

    def _is_left_over(self, value: Any) -> bool:
        found = (tensor for _, tensor in tensors_by_path(value) if isinstance(tensor, Fake))
        return type(value) is Probe or any(fake.fx_layout.state is self._state for fake in found)

    def _remove(self) -> None:
        for cache, misses in self._misses.items():
            if cache.cache_info().misses != misses:
                cache.cache_clear()
        for holder, before in self._noted.values():
            now = _members(holder)
            if isinstance(now, dict):
                if len(now) != len(before) or not all(map(is_, now.values(), before.values())):
                    new = (key for key in now if now[key] is not before.get(key, _ABSENT))
                    _put_back(holder, before, [key for key in new if self._is_left_over(now[key])])
            elif len(now) != len(before) or not all(map(is_, now, before)):
                known = set(map(id, before))
                if any(self._is_left_over(item) for item in now if id(item) not in known):
                    _put_back(holder, before, ())

    def _note_stray(self, undo: Undo, module: nn.Module) -> None:
        """Restore a module that the copy missed after the run, such as one in another file."""
        if id(module) in self._copies or self._strays.get(id(module), bool)() is module:
            return
        reference = self._strays[id(module)] = weakref.ref(module)
        attributes = dict(vars(module))
        if self._is_left_over(
            [attributes, *module.parameters(), *module.buffers()]
        ):  # `forward` has built it
            return

        def restore() -> None:
            if (alive := reference()) is not None:
                _restore(vars(alive), attributes)

        undo.append(restore)
        for value in attributes.values():
            if isinstance(value, CONTAINERS) and _fits(value):
                undo.append(partial(_restore, value, _members(value)))


def _fits(container: Any) -> bool:
    base = next(kind for kind in CONTAINERS if isinstance(container, kind))
    return base.__len__(container) <= _MOST_ITEMS  # a lazy mapping's own `len` would load it
