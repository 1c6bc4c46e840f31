"""`empty_weights`: build a model without its weights."""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from fxsum import _torch
from fxsum._utils.process import random_state_kept, registration_watched
from fxsum._utils.undo import Undo, applied
from fxsum.fake.devices import MOVES, on_the_cpu
from fxsum.fake.operators import run_with_own_draws, traits_of

# A tensor that may be a table, a mask or a list of rates keeps its values up to this size.
_LARGEST_KEPT = 2**22
# Random and uninitialised tensors nearly always become weights.
_LARGEST_KEPT_RANDOM = 2**14
_ALL_KEPT_BYTES = 256 * 2**20
_META = torch.device("meta")
_NO_VALUES = (
    "The constructor reads a value of a weight or of a large tensor, which has none inside "
    "fxsum.empty_weights(). Build that part outside it."
)


def _to_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else torch.empty_like(tensor, device=_META)


def _size_bound(leaves: list[Any]) -> float:
    """No operator makes more elements than all its operands and numbers multiplied."""
    sizes = [leaf.numel() for leaf in leaves if isinstance(leaf, Tensor)]
    numbers = [abs(leaf) for leaf in leaves if type(leaf) in (int, float) and abs(leaf) > 1]
    return float(prod(min(factor, 1e12) for factor in (*sizes, *numbers)[:24]))


class _SmallTensorsOnly(_torch.DispatchMode):
    """Runs an operator for real if all it touches is small and real, and else on meta."""

    def __init__(self) -> None:
        super().__init__()
        # Entries go with their storages. The callbacks are builtins, which cannot swallow a Ctrl-C.
        self.made: dict[weakref.ref[torch.UntypedStorage], dict[Any, Tensor]] = {}
        self._large: dict[weakref.ref[torch.UntypedStorage], int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.no_function_modes():
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        leaves = _torch.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            if traits.written and traits.written[0][0] == 0 and isinstance(args[0], Tensor):
                return args[0]  # initialising what has no values
            if traits.name == "aten::_local_scalar_dense":
                raise RuntimeError(_NO_VALUES)
            return self._on_meta(op, args, kwargs)
        if not (op.is_view or traits.written or traits.needs_values):
            is_weight = traits.is_random or "empty" in traits.name
            is_full = sum(self._large.values()) > _ALL_KEPT_BYTES
            limit = _LARGEST_KEPT_RANDOM if is_weight or is_full else _LARGEST_KEPT
            if _size_bound(leaves) > limit:
                try:
                    result = self._on_meta(op, args, kwargs)
                except (RuntimeError, NotImplementedError):
                    result = None
                if any(
                    isinstance(leaf, Tensor) and leaf.numel() > limit
                    for leaf in _torch.tree_leaves(result)
                ):
                    return result
        result = run_with_own_draws(op, args, kwargs)
        if not traits.written and (not op.is_view or traits.name == "aten::lift_fresh"):
            _torch.tree_map_only(Tensor, self._track, result)
        return result

    def _on_meta(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if traits_of(op).name != "aten::index":  # which takes real indices, masks included
            args, kwargs = _torch.tree_map_only(Tensor, _to_meta, (args, kwargs))
        if "device" in kwargs:
            kwargs = kwargs | {"device": _META}
        return op(*args, **kwargs)

    def _track(self, tensor: Tensor) -> None:
        if tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            self.made.setdefault(weakref.ref(storage, self.made.pop), {})
            if tensor.numel() > _LARGEST_KEPT_RANDOM:
                self._large[weakref.ref(storage, self._large.pop)] = storage.nbytes()


class _NoAccelerator(_torch.FunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in MOVES:
            return args[0]
        if name == "__set__" and func.__self__.__name__ == "data" and args[0].is_meta:
            return func(args[0], _to_meta(args[1]))
        if getattr(func, "__module__", None) == "torch.nn.init":
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                return tensor
        args, kwargs = on_the_cpu(name, args, kwargs or {}, keep_meta=True)
        return func(*args, **kwargs)


def _weights_dropped(undo: Undo) -> None:
    tensors = _SmallTensorsOnly()

    def drop_values(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if nn.parameter.is_lazy(parameter):
            return None
        with _torch.no_modes():
            if parameter.layout is not torch.strided or parameter.is_meta:
                return None
            views = tensors.made.get(weakref.ref(parameter.untyped_storage()))
            if views is None:
                return None  # it was there before, and is not ours to empty
            view = parameter.storage_offset(), parameter.shape, parameter.stride(), parameter.dtype
            meta = views.setdefault(view, _to_meta(parameter))  # so that tied ones stay tied
            empty = _torch.make_subclass(type(parameter), meta, parameter.requires_grad)
            vars(empty).update(vars(parameter))
            try:
                torch.utils.swap_tensors(parameter, empty)  # the constructor may still hold it
            except RuntimeError:
                return empty
        return None

    registration_watched(undo, "parameter", drop_values)
    _torch.switches_kept(undo)
    _torch.modes_kept(undo)
    _NoAccelerator().__enter__()
    tensors.__enter__()


def empty_weights() -> AbstractContextManager[None]:
    """Inside, new parameters are made on the meta device and take no memory.

    Unlike `torch.device("meta")`, small tensors that are not parameters keep their values, since
    constructors and `forward` read them. Other threads are not affected.
    """
    return applied(random_state_kept, _weights_dropped)
