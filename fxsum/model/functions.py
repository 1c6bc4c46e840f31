"""Copies of functions, which refer to the model's copy where the originals refer to the model."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from types import CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from torch import nn

from fxsum import _torch
from fxsum._utils.frames import is_users_file
from fxsum._utils.objects import is_plain_object
from fxsum._utils.trees import ATOMS
from fxsum.model.references import CACHED_FUNCTION, CONTAINERS, contents, globals_of, leads_to

if TYPE_CHECKING:
    from fxsum.model.copying import Copier

CALLABLES = (FunctionType, MethodType, partial, CACHED_FUNCTION)


class FunctionCopier:
    """Copies the functions that a `Copier` meets.

    A hook is a function that the user has attached to the model, such as a replaced `forward` or a
    loss. It also gets copies of the lists and objects that it sees, as it is there to fill them.
    """

    def __init__(self, copier: Copier) -> None:
        self.seen: list[FunctionType] = []  # the originals, whose other globals stay shared
        self._copier = copier
        self._spaces: dict[int, dict[str, Any]] = {}  # the copies of files' globals

    def of(self, original: Any, is_hook: bool = False) -> Any:
        """Return the copy of a callable. What it refers to is filled in later."""
        copier, kind = self._copier, type(original)
        if kind not in CALLABLES or copier.has_copied(original):
            return copier.of(original)
        if kind is MethodType:
            # A class's own method is looked after by `bind_methods`.
            name = getattr(original, "__name__", "")
            own = getattr(type(original.__self__), name, None) is original.__func__
            function = original.__func__ if own else self.of(original.__func__, is_hook)
            return MethodType(function, copier.of(original.__self__))
        if kind is CACHED_FUNCTION:
            if not self._reaches_model(original):
                return original
            inner = self.of(original.__wrapped__, is_hook)
            return copier.remember(original, lru_cache(**original.cache_parameters())(inner))
        if kind is partial:
            keywords = {name: copier.of(value, name) for name, value in original.keywords.items()}
            function, args = self.of(original.func, is_hook), copier.of(original.args, "args")
            copy = copier.remember(original, partial(function, *args, **keywords))
            vars(copy).update({name: copier.of(value) for name, value in vars(original).items()})
            return copy
        if _torch.COMPILED_FROM in vars(original):
            return self.of(vars(original)[_torch.COMPILED_FROM], is_hook)
        if (original.__module__ or "").startswith("torch.") and not original.__closure__:
            return original
        return self._function(original, is_hook)

    def _reaches_model(self, value: Any, space: dict[str, Any] | None = None) -> bool:
        return leads_to(value, self._copier.needs_copy, space)

    def _function(self, original: FunctionType, is_hook: bool) -> FunctionType:
        copier, code, space = self._copier, original.__code__, original.__globals__
        self.seen.append(original)

        def needs_copy(value: Any) -> bool:
            is_collection = isinstance(value, CONTAINERS) or is_plain_object(value)
            return (is_hook and is_collection) or self._reaches_model(value, space)

        def copied(value: Any, name: str) -> Any:
            return (
                copier.of(value, name) if type(value) in CALLABLES or needs_copy(value) else value
            )

        names = [name for name, value in globals_of(original).items() if needs_copy(value)]
        has_defaults = original.__defaults__ or original.__kwdefaults__
        if not (names or has_defaults or original.__closure__):
            return original
        if names and id(space) not in self._spaces:
            self._spaces[id(space)] = dict(space)
        new_space = self._spaces[id(space)] if names else space
        cells = list(original.__closure__ or ())
        new_cells = {}
        for index, cell in enumerate(cells):
            if copier.has_copied(cell):
                cells[index] = copier.of(cell)
            elif is_hook or type(contents(cell)) not in ATOMS:
                new_cell = copier.remember(cell, CellType(contents(cell)))
                cells[index] = new_cells[code.co_freevars[index]] = new_cell
        function = FunctionType(code, new_space, original.__name__, None, tuple(cells))

        def fill() -> None:
            for name in names:
                new_space[name] = copier.of(space[name], name)
            for name, cell in new_cells.items():
                cell.cell_contents = copied(cell.cell_contents, name)
            defaults = original.__defaults__ or ()
            labels = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
            function.__defaults__ = tuple(map(copied, defaults, labels)) or None
            keywords = (original.__kwdefaults__ or {}).items()
            function.__kwdefaults__ = {name: copied(value, name) for name, value in keywords}
            vars(function).update({name: copied(item, "") for name, item in vars(original).items()})

        copier.at_last(fill)
        return copier.remember(original, function)  # type: ignore[no-any-return]

    def bind_methods(self, kind: type, copies: Callable[[], list[nn.Module]]) -> None:
        """Give the copies of a class their own version of each member that leads to a module.

        A `forward` may call a teacher that is a global, or an attribute of its class.
        """
        members: dict[str, Any] = {}
        for base in reversed(kind.__mro__):
            own = vars(base)
            code = getattr(own.get("forward"), "__code__", None)
            if code is not None and is_users_file(code.co_filename):
                members |= own
        for name, member in members.items():
            if name.startswith("__") or name in ("train", "eval"):
                continue
            if type(member) is FunctionType:
                self.seen.append(member)
            if getattr(kind, name) is member and self._reaches_model(member):
                new = self._copier.of(member, name)
                for copy in copies():
                    bound = MethodType(new, copy) if type(member) is FunctionType else new
                    vars(copy).setdefault(name, bound)
