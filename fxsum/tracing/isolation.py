"""Keeps the process as it was around a trace, and the trace free of the caller's settings."""

from __future__ import annotations

import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from fxsum import _torch
from fxsum.process import collector_paused, shared_between_threads

# The tracer adds frames to each module call, so a deep model needs more than it does alone.
_RECURSION_LIMIT = 6000


class _TracingThread(threading.local):
    """Stands in a warnings filter for a pattern, and matches whatever a tracing thread says."""

    depth = 0

    def match(self, message: str) -> bool:
        return self.depth > 0


_thread = _TracingThread()
_QUIET: Any = ("ignore", _thread, Warning, None, 0)


@contextmanager
@shared_between_threads
@contextmanager
def _process_settings() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
        filters: Any = warnings.filters
        filters.insert(0, _QUIET)
        undo.callback(_remove_filter, filters)
        if _torch.compiler_is_loaded():
            with suppress(RuntimeError):  # refused inside a compiled region
                undo.push(torch.compiler.set_stance("force_eager"))
        yield


def _remove_filter(filters: list[Any]) -> None:
    with suppress(ValueError):
        filters.remove(_QUIET)


def host_random_state() -> object:
    """A value that changes with each draw from Python's or NumPy's global generator."""
    numpy_random = sys.modules.get("numpy.random")
    state = numpy_random.get_state() if numpy_random else None
    return random.getstate(), state and (state[1].tobytes(), state[2:])


@contextmanager
def _random_state_kept() -> Iterator[None]:
    numpy_random = sys.modules.get("numpy.random")
    python_state, torch_state = random.getstate(), torch.get_rng_state()
    numpy_state = numpy_random.get_state() if numpy_random else None
    try:
        yield
    finally:
        random.setstate(python_state)
        if numpy_random:
            numpy_random.set_state(numpy_state)
        # Placeholders draw nothing, so a change is either a reseeding in `forward`, to be undone,
        # or another thread's draws, which must not be handed out twice.
        now = torch.get_rng_state()
        if not now.equal(torch_state):
            reseeded = torch.Generator().manual_seed(torch.initial_seed()).get_state()
            if now.equal(reseeded):
                torch.set_rng_state(torch_state)


@contextmanager
def isolated() -> Iterator[None]:
    _thread.depth += 1
    try:
        with (
            collector_paused(),
            _process_settings(),
            _torch.callers_modes_set_aside(),
            _random_state_kept(),
            _torch.no_autocast(),
            torch.inference_mode(False),
            torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        ):
            yield
    finally:
        _thread.depth -= 1
