"""`empty_weights`: build a model without its weights."""

from __future__ import annotations

import weakref
from collections import Counter
from contextlib import AbstractContextManager, suppress
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from fxsum import _torch
from fxsum._utils.process import gpu_stood_in, registration_watched
from fxsum._utils.random_state import random_state_kept
from fxsum._utils.trees import replaced
from fxsum._utils.undo import Undo, applied
from fxsum.errors import FxsumError
from fxsum.fake.conversion import STALE
from fxsum.fake.devices import MOVES, on_the_cpu
from fxsum.fake.operators import run_with_own_draws, traits_of

# A tensor that may be a table, a mask or a list of rates keeps its values up to this size.
_LARGEST_KEPT = 2**22
_ALWAYS_KEPT = 2**14
# Of the tensors between those sizes that are alive; of the random ones that are ever drawn; and of
# those that one operator ever makes in one size, as the allocator may not reuse a dropped weight.
_ALL_KEPT_BYTES = 256 * 2**20
_SQUARING = ("aten::eye", "aten::diag_embed")
_META = torch.device("meta")
# On a storage: the meta one that took its place, and on that, the real one.
_EMPTIED, _REAL = "fxsum_emptied", "fxsum_real"


class NoValues(FxsumError, NotImplementedError, TypeError):
    """Also of the kinds that torch raises for a meta tensor, which some libraries catch."""

    def __init__(self, *args: object) -> None:
        super().__init__(
            "The constructor reads the values of a weight or of a large tensor, which has none "
            "inside fxsum.empty_weights(). Build that part outside it."
        )


def _marks(tensor: Tensor) -> dict[str, Any]:
    """Return the attributes of a tensor's storage, which its views share."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return vars(tensor.untyped_storage()) if is_plain else {}


def _tensors_in(arguments: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    replaced(arguments, Tensor, tensors.append)
    return tensors


def _to_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else torch.empty_like(tensor, device=_META)


def _meta_view(tensor: Tensor) -> Tensor:
    """Make a meta tensor like a real one. Those over one real storage share a meta storage."""
    storage = tensor.untyped_storage()
    if _EMPTIED not in vars(storage):
        vars(storage)[_EMPTIED] = torch.UntypedStorage(storage.nbytes(), device=_META)
        vars(vars(storage)[_EMPTIED])[_REAL] = weakref.ref(storage)
    place = vars(storage)[_EMPTIED], tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=_META).set_(*place)


def _swapped_for_meta(tensor: Tensor) -> Tensor:
    """Turn a tensor into a meta one in place, as others may hold it, or else return a new one."""
    empty = _torch.make_subclass(type(tensor), _meta_view(tensor), tensor.requires_grad)
    vars(empty).update(vars(tensor))
    with suppress(RuntimeError):  # it has views or weak references
        torch.utils.swap_tensors(tensor, empty)
        return tensor
    return empty  # type: ignore[no-any-return]


def _size_bound(name: str, leaves: list[Any]) -> float:
    """Bound an operator's output by the product of all its operands' sizes and its numbers."""
    sizes = [leaf.numel() for leaf in leaves if isinstance(leaf, Tensor)]
    numbers = [abs(leaf) for leaf in leaves if type(leaf) in (int, float) and abs(leaf) > 1]
    bound = float(prod(min(factor, 1e12) for factor in (*sizes, *numbers)[:24]))
    return bound * bound if name in _SQUARING else bound


class _SmallTensorsOnly(_torch.DispatchMode):
    """Runs an operator for real if all it touches is small and has values, and else on meta."""

    def __init__(self) -> None:
        super().__init__()
        # Entries go with their storages. The callback is a builtin, so it swallows no Ctrl-C.
        self._made: dict[weakref.ref[torch.UntypedStorage], None] = {}
        self._large: dict[weakref.ref[torch.UntypedStorage], int] = {}
        self._drawn_bytes = 0
        self._made_bytes: Counter[tuple[Any, int]] = Counter()  # by operator and elements
        self._overused: set[Any] = set()  # operators that have made too much of some size
        self._stale: list[Tensor] = []
        self.has_stale = False

    def has_made(self, tensor: Tensor) -> bool:
        return (
            tensor.layout is torch.strided and weakref.ref(tensor.untyped_storage()) in self._made
        )

    def lacks_values(self, tensor: Tensor) -> bool:
        return tensor.is_meta or (self.has_stale and STALE in _marks(tensor))

    def pass_over_write(self, tensor: Tensor) -> None:
        """Leave out a write that has no values, and mark the real memory that misses it."""
        if not tensor.is_meta:
            if not self.has_made(tensor):
                raise NoValues
            self._stale.append(tensor)
            storage = tensor.untyped_storage()
        else:
            storage = _marks(tensor).get(_REAL, lambda: None)()
        if storage is not None:
            vars(storage)[STALE] = self.has_stale = True

    def empty_stale_tensors(self) -> None:
        with _torch.no_modes():
            while self._stale:
                _swapped_for_meta(self._stale.pop())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.no_function_modes():
            return self._run(op, args, kwargs or {})

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits = traits_of(op)
        leaves = _torch.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_real_view = op.is_view and not any(tensor.is_meta for tensor in tensors)
        if any(map(self.lacks_values, tensors)) and not is_real_view:
            targets = [
                args[at] if at < len(args) else kwargs.get(key) for at, key in traits.written
            ]
            for target in _tensors_in(targets):
                self.pass_over_write(target)
            if len(targets) == 1 and isinstance(targets[0], Tensor):
                return targets[0]
            return self._on_meta(op, args, kwargs)
        is_full = sum(self._large.values()) > _ALL_KEPT_BYTES
        is_full |= traits.is_random and self._drawn_bytes > _ALL_KEPT_BYTES
        limit = _ALWAYS_KEPT if is_full else _LARGEST_KEPT
        if (
            traits.is_random
            and traits.written
            and tensors[0].numel() > limit
            and self.has_made(tensors[0])
        ):
            self.pass_over_write(tensors[0])
            return tensors[0]
        is_new = not (op.is_view or traits.written or traits.needs_values)
        surely_kept = _ALWAYS_KEPT if op in self._overused else limit
        if is_new and _size_bound(traits.name, leaves) > surely_kept:
            with suppress(RuntimeError, NotImplementedError):
                result = self._on_meta(op, args, kwargs)
                for size in map(Tensor.numel, _tensors_in(result)):
                    if size > limit or self._made_bytes[op, size] > _ALL_KEPT_BYTES:
                        return result
        result = run_with_own_draws(op, args, kwargs)
        for tensor in _tensors_in(result):
            self._drawn_bytes += traits.is_random and tensor.numel() * tensor.itemsize
            if not traits.written and (not op.is_view or traits.name == "aten::lift_fresh"):
                self._track(tensor, op)
        return result

    def _on_meta(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Indexing takes real indices, masks included.
        kept = _tensors_in(args[1]) if traits_of(op).name == "aten::index" else []

        def moved(tensor: Tensor) -> Tensor:
            is_kept = any(tensor is index for index in kept) and not self.lacks_values(tensor)
            return tensor if is_kept else _to_meta(tensor)

        args, kwargs = replaced((args, kwargs), Tensor, moved)
        return op(*args, **kwargs | ({"device": _META} if "device" in kwargs else {}))

    def _track(self, tensor: Tensor, op: Any) -> None:
        if tensor.layout is torch.strided:
            storage = tensor.untyped_storage()
            self._made.setdefault(weakref.ref(storage, self._made.pop))
            if tensor.numel() > _ALWAYS_KEPT:
                self._large[weakref.ref(storage, self._large.pop)] = storage.nbytes()
                self._made_bytes[op, tensor.numel()] += storage.nbytes()
                if self._made_bytes[op, tensor.numel()] > _ALL_KEPT_BYTES:
                    self._overused.add(op)


class _NoAccelerator(_torch.FunctionMode):
    """Keeps tensors off GPUs, skips initialising weights, and explains a read of their values."""

    def __init__(self, tensors: _SmallTensorsOnly) -> None:
        super().__init__()
        self._tensors = tensors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in MOVES:
            return args[0]
        if name == "__set__" and func.__self__.__name__ == "data" and args[0].is_meta:
            return func(args[0], _to_meta(args[1]))
        if getattr(func, "__module__", None) == "torch.nn.init":
            tensor = args[0] if args else kwargs["tensor"]
            if tensor.is_meta:
                self._tensors.pass_over_write(tensor)
                return tensor
        if name in ("numpy", "__array__", "tolist") and self._tensors.lacks_values(args[0]):
            raise NoValues
        args, kwargs = on_the_cpu(name, args, kwargs, keep_meta=True)
        try:
            return func(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            is_ours = any(map(self._tensors.lacks_values, _tensors_in((args, kwargs))))
            if is_ours and _torch.ABOUT_META.search(str(error)):
                raise NoValues from error
            raise


def _weights_dropped(undo: Undo) -> None:
    tensors = _SmallTensorsOnly()

    def drop_values(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if nn.parameter.is_lazy(parameter):
            return None
        with _torch.no_modes():
            # One that was there before is not ours to empty.
            if parameter.is_meta or not tensors.has_made(parameter):
                return None
            return _swapped_for_meta(parameter)

    registration_watched(undo, "parameter", drop_values)
    _torch.switches_kept(undo)
    undo.append(tensors.empty_stale_tensors)
    _torch.modes_kept(undo)
    _NoAccelerator(tensors).__enter__()
    tensors.__enter__()


def empty_weights() -> AbstractContextManager[None]:
    """Inside, new parameters are made on the meta device and take no memory.

    Unlike `torch.device("meta")`, small tensors that are not parameters keep their values, since
    constructors and `forward` read them. Other threads are not affected.
    """
    return applied(random_state_kept, gpu_stood_in, _weights_dropped)
