"""The structural copy: new objects around storage-free tensors, so that the user's stay as is.

`copy.deepcopy` would allocate, recurse too deeply, and fail on weight-normed and pruned models.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import deepcopy
from enum import Enum
from functools import partial
from operator import itemgetter
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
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
from fxsum._utils.process import is_global_generator
from fxsum._utils.trees import ATOMS, rebuilt, replaced
from fxsum.fake.packed import holds_packed_weights
from fxsum.fake.tensor import Fake
from fxsum.spec import Spec

_CONTAINERS = (list, dict, set, deque)
_LEAVES = (Tensor, Spec)
# What a function may refer to, and must not reach the original of.
_STATEFUL = (nn.Module, nn.Parameter, torch.optim.Optimizer, torch.amp.GradScaler)
_CALLABLES = (FunctionType, MethodType, partial)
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


def _global_names(code: CodeType) -> Iterable[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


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


def _holds_weights(value: Any) -> bool:
    if type(value) is weakref.ref:
        value = value()
    if isinstance(value, dict):
        value = list(value.values())
    elif not isinstance(value, list | tuple) and is_plain_object(value):
        value = [value, *attributes_of(value).values()]
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, _STATEFUL) for item in items)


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
        self.sharded: dict[nn.Module, tuple[Any, ...]] = {}  # the copies of FSDP's units
        self.gathered: dict[int, Any] = {}  # and their weights; see `_torch.fsdp_unit`
        unused: OrderedDict[int, Any] = OrderedDict()  # one for all, as no call reads them
        self._unused_tables = dict.fromkeys(_torch.SIDE_TABLES, unused)
        self._leaf, self._outer = leaf, outer
        self._files: set[str] = set()  # those that define the modules
        self._ordinary: set[type] = set()  # the classes of modules that are only their `__dict__`
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # kept alive, so that their ids stay theirs
        self._unfilled: deque[Callable[[], None]] = deque()
        self._last: deque[Callable[[], None]] = deque()

    def copy(self, root: Any, label: str = "") -> Any:
        result = self._of(root, label)
        while self._unfilled or self._last:
            (self._unfilled or self._last).popleft()()
        return result

    def _remember(self, original: Any, copy: Any) -> Any:
        self._copies[id(original)] = copy
        self._originals.append(original)
        return copy

    def _of(self, value: Any, label: str = "") -> Any:
        """Return a value's copy. A container is filled later, so that nothing recurses."""
        kind = type(value)
        if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, value))):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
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
            return self._remember(value, copy)
        if isinstance(value, tuple):
            items = [self._of(item, label) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else rebuilt(value, items)
        if isinstance(value, _CONTAINERS):
            return self._container(value, label)
        if kind in _CALLABLES:
            return self._callable(value, is_hook=False)
        if kind is weakref.ref:
            target = value()
            is_copied = isinstance(target, (Tensor, dict, *_STATEFUL))
            return weakref.ref(self._of(target)) if is_copied else value
        if is_plain_object(value) and kind not in _WEAK_CONTAINERS:
            if is_sentinel(value, self._files):
                return value
            copy = blank_like(value)
            self._unfilled.append(partial(self._fill_attributes, value, copy))
            return self._remember(value, copy)
        return self._remember(value, self._native(value))

    def _native(self, value: Any) -> Any:
        """Copy an object that is more than its attributes, if a run could change it."""
        kind = type(value)
        if isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
            return _array_copy(value)
        if kind is BuiltinMethodType:
            owner = value.__self__
            return value if owner is None else getattr(self._of(owner), value.__name__, value)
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
        return pickled_copy(value, self.copy_now, self._is_part)

    def _is_part(self, held: Any) -> bool:
        """Whether something inside a pickled object is this copier's to copy."""
        if type(held) is FunctionType:  # one that pickle can name may be the object's constructor
            return "<" in held.__qualname__
        is_ours = isinstance(held, (*_LEAVES, *_CALLABLES, nn.Module, type)) or type(held) is object
        return is_ours or id(held) in self._copies or is_plain_object(held)

    def copy_now(self, value: Any) -> Any:
        """Return a value's copy with its containers filled, for a constructor that reads them."""
        copy = self._of(value)
        while self._unfilled:
            self._unfilled.popleft()()
        return copy

    def _fill_tensor(self, original: Any, copy: Tensor) -> None:
        """Copy the attributes that were set on a tensor, which `forward` may change too."""
        for name, value in vars(original).items():
            if name in vars(copy) and not isinstance(value, Tensor):
                vars(copy)[name] = self._of(value)

    def _fill_attributes(self, original: Any, copy: Any) -> None:
        in_dict = own_dict(original)
        for name, value in attributes_of(original).items():
            if name in in_dict:
                own_dict(copy)[name] = self._of(value, name)
            else:
                object.__setattr__(copy, name, self._of(value, name))

    def _container(self, original: Any, label: str) -> Any:
        base: Any = next(kind for kind in (OrderedDict, *_CONTAINERS) if isinstance(original, kind))
        copy: Any
        if isinstance(original, defaultdict):
            copy = defaultdict.__new__(type(original))
            copy.default_factory = original.default_factory
        else:
            copy = base.__new__(type(original))
        if base is deque:
            deque.__init__(copy, (), original.maxlen)

        def fill() -> None:
            if isinstance(original, dict):
                for key, value in list(base.items(original)):
                    new_key = self._of(key) if _is_unique(key) else key
                    base.__setitem__(
                        copy,
                        new_key,
                        self._of(value, f"{label}_{key}" if type(key) is str else label),
                    )
            elif base is set:
                set.update(
                    copy, [self._of(item) if _is_unique(item) else item for item in original]
                )
            else:
                base.extend(copy, [self._of(item, label) for item in original])
            if type(original) is not base:
                self._fill_attributes(original, copy)

        self._unfilled.append(fill)
        return self._remember(original, copy)

    def _module(self, original: nn.Module, label: str) -> nn.Module:
        copy: nn.Module
        if type(original) in self._ordinary:
            copy = object.__new__(type(original))
            self._unfilled.append(partial(self._fill_module, original, copy))
        else:
            copy = self._any_module(original)
        if label:
            self.found.append((label, copy))
        return self._remember(original, copy)  # type: ignore[no-any-return]

    def _any_module(self, original: nn.Module) -> nn.Module:
        """Copy a module whose class is new here, or needs more than its attributes copied."""
        kind = type(original)
        self._files.add(kind.__module__)
        if isinstance(original, torch.jit.ScriptModule):
            self.has_script_objects = True
            return _torch.copy_script_module(
                original, partial(replaced, kind=Tensor, replace=self._of)
            )
        copy = object.__new__(kind)
        if unit := _torch.fsdp_unit(original):
            # Unless it is told otherwise, the outermost unit keeps its weights whole.
            *first, reshards, replicas = unit[0]
            reshards = bool(self.sharded) if reshards is None else reshards
            self.sharded[copy] = (*first, reshards, replicas)
            self.gathered |= unit[1]
        self._unfilled.append(partial(self._fill_module, original, copy))
        if hasattr(kind, "__slots__") or isinstance(copy, fx.GraphModule):
            self._unfilled.append(partial(self._fill_rest, original, copy))
        elif not _torch.is_fsdp_class(kind):
            self._ordinary.add(kind)
        return copy

    def _fill_module(self, original: nn.Module, copy: nn.Module) -> None:
        own, of = original.__dict__, self._of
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
            if name not in _torch.MODULE_INTERNALS:
                attributes[name] = of(value, name)
            elif not value:
                attributes[name] = type(value)()
            elif name in _MEMBERS:
                members = attributes[name] = {}
                for key, member in value.items():
                    members[key] = of(member)
            elif name in _torch.HOOKS:
                hooks = attributes[name] = self._copies.get(id(value), type(value)())
                self._remember(value, hooks)
                self._last.append(partial(self._fill_hooks, value, hooks))
            else:
                attributes[name] = of(value)
        children = attributes[_torch.CHILDREN]
        if children and (wrapped := _torch.wrapped_module_name(original)):
            attributes["forward"] = children[wrapped].__call__

    def _fill_rest(self, original: nn.Module, copy: nn.Module) -> None:
        for name, value in slots_of(original).items():
            object.__setattr__(copy, name, self._of(value, name))
        if isinstance(copy, fx.GraphModule):
            _torch.silence_graph_module(copy)

    def _fill_hooks(self, original: dict[int, Any], hooks: dict[int, Any]) -> None:
        for key, hook in original.items():
            if _torch.is_sharding_hook(hook):
                continue
            is_function = type(hook) in _CALLABLES
            hooks[key] = self._callable(hook, is_hook=True) if is_function else self._of(hook)

    def _callable(self, original: Any, is_hook: bool) -> Any:
        """Copy a function, so that where it refers to the model it refers to the copy.

        A hook also gets copies of the objects it sees, where it would leave fake tensors.
        """
        if isinstance(original, MethodType):
            return MethodType(original.__func__, self._of(original.__self__))
        if isinstance(original, partial):
            keywords = {name: self._of(value, name) for name, value in original.keywords.items()}
            copy = partial(self._of(original.func), *self._of(original.args, "args"), **keywords)
            vars(copy).update({name: self._of(value) for name, value in vars(original).items()})
            return copy
        if _torch.COMPILED_FROM in vars(original):
            return self._of(vars(original)[_torch.COMPILED_FROM])
        if (original.__module__ or "").startswith("torch.") and not original.__closure__:
            return original

        code, space = original.__code__, original.__globals__
        helpers = {original}

        def is_model(value: Any) -> bool:
            if type(value) in ATOMS or isinstance(value, type | ModuleType):
                return False
            if is_hook and (isinstance(value, _CONTAINERS) or is_plain_object(value)):
                return True
            if type(value) is FunctionType and value.__globals__ is space and value not in helpers:
                helpers.add(value)  # one of the same file may refer to the model in turn
                if any(is_model(space.get(name)) for name in _global_names(value.__code__)):
                    return True
            is_bound = isinstance(getattr(value, "__self__", None), nn.Module)
            is_handle = isinstance(value, RemovableHandle)
            return is_bound or is_handle or id(value) in self._copies or _holds_weights(value)

        names = [name for name in _global_names(code) if name in space and is_model(space[name])]
        cells = list(original.__closure__ or ())
        if not (names or cells or original.__defaults__):
            return original
        new_space = dict(space) if names else space
        replacements = {}
        for index, cell in enumerate(cells):
            with suppress(ValueError):  # an empty cell
                held = cell.cell_contents
                if is_hook or callable(held) or is_model(held) or isinstance(held, _CONTAINERS):
                    cells[index] = replacements[code.co_freevars[index]] = CellType(held)
        function = FunctionType(code, new_space, original.__name__, None, tuple(cells))
        function.__kwdefaults__ = original.__kwdefaults__
        vars(function).update(vars(original))

        def point_at_copy(value: Any, name: str) -> Any:
            return self._of(value, name) if type(value) in _CALLABLES or is_model(value) else value

        def fill() -> None:
            for name in names:
                new_space[name] = self._of(space[name], name)
            for name, cell in replacements.items():
                cell.cell_contents = point_at_copy(cell.cell_contents, name)
            defaults = original.__defaults__ or ()
            labels = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
            function.__defaults__ = tuple(map(point_at_copy, defaults, labels)) or None

        self._last.append(fill)
        return self._remember(original, function)
