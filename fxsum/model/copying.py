"""The structural copy: new objects around storage-free tensors, so that the user's stay as is.

`copy.deepcopy` would allocate, recurse too deeply, and fail on weight-normed and pruned models.
Swapping weights in a mode would let `forward` write to the user's modules, and autograd to their
gradients.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from functools import partial
from operator import itemgetter
from types import BuiltinMethodType, FunctionType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, fx, nn
from torch.utils.hooks import RemovableHandle

from fxsum import _torch
from fxsum._utils.objects import (
    attributes_of,
    blank_like,
    is_machinery,
    is_plain_object,
    is_sentinel,
    own_dict,
    pickled_copy,
    slots_of,
)
from fxsum._utils.random_state import is_global_generator, is_own_generator
from fxsum._utils.trees import ATOMS, rebuilt, replaced
from fxsum.fake.packed import holds_packed_weights
from fxsum.fake.tensor import Fake
from fxsum.model.functions import CALLABLES, FunctionCopier
from fxsum.model.references import CONTAINERS
from fxsum.spec import Spec

_LEAVES = (Tensor, Spec)
# What a function may refer to, and must not reach the original of.
_STATEFUL = (nn.Module, nn.Parameter, torch.optim.Optimizer, torch.amp.GradScaler, torch.Generator)
_CONSTANTS = (
    type,
    ModuleType,
    Enum,
    int,
    float,
    str,
    bytes,
    frozenset,
    range,
    numpy.generic,
    numpy.dtype,
)
_WEAK_CONTAINERS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_MEMBERS = (_torch.PARAMETERS, _torch.BUFFERS, _torch.CHILDREN)
_HOOK_TABLES = _torch.SIDE_TABLES.union(_torch.HOOKS)
_hook_tables = itemgetter(*_HOOK_TABLES)
_NOTHING: frozenset[str] = frozenset()
_LARGEST_ARRAY_COPIED = 2**26


def _array_copy(array: numpy.ndarray[Any, Any]) -> numpy.ndarray[Any, Any]:
    """Return a copy, or for a large array a view that refuses writes."""
    if array.nbytes <= _LARGEST_ARRAY_COPIED:
        return array.copy()
    view = array.view()
    view.flags.writeable = False
    return view


def _is_unique(member: object) -> bool:
    """Whether it hashes by its identity, so that an unfilled copy can be a key."""
    return type(member).__hash__ in (object.__hash__, Tensor.__hash__)


def _is_hookless(attributes: dict[str, Any]) -> bool:
    try:
        return not any(_hook_tables(attributes))
    except KeyError:  # an older torch pickled it
        return False


class Copier:
    """Copies any structure. `leaf` gives what stands for a tensor or a `Spec`."""

    def __init__(self, leaf: Callable[[Any], Any], outer: Copier | None = None) -> None:
        self.found: list[tuple[str, Any]] = []  # modules and parameters, and their names
        self.has_script_objects = False
        self.sharded: dict[nn.Module, _torch.FsdpUnit] = {}  # the copies of FSDP's units
        self.gathered: dict[int, Any] = {}  # and their weights; see `_torch.FsdpUnit`
        self.generators: list[Any] = []  # the copies of Python's and NumPy's
        self.functions = FunctionCopier(self)
        unused: OrderedDict[int, Any] = OrderedDict()  # one for all, as no call reads them
        self._unused_tables = dict.fromkeys(_torch.SIDE_TABLES, unused)
        self._leaf, self._outer = leaf, outer
        self._files: set[str] = set()  # those that define the modules
        self._ordinary: set[type] = set()  # the classes of modules that are only their `__dict__`
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # kept alive, so that their ids stay theirs
        self._unfilled: deque[Callable[[], None]] = deque()
        self._last: deque[Callable[[], None]] = deque()

    def copy(self, root: Any, label: str = "", is_hook: bool = False) -> Any:
        """Return a value's finished copy. `FunctionCopier` says what a hook is."""
        result = self.functions.of(root, is_hook) if is_hook else self.of(root, label)
        while self._unfilled or self._last:
            (self._unfilled or self._last).popleft()()
        return result

    def remember(self, original: Any, copy: Any) -> Any:
        self._copies[id(original)] = copy
        self._originals.append(original)
        return copy

    def close(self) -> None:
        """Drop all that this holds. It is in a cycle, and would keep that until a collection."""
        vars(self).clear()

    def forget(self) -> None:
        """Let go of all copies, so that each lives only as long as the model holds it."""
        self._copies, self._originals, self.found = {}, [], []

    def has_copied(self, value: Any) -> bool:
        return self._copies.get(id(value), value) is not value

    def needs_copy(self, value: Any) -> bool:
        """Whether code that runs in a trace must not reach the original of a value."""
        if isinstance(value, (*_STATEFUL, RemovableHandle)) or is_own_generator(value):
            return not is_global_generator(value)
        return self.has_copied(value)

    def at_last(self, fill: Callable[[], None]) -> None:
        """Call `fill` once the model's own attributes are copied."""
        self._last.append(fill)

    def of(self, value: Any, label: str = "") -> Any:
        """Return a value's copy. A container is filled later, so that nothing recurses."""
        kind = type(value)
        if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, value))):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if kind in weakref.ProxyTypes:  # which `isinstance` would take for its target
            return weakref.proxy(self.of(value.__repr__.__self__))
        if isinstance(value, nn.Module):
            return self._outer.copy(value) if self._outer else self._module(value, label)
        if isinstance(value, _LEAVES):
            copy = self._leaf(value)
            if label and isinstance(value, nn.Parameter):
                self.found.append((label, copy))
            if kind is Spec:
                return copy
            if value.__dict__ and copy is not value and isinstance(copy, Fake):
                self._unfilled.append(partial(self._fill_tensor, value, copy))
            return self.remember(value, copy)
        if isinstance(value, tuple):
            items = [self.of(item, label) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else rebuilt(value, items)
        if isinstance(value, CONTAINERS):
            return self._container(value, label)
        if kind in CALLABLES:
            return self.functions.of(value)
        if kind is weakref.ref:
            target = value()
            is_copied = isinstance(target, (Tensor, dict, *_STATEFUL)) or is_plain_object(target)
            return weakref.ref(self.of(target)) if is_copied else value
        if kind is weakref.WeakMethod and value():
            return weakref.WeakMethod(self.of(value()))
        if is_plain_object(value) and kind not in _WEAK_CONTAINERS:
            if is_sentinel(value, self._files):
                return value
            copy = blank_like(value)
            self._unfilled.append(partial(self._fill_attributes, value, copy))
            return self.remember(value, copy)
        return self.remember(value, self._native(value))

    def _native(self, value: Any) -> Any:
        """Copy an object that is more than its attributes, if a run could change it."""
        kind = type(value)
        if isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
            return _array_copy(value)
        if kind is BuiltinMethodType:
            owner = value.__self__
            return value if owner is None else getattr(self.of(owner), value.__name__, value)
        if kind in _WEAK_CONTAINERS:
            items = self.copy_now(list(value.items() if hasattr(value, "items") else value))
            return kind(items)
        if kind is torch.ScriptObject:
            self.has_script_objects = True
            with suppress(RuntimeError):  # it has no __getstate__
                return value if holds_packed_weights(value) else deepcopy(value)
        if is_global_generator(value):  # `isolated` looks after those
            return value
        if kind is torch.Generator:
            return value.clone_state()
        if isinstance(value, _CONSTANTS) or kind is object or is_machinery(kind):
            return value
        copy = pickled_copy(value, self.copy_now, self._is_part)
        if copy is not value and is_own_generator(copy):
            self.generators.append(copy)
        return copy

    def _is_part(self, held: Any) -> bool:
        """Whether something inside a pickled object is this copier's to copy."""
        if type(held) is FunctionType:  # one that pickle can name may be the object's constructor
            return "<" in held.__qualname__
        is_ours = isinstance(held, (*_LEAVES, *CALLABLES, nn.Module, type)) or type(held) is object
        return is_ours or id(held) in self._copies or is_plain_object(held)

    def copy_now(self, value: Any) -> Any:
        """Return a value's copy with its containers filled, for a constructor that reads them."""
        copy = self.of(value)
        while self._unfilled:
            self._unfilled.popleft()()
        return copy

    def _fill_tensor(self, original: Any, copy: Tensor) -> None:
        """Copy the attributes that were set on a tensor, which `forward` may change too."""
        for name, value in vars(original).items():
            if name in vars(copy) and not isinstance(value, Tensor):
                vars(copy)[name] = self.of(value)

    def _fill_attributes(self, original: Any, copy: Any) -> None:
        in_dict = own_dict(original)
        for name, value in attributes_of(original).items():
            if name in in_dict:
                own_dict(copy)[name] = self.of(value, name)
            else:
                object.__setattr__(copy, name, self.of(value, name))

    def _container(self, original: Any, label: str) -> Any:
        base: Any = next(kind for kind in (OrderedDict, *CONTAINERS) if isinstance(original, kind))
        copy: Any
        if isinstance(original, defaultdict):
            copy = defaultdict.__new__(type(original))
            copy.default_factory = self.of(original.default_factory)
        else:
            copy = base.__new__(type(original))
        if base is deque:
            deque.__init__(copy, (), original.maxlen)

        def fill() -> None:
            if isinstance(original, dict):
                for key, value in list(base.items(original)):
                    new_key = self.of(key) if _is_unique(key) else key
                    base.__setitem__(
                        copy,
                        new_key,
                        self.of(value, f"{label}_{key}" if type(key) is str else label),
                    )
            elif base is set:
                set.update(copy, [self.of(item) if _is_unique(item) else item for item in original])
            else:
                base.extend(copy, [self.of(item, label) for item in original])
            if type(original) is not base:
                self._fill_attributes(original, copy)

        self._unfilled.append(fill)
        return self.remember(original, copy)

    def _module(self, original: nn.Module, label: str) -> nn.Module:
        copy: nn.Module
        if type(original) in self._ordinary:
            copy = object.__new__(type(original))
            self._unfilled.append(partial(self._fill_module, original, copy))
        else:
            copy = self._any_module(original)
        if label:
            self.found.append((label, copy))
        return self.remember(original, copy)  # type: ignore[no-any-return]

    def _any_module(self, original: nn.Module) -> nn.Module:
        """Copy a module whose class is new here, or needs more than its attributes copied."""
        kind = type(original)
        self._files.add(kind.__module__)
        if isinstance(original, torch.jit.ScriptModule):
            self.has_script_objects = True
            return _torch.copy_script_module(
                original, partial(replaced, kind=Tensor, replace=self.of)
            )
        copy = object.__new__(kind)
        if unit := _torch.fsdp_unit(original):
            self.sharded[copy] = unit
            self.gathered |= unit.gathered
        self._last.append(partial(self.functions.bind_methods, kind, partial(self._all_of, kind)))
        self._unfilled.append(partial(self._fill_module, original, copy))
        if hasattr(kind, "__slots__") or isinstance(copy, fx.GraphModule):
            self._unfilled.append(partial(self._fill_rest, original, copy))
        elif not _torch.is_fsdp_class(kind):
            self._ordinary.add(kind)
        return copy

    def _all_of(self, kind: type) -> list[Any]:
        return [copy for copy in self._copies.values() if type(copy) is kind]

    def _fill_module(self, original: nn.Module, copy: nn.Module) -> None:
        own, of = original.__dict__, self.of
        attributes = own.copy()
        object.__setattr__(copy, "__dict__", attributes)
        done = _NOTHING
        if _is_hookless(own):
            done = _HOOK_TABLES
            attributes.update(self._unused_tables)
            for name in _torch.HOOKS:
                attributes[name] = OrderedDict()
        for name, value in own.items():
            if name in done or type(value) in ATOMS:
                continue
            if name == "forward":
                attributes[name] = self.functions.of(value, is_hook=True)
            elif name not in _torch.MODULE_INTERNALS:
                attributes[name] = of(value, name)
            elif not value:
                attributes[name] = type(value)()
            elif name in _MEMBERS:
                members = attributes[name] = {}
                for key, member in value.items():
                    members[key] = of(member)
            elif name in _torch.HOOKS:
                hooks = attributes[name] = self._copies.get(id(value), type(value)())
                self.remember(value, hooks)
                self._last.append(partial(self._fill_hooks, value, hooks))
            else:
                attributes[name] = of(value)
        children = attributes[_torch.CHILDREN]
        if children and (wrapped := _torch.wrapped_module_name(original)):
            attributes["forward"] = children[wrapped].__call__

    def _fill_rest(self, original: nn.Module, copy: nn.Module) -> None:
        for name, value in slots_of(original).items():
            object.__setattr__(copy, name, self.of(value, name))
        if isinstance(copy, fx.GraphModule):
            _torch.silence_graph_module(copy)

    def _fill_hooks(self, original: dict[int, Any], hooks: dict[int, Any]) -> None:
        for key, hook in original.items():
            if not _torch.is_sharding_hook(hook):
                hooks[key] = self.functions.of(hook, is_hook=True)
