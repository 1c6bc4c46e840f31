"""Every change that fxsum makes to the whole process. docs/api.md lists them for users.

Each is a `Change`, and lasts as long as the call that needs it. torch is imported only on use.
"""

from __future__ import annotations

import copy
import gc
import importlib
import inspect
import io
import logging
import random
import sys
import threading
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from fxsum._utils.frames import is_torchs
from fxsum._utils.idle_gpu import cuda_names
from fxsum._utils.undo import Undo, set_attribute, shared, unwind

# The tracer adds frames to each module call, so a deep model needs more than it does alone.
_RECURSION_LIMIT = 8000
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
    """What fxsum is doing in the current thread."""

    is_quiet = keeps_random_state = pretends_gpu = False
    launch: Callable[..., Any] | None = None
    on_autocast_left: Callable[[], None] | None = None
    optimizer_hooks: tuple[Callable[..., Any], ...] = ()
    generators: Generators | None = None  # those that it draws from, if not the global ones

    def match(self, message: str) -> bool:
        """As the pattern of a warnings filter: match all that a quiet thread says."""
        return self.is_quiet


_thread = _Thread()


@shared
def collector_paused(undo: Undo) -> None:
    """Pause the garbage collector.

    It slows rendering, and in a trace it would free tensors unpredictably and change the peak.
    """
    if gc.isenabled():
        undo.append(gc.enable)
        gc.disable()


@shared
def deep_recursion(undo: Undo) -> None:
    undo.append(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))


@shared
def _warnings_filtered(undo: Undo) -> None:
    filters: Any = warnings.filters
    entry = ("ignore", _thread, Warning, None, 0)
    undo.append(lambda: entry in filters and filters.remove(entry))
    filters.insert(0, entry)


def warnings_ignored(undo: Undo) -> None:
    """Drop this thread's warnings, and no other's."""
    set_attribute(undo, _thread, "is_quiet", True)
    _warnings_filtered(undo)


@shared
def compiler_off(undo: Undo) -> None:
    """Make `torch.compile` run its functions as they are."""
    from fxsum import _torch

    if _torch.compiler_is_loaded():
        set_attribute(undo, *_torch.eager_stance())


@shared
def onednn_off(undo: Undo) -> None:
    """Keep the CPU from fusing an LSTM, which a GPU could not differentiate twice either."""
    import torch

    from fxsum import _torch

    undo.append(partial(_torch.set_onednn_enabled, torch.backends.mkldnn.enabled))  # type: ignore[arg-type]
    _torch.set_onednn_enabled(False)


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
    """Return a value that changes when this thread draws from Python's or NumPy's generator."""
    states: list[object] = []
    for python, numpy, _ in filter(None, (_global_generators(), _thread.generators)):
        states += python.getstate(), numpy and _comparable(numpy.get_state(legacy=False))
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
def stand_ins(undo: Undo) -> None:
    """Replace the few names of torch's that no mode sees, and that fail in a trace.

    They are put in only after a run has failed on one.
    """
    import torch
    from torch.nn.attention.bias import CausalBias

    from fxsum import _torch

    def new_mask(kind: type[torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        with _torch.no_modes():
            return torch.empty(0).as_subclass(kind)

    apply = inspect.getattr_static(torch.autograd.Function, "apply")

    def apply_to_fakes(function: Any, *args: Any, **kwargs: Any) -> Any:
        # In a trace, a cast that changes nothing gives a real tensor's fake one.
        args = tuple(arg.to(arg.dtype) if torch.is_tensor(arg) else arg for arg in args)
        return apply.__get__(None, function)(*args, **kwargs)

    set_attribute(undo, CausalBias, "__new__", staticmethod(new_mask))
    set_attribute(undo, torch.autograd.Function, "apply", classmethod(apply_to_fakes))
    gpu_stood_in(undo)
    triton = sys.modules.get("triton.runtime.jit")
    if triton is not None:
        subscript = triton.KernelInterface.__getitem__

        def launcher(kernel: Any, grid: Any) -> Any:
            return partial(_thread.launch, kernel) if _thread.launch else subscript(kernel, grid)

        set_attribute(undo, triton.KernelInterface, "__getitem__", launcher)


@shared
def _autocast_mirrored(undo: Undo) -> None:
    import torch

    kind: Any = torch.autocast
    make, defaults = kind.__init__, {"cpu": torch.bfloat16, "cuda": torch.float16}

    @wraps(make)
    def made(region: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        # With no GPU, torch would turn CUDA's off.
        if _thread.on_autocast_left and device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        make(region, device_type, dtype, *args, **kwargs)

    def mirror(region: Any, is_leaving: bool) -> None:
        if _thread.on_autocast_left and region.device in defaults:
            is_on = torch.is_autocast_enabled(region.device)
            dtype = torch.get_autocast_dtype(region.device)
            for device, default in defaults.items():
                torch.set_autocast_enabled(device, is_on)
                if is_on or is_leaving:
                    torch.set_autocast_dtype(device, dtype if is_on else default)
            if is_leaving and not is_on:
                _thread.on_autocast_left()

    def then_mirror(method: Callable[..., Any], is_leaving: bool) -> Callable[..., Any]:
        @wraps(method)
        def mirrored(region: Any, *args: Any) -> Any:
            result = method(region, *args)
            mirror(region, is_leaving)
            return result

        return mirrored

    set_attribute(undo, kind, "__init__", made)
    set_attribute(undo, kind, "__enter__", then_mirror(kind.__enter__, False))
    set_attribute(undo, kind, "__exit__", then_mirror(kind.__exit__, True))


def autocast_followed(on_left: Callable[[], None], undo: Undo) -> None:
    """Make this thread's `torch.autocast` for the CPU or for CUDA set the flags of both."""
    set_attribute(undo, _thread, "on_autocast_left", on_left)
    _autocast_mirrored(undo)


@shared
def _optimizers_hooked(undo: Undo) -> None:
    from fxsum import _torch

    def call_hook(which: int, *args: Any) -> Any:
        return _thread.optimizer_hooks[which](*args) if _thread.optimizer_hooks else None

    home, *names = _torch.OPTIMIZER_HOOKS
    for which, name in enumerate(names):
        # A new table, as another thread's optimizer may be walking the old one.
        hooks = ChainMap(getattr(home, name), {"fxsum": partial(call_hook, which)})
        set_attribute(undo, home, name, hooks)


def optimizer_steps_watched(
    before: Callable[..., Any], after: Callable[..., Any], undo: Undo
) -> None:
    """Call two hooks around each step that any optimizer takes in this thread."""
    set_attribute(undo, _thread, "optimizer_hooks", (before, after))
    _optimizers_hooked(undo)


def launches_taken_by(launch: Callable[..., Any], undo: Undo) -> None:
    """With `stand_ins`, call `launch` with each Triton kernel that this thread launches."""
    set_attribute(undo, _thread, "launch", launch)


@shared
def gpu_stood_in(undo: Undo) -> None:
    """On a machine with no GPU, give `torch.cuda` streams, events and a device that do nothing."""
    import torch

    names = cuda_names() | {"is_available": lambda: is_told_of_a_gpu(sys._getframe(1))}

    class StoodIn(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            # Torch may import dynamo meanwhile, whose tables would keep the stand-ins for good.
            if name in names and not is_torchs(sys._getframe(1)):
                return names[name]
            return super().__getattribute__(name)

    if not torch.cuda.is_available():
        undo.append(partial(setattr, torch.cuda, "__class__", type(torch.cuda)))
        torch.cuda.__class__ = StoodIn


def gpu_pretended(undo: Undo) -> None:
    """Tell the model's code in this thread that there is a GPU, and that its tensors are on it."""
    set_attribute(undo, _thread, "pretends_gpu", True)


def is_told_of_a_gpu(caller: FrameType | None) -> bool:
    """Whether a GPU is pretended to a caller. Torch's own code is always told the truth."""
    return _thread.pretends_gpu and caller is not None and not is_torchs(caller)


def registration_watched(undo: Undo, what: str, hook: Callable[..., Any]) -> None:
    """Call `hook` whenever this thread gives any module a "module" or a "parameter"."""
    from fxsum import _torch

    hooks, thread = _torch.registration_hooks(what), threading.get_ident()
    undo.append(partial(hooks.pop, hook, None))
    hooks[hook] = lambda *args: hook(*args) if threading.get_ident() == thread else None


def libraries_silenced(undo: Undo) -> None:
    """Drop all warnings and log records."""
    undo.append(partial(logging.disable, logging.root.manager.disable))
    logging.disable(logging.CRITICAL)
    # Not only filtered: a library may put its own filter first as it is imported.
    set_attribute(undo, warnings, "showwarning", lambda *_, **__: None)
    set_attribute(undo, warnings, "filters", list(warnings.filters))
    warnings.simplefilter("ignore")


def stdout_dropped(undo: Undo) -> None:
    set_attribute(undo, sys, "stdout", io.StringIO())


def folders_searched(folders: Iterable[str], undo: Undo) -> None:
    """Put folders first on the import path."""
    added = list(folders)

    def remove() -> None:
        # What the imported code has added itself stays, for the imports that it makes later.
        while added:
            if added[-1] in sys.path:
                sys.path.remove(added[-1])
            added.pop()

    undo.append(remove)
    sys.path[:0] = added
    importlib.invalidate_caches()


def script_isolated(name: str, undo: Undo) -> None:
    """Hide our command line from a script that is imported, and write no bytecode beside it."""
    undo.append(partial(setattr, sys, "argv", sys.argv))
    sys.argv = [name]
    set_attribute(undo, sys, "dont_write_bytecode", True)
