"""The random generators: keeping the global ones as they were, and seeing when any is used."""

from __future__ import annotations

import copy
import random
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, NamedTuple

from fxsum._utils.undo import Undo, set_attribute, shared, unwind

_TORCH_RANDOM = {
    "manual_seed": "manual_seed",
    "seed": "seed",
    "initial_seed": "initial_seed",
    "get_rng_state": "get_state",
    "set_rng_state": "set_state",
}


class Generators(NamedTuple):
    """A random generator for each library. NumPy's is None until `numpy.random` is imported."""

    python: Any
    numpy: Any
    torch: Any


class _Thread(threading.local):
    keeps_random_state = False
    generators: Generators | None = None  # those that it draws from, if not the global ones
    entropy_draws = 0  # from the operating system


_thread = _Thread()


def _global_generators() -> Generators:
    import torch

    numpy_random = sys.modules.get("numpy.random")
    numpy_generator = numpy_random and numpy_random.mtrand._rand
    return Generators(vars(random)["_inst"], numpy_generator, torch.default_generator)


def is_global_generator(value: object) -> bool:
    return any(value is generator for generator in _global_generators())


def own_torch_generator() -> Any:
    """Return the generator for this thread's random operators, or None for the global one."""
    return _thread.generators and _thread.generators.torch


def host_random_state() -> list[object]:
    """Return a value that changes when this thread draws from a global generator, or entropy."""
    states: list[object] = [_thread.entropy_draws]
    for python, numpy, _ in filter(None, (_global_generators(), _thread.generators)):
        states += state_of(python), numpy and state_of(numpy)
    return states


def _comparable(state: Any) -> object:
    if type(state) is dict:
        return list(map(_comparable, state.values()))
    return state.tobytes() if hasattr(state, "tobytes") else state


def _rewinder(generators: Generators) -> Callable[[], None]:
    """Return a function that puts the generators back to where they are now."""
    python, numpy, torch = generators
    states = python.getstate(), numpy and numpy.get_state(legacy=False), torch.get_state()

    def rewind() -> None:
        python.setstate(states[0])
        if numpy:
            numpy.set_state(states[1])
        torch.set_state(states[2])

    return rewind


def _random_functions() -> Iterator[tuple[Any, str, str, str]]:
    """Yield each function of a global generator: its module, name, library and method."""
    import torch

    generators = _global_generators()
    for library, module in ("python", random), ("numpy", sys.modules.get("numpy.random")):
        generator = getattr(generators, library)
        for name in module.__all__ if module else ():
            if callable(getattr(generator, name, None)):
                yield module, name, library, name
    for module in torch, torch.random:
        for name, method in _TORCH_RANDOM.items():
            yield module, name, "torch", method


def _redirected(function: Any, library: str, method: str) -> Callable[..., Any]:
    @wraps(function)
    def draw(*args: Any, **kwargs: Any) -> Any:
        own = getattr(_thread.generators, library, None)
        if own is None:
            return function(*args, **kwargs)
        if library == "torch":  # its generators' methods take no keywords
            args, kwargs = (*args, *kwargs.values()), {}
            args = tuple(map(int, args)) if method == "manual_seed" else args
        return getattr(own, method)(*args, **kwargs)

    return draw


@shared
def _draws_redirected(undo: Undo) -> None:
    for module, name, library, method in _random_functions():
        set_attribute(undo, module, name, _redirected(getattr(module, name), library, method))


def random_state_kept(undo: Undo) -> None:
    """Leave Python's, NumPy's and torch's generators as if this thread had drawn nothing.

    A thread that is alone rewinds them. That would hand out another thread's numbers twice, so in
    company it draws from copies.
    """
    current = _thread.generators or _global_generators()
    rewind, redirection = _rewinder(current), Undo()

    def draw_from_copies(is_alone: bool) -> None:
        python, numpy, torch = _global_generators()
        copies = Generators(copy.copy(python), copy.deepcopy(numpy), torch.clone_state())
        if is_alone:
            rewind()
        _draws_redirected(redirection)
        set_attribute(redirection, _thread, "generators", copies)

    if not _thread.keeps_random_state:
        set_attribute(undo, _thread, "keeps_random_state", True)
        undo.append(partial(unwind, redirection))
        if len(sys._current_frames()) > 1:
            return draw_from_copies(is_alone=False)
        start, alone = threading.Thread.start, threading.get_ident()

        def start_in_company(thread: threading.Thread) -> None:
            if threading.get_ident() == alone and _thread.generators is None:
                draw_from_copies(is_alone=True)
            start(thread)

        set_attribute(undo, threading.Thread, "start", start_in_company)
    undo.append(lambda: _thread.generators not in (None, current) or rewind())


@shared
def entropy_counted(undo: Undo) -> None:
    """Count each thread's unseeded generators, and its draws from the operating system."""
    seed, urandom = random.Random.seed, vars(random)["_urandom"]  # NumPy's seeds come from there

    def counted_seed(generator: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> None:
        _thread.entropy_draws += a is None
        seed(generator, a, *args, **kwargs)

    def counted_urandom(size: int) -> Any:
        _thread.entropy_draws += 1
        return urandom(size)

    set_attribute(undo, random.Random, "seed", counted_seed)
    set_attribute(undo, random, "_urandom", counted_urandom)


def is_own_generator(value: object) -> bool:
    """Whether it is a generator of Python's or NumPy's that has a state, and not a global one."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    kinds = (random.Random, numpy.Generator, numpy.RandomState) if numpy else (random.Random,)
    has_state = issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)
    return has_state and not is_global_generator(value)


def state_of(generator: Any) -> object:
    """Return a value that changes when a generator of Python's or NumPy's is drawn from."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return _comparable(generator.bit_generator.state)
    return _comparable(generator.get_state(legacy=False))


def reseed(generator: Any, seed: int) -> None:
    if hasattr(generator, "bit_generator"):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed)
