"""Which module is running: records each call of the copied model's modules."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from copy import deepcopy
from itertools import islice
from types import MethodType
from typing import Any, NamedTuple

import numpy
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from fxsum import _torch
from fxsum._utils import limits
from fxsum._utils.frames import Place, Places, spelt
from fxsum._utils.limits import LimitReached
from fxsum._utils.objects import is_plain_object, own_dict
from fxsum._utils.trees import ATOMS, SEQUENCES, is_mapping
from fxsum.dag.records import ModuleCall, Nested, TensorInfo
from fxsum.fake.tensor import Fake
from fxsum.shape_prop.kernels import Kernels
from fxsum.tracing.progress import Progress

# A list of all layers' caches, passed to each layer, would otherwise make the record quadratic.
_ITEMS_DESCRIBED = 64
FAILED_MODULE = "fxsum_module"  # on an exception: the innermost module that it left


def _nested(value: Any, depth: int = 16) -> Nested:
    kind = type(value)
    if kind in ATOMS:
        return None
    if issubclass(kind, Fake):
        return value.fx_layout.info  # type: ignore[no-any-return]
    if not depth:
        return None
    if issubclass(kind, SEQUENCES):
        return _each_nested(value, depth - 1)
    if is_mapping(value):
        return _each_nested(value.values(), depth - 1)
    if isinstance(value, numpy.ndarray):
        return TensorInfo(value.shape, value.dtype.name, value.nbytes)
    if is_plain_object(value):  # such as images with their sizes or their mask
        held = [item.fx_layout.info for item in own_dict(value).values() if type(item) is Fake]
        return tuple(held) or None
    return None


def _each_nested(
    values: Iterable[Any], depth: int = 16, most: int | None = _ITEMS_DESCRIBED
) -> tuple[Nested, ...]:
    found = []
    for value in islice(values, most):
        found.append(value.fx_layout.info if type(value) is Fake else _nested(value, depth))
    return tuple(found)


def _has_global_hooks() -> bool:
    """Whether there is a hook for all modules, besides that of `process.module_calls_watched`."""
    first, second, third, fourth = _torch.GLOBAL_HOOKS
    return len(first) > 1 or bool(second or third or fourth)


class Scopes:
    """The stack of module calls, and the record of those that have run."""

    def __init__(self, kernels: Kernels, progress: Progress) -> None:
        self.calls: list[ModuleCall] = []
        self.current = -1
        self.module = ""
        self.place: Place | None = None  # the line of the model's own code that made that call
        self._depth = 0
        self._places = Places()
        self._kernels, self._progress = kernels, progress

    def watch(self, name: str, module: nn.Module) -> None:
        attributes = module.__dict__
        watcher = _Watcher(self, name, module, getattr(module, "forward", None))
        attributes[_torch.CALL_OVERRIDE], attributes["forward"] = watcher.with_hooks, watcher
        attributes["__getstate__"] = watcher.state_for_a_copy
        if isinstance(module, LazyModuleMixin):
            unrecorded = self._progress.rehearsing()
            attributes["initialize_parameters"] = unrecorded(module.initialize_parameters)

    @staticmethod
    def unwatch(module: nn.Module) -> None:
        attributes = module.__dict__
        attributes.pop(_torch.CALL_OVERRIDE, None)
        attributes.pop("forward", None)
        attributes.pop("__getstate__", None)

    def run(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._progress.is_silent:
            return function(*args, **kwargs)
        parent, outer = self.current, self.module
        self.module = name
        if self._progress.phase == "backward":  # checkpointing runs it again
            try:
                return function(*args, **kwargs)
            finally:
                self.module = outer
        start, result = self._kernels.node, None
        positional = _each_nested(args, most=None)
        named = _each_nested(kwargs.values()) if kwargs else ()
        number = self.current = len(self.calls)
        self.calls.append(None)  # type: ignore[arg-type]
        self._depth += 1
        outer_place = self.place
        self.place = place = self._places.innermost(sys._getframe(2), outer_place)
        try:
            if self._depth > limits.NESTING + 1:
                raise LimitReached(f"is nested past the limit of {limits.NESTING:,} module calls")
            if number > limits.OPERATIONS:
                raise LimitReached(f"did not end within the limit of {number - 1:,} module calls")
            result = function(*args, **kwargs)
            return result
        except BaseException as error:
            vars(error).setdefault(FAILED_MODULE, name)
            raise
        finally:
            self.current, self.module, self.place = parent, outer, outer_place
            self._depth -= 1
            if type(result) is Fake:
                returned, result_is_mapping = result.fx_layout.info, False
            else:
                returned, result_is_mapping = _nested(result), is_mapping(result)  # type: ignore[assignment]
            self.calls[number] = ModuleCall(
                name, None if parent < 0 else parent, start, self._kernels.node, positional, named,
                returned, False, result_is_mapping, spelt(place),
            )  # fmt: skip

    def run_in_root(self, work: Callable[[], Any]) -> Any:
        """Call `work` as a last part of the root's call, which is over."""
        if self._progress.is_silent:
            return work()
        self.current = 0
        try:
            return work()
        finally:
            self.current, self.calls[0] = -1, self.calls[0]._replace(stop=self._kernels.node)

    def last_nodes(self) -> dict[str, int]:
        """Return the last operation of each module below the root that has run any."""
        ended = filter(None, self.calls[1:])
        return {call.module: call.stop - 1 for call in ended if call.stop > call.start}


class _Watcher:
    """Stands in for a module's `forward`, so that calling that by name is seen too."""

    __slots__ = ("__wrapped__", "_is_entered", "_module", "_name", "_scopes")

    def __init__(self, scopes: Scopes, name: str, module: nn.Module, forward: Any) -> None:
        self._scopes, self._name, self._module, self.__wrapped__ = scopes, name, module, forward
        self._is_entered = False

    def with_hooks(self, /, *args: Any, **kwargs: Any) -> Any:
        attributes = self._module.__dict__
        has_hooks = any(_torch.own_hooks(attributes)) or _has_global_hooks()
        if attributes.get("forward") is self and not has_hooks:
            return self._scopes.run(self._name, self.__wrapped__, args, kwargs)
        self._is_entered = True
        try:
            hooked = MethodType(_torch.call_with_hooks, self._module)
            return self._scopes.run(self._name, hooked, args, kwargs)
        finally:
            self._is_entered = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_entered:
            self._is_entered = False
            return self.__wrapped__(*args, **kwargs)
        return self._scopes.run(self._name, self.__wrapped__, args, kwargs)

    def state_for_a_copy(self) -> Any:
        """Stand in for `__getstate__`, so that a copy that `forward` makes is in no cycle."""
        module = self._module
        state = getattr(type(module), "__getstate__", vars)(module).copy()
        state.pop("__getstate__", None)
        if state.get("forward") is self:
            state["forward"] = self.__wrapped__
            if getattr(self.__wrapped__, "__func__", None) is type(module).forward:
                del state["forward"]
        state[_torch.CALL_OVERRIDE] = _CallOfACopy(self._scopes, self._name, weakref.ref(module))
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self.__wrapped__, memo)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


class _CallOfACopy(NamedTuple):
    """Records the calls of a module that `forward` has copied, under the original's name."""

    scopes: Scopes
    name: str
    module: weakref.ref[nn.Module]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        hooked = MethodType(_torch.call_with_hooks, self.module())
        return self.scopes.run(self.name, hooked, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> _CallOfACopy:
        return self._replace(module=weakref.ref(memo[id(self.module())]))
