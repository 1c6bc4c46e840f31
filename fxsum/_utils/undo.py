"""Temporary changes that are taken back even if Ctrl-C arrives at the worst moment.

A `with` block is not enough: an interrupt inside its `__enter__` or `__exit__` skips the clean-up.
Here a change first lists how to take it back, in steps that can safely run twice.
"""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

Undo: TypeAlias = list[Callable[[], object]]
Change: TypeAlias = Callable[[Undo], None]
_P = ParamSpec("_P")
_R = TypeVar("_R")


def unwind(undo: Undo) -> None:
    """Run the steps, the last one first. One that is interrupted stays in the list."""
    while undo:
        undo[-1]()
        undo.pop()


def _drop_locals(error: BaseException) -> None:
    """End the context managers that an interrupt cut off, or they would at some random moment."""
    if not isinstance(error, KeyboardInterrupt):
        return
    for frame, _ in traceback.walk_tb(error.__traceback__):
        with suppress(RuntimeError):  # it is still running
            frame.clear()
            len(frame.f_locals)  # which refreshes the snapshot that a profiler or debugger took


def run_with(changes: Iterable[Change], work: Callable[[], _R]) -> _R:
    """Make the changes, call `work`, and take them back."""
    undo: Undo = []
    try:
        try:
            for change in changes:
                change(undo)
            return work()
        except KeyboardInterrupt as interrupt:
            _drop_locals(interrupt)
            raise
        finally:
            unwind(undo)
    except BaseException as error:
        _drop_locals(error)
        unwind(undo)  # it may have arrived during the first try
        raise


def under(*changes: Change) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Decorate a function so that each call runs with the changes made."""

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @wraps(function)
        def changed(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            return run_with(changes, partial(function, *args, **kwargs))

        return changed

    return decorate


@contextmanager
def applied(*changes: Change) -> Iterator[None]:
    """Make the changes for a `with` block, where the work is no function."""
    undo: Undo = []
    try:
        try:
            for change in changes:
                change(undo)
            yield
        except KeyboardInterrupt as interrupt:
            _drop_locals(interrupt)
            raise
        finally:
            unwind(undo)
    except BaseException as error:
        _drop_locals(error)
        unwind(undo)
        raise


def shared(change: Change) -> Change:
    """Make a change that all threads see: the first to ask makes it, and the last takes it back."""
    lock, steps = threading.RLock(), Undo()
    holders: set[object] = set()

    def release(holder: object) -> None:
        with lock:
            holders.discard(holder)
            if not holders:
                unwind(steps)

    @wraps(change)
    def hold(undo: Undo) -> None:
        holder = object()
        undo.append(partial(release, holder))
        with lock:
            holders.add(holder)
            if len(holders) == 1:
                change(steps)

    return hold


def set_attribute(undo: Undo, owner: object, name: str, value: Any) -> None:
    """Set an attribute of a module, a class or an instance until `undo` is unwound."""
    own = vars(owner)
    restore = (
        partial(setattr, owner, name, own[name]) if name in own else partial(delattr, owner, name)
    )
    # A library that is imported meanwhile may have put a wrapper of its own there.
    undo.append(lambda: own.get(name) is value and restore())
    setattr(owner, name, value)
