"""The remarks on a run: what was assumed, what went uncounted, and what was never used."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy
import torch

from fxsum import _torch
from fxsum.dag.records import ModuleInfo, Note, Weight
from fxsum.tracing.run import Run


def _others(count: int) -> str:
    return f", and in {count} other module{'s' * (count > 1)}" if count else ""


def _drawn(run: Run) -> Iterator[Note]:
    # An array that is handed straight back to the caller steered nothing.
    returned = {
        id(each) for each in _torch.tree_leaves(run.result) if isinstance(each, numpy.ndarray)
    }
    asked: dict[str, dict[str, None]] = {}
    for module, what, answer in run.recorder.drawn:
        if id(answer) not in returned:
            asked.setdefault(module, {})[what] = None
    for module, kinds in asked.items():
        message = (
            f"forward needed {' and '.join(kinds)} from values that are not there or would take "
            "too long to compute, so random ones were assumed. A real run may cost more or less."
        )
        yield Note("drawn-value", module, message, inexact=True)


def _uncounted(uncounted: Counter[tuple[str, str]]) -> Iterator[Note]:
    places: dict[str, list[str]] = {}
    for name, module in uncounted:
        places.setdefault(name, []).append(module)
    for name, modules in places.items():
        message = (
            f"{name} has no cost rule and is left out of MACs and FLOPs here"
            f"{_others(len(modules) - 1)}. fxsum.register_cost adds one."
        )
        yield Note("uncounted", modules[0], message, inexact=True)


def _idle(
    run: Run, modules: dict[str, ModuleInfo], used: set[str], unused: list[Weight]
) -> Iterator[Note]:
    busy: set[str | None] = {None}
    name: str | None
    for name in used | {call.module for call in run.recorder.scopes.calls}:
        while name not in busy:
            busy.add(name)
            name = modules[name].parent  # type: ignore[index]
    unused_by_module: dict[str, list[str]] = {}
    for weight in unused:
        unused_by_module.setdefault(weight.module, []).append(weight.name)
    for name, info in modules.items():
        module = run.subject.modules[name]
        # Calls inside TorchScript cannot be seen, and a container is never called itself.
        is_hidden = isinstance(run.subject.modules[info.parent or ""], torch.jit.ScriptModule)
        is_empty = hasattr(type(module), "__len__") and not (
            vars(module)[_torch.CHILDREN] or name in unused_by_module
        )
        is_private = name.rpartition(".")[2].startswith("_") and name not in unused_by_module
        if name not in busy and info.parent in busy and not (is_hidden or is_empty or is_private):
            yield Note("uncalled", name, f"this {info.type} was never called.")
        elif name in unused_by_module and (name in busy or is_hidden):
            yield Note("unused", name, f"never used: {', '.join(unused_by_module[name])}.")


def notes_of(
    run: Run,
    modules: dict[str, ModuleInfo],
    used: set[str],
    unused: list[Weight],
    unregistered: Iterable[Weight],
    uncounted: Counter[tuple[str, str]],
) -> Iterator[Note]:
    """`used` are the modules with a weight that the call used. Inexact notes come first."""
    if run.error is not None:
        message = "forward failed; this is what ran before that."
        yield Note("partial", run.failed_module, message, inexact=True)
    yield from _uncounted(uncounted)
    if run.twins.layouts.trace.has_strays:
        message = "forward ran operations in another thread, and they are left out."
        yield Note("uncounted", "", message, inexact=True)
    yield from _drawn(run)
    if run.varies:
        message = "Python's or NumPy's random numbers steer forward. Another call may cost more."
        yield Note("drawn-value", "", message, inexact=True)
    for module in dict.fromkeys(module for module, _ in run.inventory.shapeless):
        message = "its lazy weights have no shape until it is called, and are left out."
        yield Note("lazy", module, message, inexact=True)
    if run.subject.is_offloaded:
        message = (
            "offloading unties tied weights, so one may count twice. For exact figures, build the "
            "model inside fxsum.empty_weights()."
        )
        yield Note("offloaded", "", message, inexact=True)
    if run.subject.copier.is_sharded:
        message = (
            "FSDP's gathering of weights is left out, so the peak lacks the blocks that are whole "
            "at once."
        )
        yield Note("sharded", "", message, inexact=True)
    if run.lacks_loss:
        yield Note("no-loss", "", "no output has a gradient, so there is no backward pass.")
    for module, message in run.recorder.out_of_range.items():
        yield Note("out-of-range", module, message)
    if not run.subject.is_function:
        for module in dict.fromkeys(weight.module for weight in unregistered):
            message = "uses parameters that model.parameters() does not list. They are counted."
            yield Note("unregistered", module, message)
    if run.recorder.scopes.calls and run.error is None:
        yield from _idle(run, modules, used, unused)
