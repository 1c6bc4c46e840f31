"""The changes that fxsum makes to the whole process, besides those in `random_state.py`.

Each is a `Change`, and lasts as long as the call that needs it. torch is imported only on use.

While tracing:
- The garbage collector is paused, as it is while rendering, and the recursion limit is raised.
- `torch.compile` runs eagerly. With `compiled=True` the model's code is told that it is compiling.
- A filter drops the tracing thread's warnings, and torch repeats those that it gives only once.
- In the tracing thread only, `torch.autocast` sets the flags of both the CPU and CUDA, hooks see
  each optimizer's step and each module's call, and unseeded generators are counted.
- transformers is told of no MPS, XPU or NPU device.
- After a run has failed for want of them, stand-ins replace `CausalBias`,
  `autograd.Function.apply`, flex attention's check of the device and Triton's launcher.
- oneDNN is off while a recurrent layer is written out.

While tracing or building:
- With other threads about, the functions of `random`, `numpy.random` and `torch.random` give the
  calling thread a generator of its own. With none, `Thread.start` is watched for the first.
- A hook sees each new module and parameter of the calling thread.
- On a machine with no GPU, stand-ins replace some of `torch.cuda`'s functions.

In `build`, warnings and log records are dropped, and for transformers what is printed. While the
user's code is imported, its folder is on `sys.path`, `sys.argv` holds only its name, and no
bytecode is written.
"""

from __future__ import annotations

import gc
import importlib
import inspect
import io
import logging
import sys
import threading
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from types import FrameType, ModuleType
from typing import Any

from fxsum._utils.frames import is_torchs, models_frames
from fxsum._utils.idle_gpu import cuda_names
from fxsum._utils.undo import Undo, set_attribute, shared

# The tracer adds frames to each module call, so a deep model needs more than it does alone.
_RECURSION_LIMIT = 8000
_FILES_THAT_KNOW_THE_DEVICE = (
    "transformers.integrations.sdpa_attention",
    "transformers.masking_utils",
)


class _Thread(threading.local):
    """What fxsum is doing in the current thread."""

    is_quiet = pretends_gpu = pretends_compiling = False
    launch: Callable[..., Any] | None = None
    on_autocast_left: Callable[[], None] | None = None
    was_meant_on: Callable[[Any, FrameType], bool]
    optimizer_hooks: tuple[Callable[..., Any], ...] = ()
    on_module_call: Callable[[Any], None] | None = None
    on_warning: Callable[[str, FrameType], None] | None = None

    def match(self, message: str) -> bool:
        """As the pattern of a warnings filter: match all that a quiet thread says."""
        if self.on_warning is not None:
            self.on_warning(message, sys._getframe(1))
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
def _warnings_repeated(undo: Undo) -> None:
    """Make torch and Python give the warnings that they have given before, too."""
    import torch

    undo.append(partial(torch.set_warn_always, torch.is_warn_always_enabled()))
    torch.set_warn_always(True)
    warnings._filters_mutated()  # type: ignore[attr-defined]


def warnings_watched(hook: Callable[[str, FrameType], None] | None, undo: Undo) -> None:
    """Call `hook` with each warning that `warnings_ignored` drops, and the frame that gave it."""
    set_attribute(undo, _thread, "on_warning", hook)
    _warnings_repeated(undo)


@shared
def compiler_off(undo: Undo) -> None:
    """Make `torch.compile` run its functions as they are."""
    from fxsum import _torch

    if _torch.compiler_is_loaded():
        set_attribute(undo, *_torch.eager_stance())


@shared
def _compiling_answered(undo: Undo) -> None:
    import torch

    is_compiling = torch.compiler.is_compiling

    def answer() -> bool:
        caller = sys._getframe(1)
        is_told = _thread.pretends_compiling and not is_torchs(caller)
        return (is_told and not _keeps_the_answer(caller)) or is_compiling()

    set_attribute(undo, torch.compiler, "is_compiling", answer)


def compiling_pretended(undo: Undo) -> None:
    """Tell the model's code in this thread that it is being compiled, as it may branch on that."""
    set_attribute(undo, _thread, "pretends_compiling", True)
    _compiling_answered(undo)


@shared
def onednn_off(undo: Undo) -> None:
    """Keep the CPU from fusing an LSTM, which a GPU could not differentiate twice either."""
    import torch

    from fxsum import _torch

    undo.append(partial(_torch.set_onednn_enabled, torch.backends.mkldnn.enabled))  # type: ignore[arg-type]
    _torch.set_onednn_enabled(False)


@shared
def stand_ins(undo: Undo) -> None:
    """Replace the few names of torch's that no mode sees, and that fail in a trace.

    They are put in only after a run has failed on one.
    """
    import torch
    from torch.nn.attention import flex_attention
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

    check = getattr(flex_attention, _torch.FLEX_DEVICE_CHECK)

    def check_unless_traced(*tensors: Any) -> None:
        if not _thread.launch:
            check(*tensors)

    set_attribute(undo, flex_attention, _torch.FLEX_DEVICE_CHECK, check_unless_traced)
    set_attribute(undo, CausalBias, "__new__", staticmethod(new_mask))
    set_attribute(undo, torch.autograd.Function, "apply", classmethod(apply_to_fakes))
    triton = sys.modules.get("triton.runtime.jit")
    if triton is not None:
        subscript = triton.KernelInterface.__getitem__

        def launcher(kernel: Any, grid: Any) -> Any:
            return partial(_thread.launch, kernel) if _thread.launch else subscript(kernel, grid)

        set_attribute(undo, triton.KernelInterface, "__getitem__", launcher)


@shared
def _autocast_mirrored(undo: Undo) -> None:
    import torch

    from fxsum import _torch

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
            if (
                _thread.on_autocast_left
                and not is_leaving
                and _torch.may_have_been_disabled(region)
            ):
                is_subclass = sys._getframe(1).f_code.co_name == "__enter__"
                caller = sys._getframe(1 + is_subclass)
                torch.set_autocast_enabled("cuda", _thread.was_meant_on(region, caller))
            mirror(region, is_leaving)
            return result

        return mirrored

    cast = getattr(*_torch.CUSTOM_FORWARD_CAST)

    def cast_fakes(value: Any, device_type: str, dtype: Any) -> Any:
        return cast(value, "cpu" if _thread.on_autocast_left else device_type, dtype)

    set_attribute(undo, *_torch.CUSTOM_FORWARD_CAST, cast_fakes)
    set_attribute(undo, kind, "__init__", made)
    set_attribute(undo, kind, "__enter__", then_mirror(kind.__enter__, False))
    set_attribute(undo, kind, "__exit__", then_mirror(kind.__exit__, True))


def autocast_followed(
    on_left: Callable[[], None], was_meant_on: Callable[[Any, FrameType], bool], undo: Undo
) -> None:
    """Make this thread's `torch.autocast` for the CPU or for CUDA set the flags of both."""
    set_attribute(undo, _thread, "was_meant_on", was_meant_on)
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


@cache
def _stood_in_class() -> type[ModuleType]:
    import torch

    names = cuda_names() | {"is_available": lambda: _is_told_for_now(sys._getframe(1))}
    has_gpu = cache(vars(torch.cuda)["is_available"])

    class StoodIn(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            # Torch may import dynamo meanwhile, whose tables would keep the stand-ins for good.
            if name in names and not is_torchs(sys._getframe(1)) and not has_gpu():
                return names[name]
            return super().__getattribute__(name)

    return StoodIn


@shared
def gpu_stood_in(undo: Undo) -> None:
    """On a machine with no GPU, give `torch.cuda` streams, events and a device that do nothing."""
    import torch

    undo.append(partial(setattr, torch.cuda, "__class__", type(torch.cuda)))
    torch.cuda.__class__ = _stood_in_class()


@shared
def other_accelerators_hidden(undo: Undo) -> None:
    """Hide Apple's, Intel's and Huawei's devices, for which libraries choose other kernels."""
    import torch

    for backend in torch.backends.mps, torch.mps, torch.xpu:

        def is_available(plain: Callable[[], bool] = backend.is_available) -> bool:
            return not _is_told_for_now(sys._getframe(1)) and plain()

        set_attribute(undo, backend, "is_available", wraps(backend.is_available)(is_available))
    # transformers asks once, as it is imported.
    for file in filter(None, map(sys.modules.get, _FILES_THAT_KNOW_THE_DEVICE)):
        for device in "mps", "xpu", "npu":
            if vars(file).get(name := f"_is_torch_{device}_available"):
                set_attribute(undo, file, name, False)


def gpu_pretended(undo: Undo) -> None:
    """Tell the model's code in this thread that there is a GPU, and that its tensors are on it."""
    set_attribute(undo, _thread, "pretends_gpu", True)


def is_told_of_a_gpu(caller: FrameType | None) -> bool:
    """Whether a GPU is pretended to a caller. Torch's own code is always told the truth."""
    return _thread.pretends_gpu and caller is not None and not is_torchs(caller)


def _is_told_for_now(caller: FrameType) -> bool:
    """As `is_told_of_a_gpu`, unless the answer would last."""
    return is_told_of_a_gpu(caller) and not _keeps_the_answer(caller)


def _keeps_the_answer(caller: FrameType) -> bool:
    """Whether an import or an `lru_cache` would keep what a caller is told for good."""
    return any(
        frame.f_code.co_name == "<module>"
        or hasattr(type(frame.f_globals.get(frame.f_code.co_name)), "cache_clear")
        for frame in models_frames(caller)
    )


def registration_watched(undo: Undo, what: str, hook: Callable[..., Any]) -> None:
    """Call `hook` whenever this thread gives any module a "module" or a "parameter"."""
    from fxsum import _torch

    hooks, thread = _torch.registration_hooks(what), threading.get_ident()
    undo.append(partial(hooks.pop, hook, None))
    hooks[hook] = lambda *args: hook(*args) if threading.get_ident() == thread else None


@shared
def _module_calls_hooked(undo: Undo) -> None:
    from fxsum import _torch

    def call_hook(module: Any, args: Any) -> None:
        if _thread.on_module_call:
            _thread.on_module_call(module)

    undo.append(partial(_torch.GLOBAL_HOOKS[0].pop, "fxsum", None))
    _torch.GLOBAL_HOOKS[0]["fxsum"] = call_hook


def module_calls_watched(hook: Callable[[Any], None], undo: Undo) -> None:
    """Call `hook` with each module that this thread calls through torch's own `__call__`."""
    set_attribute(undo, _thread, "on_module_call", hook)
    _module_calls_hooked(undo)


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
