"""The remarks on a trace: what was assumed, what went uncounted, and what was never used."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from fxsum.checks.mistakes import mistakes_in
from fxsum.dag.records import Note
from fxsum.plans.plan import Settings
from fxsum.tracing.trace import Finding, Trace

# Layers that code often skips when they would do nothing.
_NEEDLESS = (nn.Identity, nn.Dropout.__mro__[1])
_NAMES_LISTED = 8
# For each finding that needs a note: its code, whether it can change a figure, and its message.
_NOTES: dict[Finding, tuple[str, bool, str]] = {
    "strays": (
        "uncounted",
        True,
        "forward ran operations in another thread, and they are left out.",
    ),
    "numpy": (
        "uncounted",
        True,
        "forward hands tensors to NumPy and takes arrays back. The work done there is left out.",
    ),
    "wrapper": (
        "uncounted",
        True,
        "a {} counts as a dense tensor, at least in the backward pass. It may do other work.",
    ),
    "guessed-values": (
        "drawn-value",
        True,
        "the values of an integer input change the work, and ones were assumed. Pass a real "
        "tensor, or a Spec with fill= or below=.",
    ),
    "drawn": (
        "drawn-value",
        True,
        "forward needed {} from values that are not there or would take too long to compute, so "
        "random ones were assumed. A real run may cost more or less.",
    ),
    "varies": (
        "drawn-value",
        True,
        "Python's or NumPy's random numbers steer forward. Another call may cost more.",
    ),
    "autocast": (
        "autocast",
        True,
        "a torch.autocast for CUDA was made on a machine with no GPU, where torch forgets whether "
        "it was enabled. It is taken as {}. Make it inside forward for exact figures.",
    ),
    "lazy": ("lazy", True, "its lazy weights have no shape until it is called, and are left out."),
    "offloaded": (
        "offloaded",
        True,
        "weights are offloaded. The peak has them only while they are used, and a time leaves out "
        "their transfers. A tied one that accelerate has untied counts twice.",
    ),
    "quantisation": (
        "quantisation",
        True,
        "the config is quantised by the method {!r}, which fxsum does not know. The weights count "
        "at full size.",
    ),
    "no-peft": (
        "lora",
        True,
        "whether stacked experts get adapters is peft's choice, and none are counted. Install it.",
    ),
    "unsplit": ("unsplit", False, "tensor parallelism leaves each device all of {}."),
    "frozen": ("frozen", False, "quantised weights cannot be trained, and get no gradients."),
    "no-loss": ("no-loss", False, "no output has a gradient, so there is no backward pass."),
    "out-of-range": ("out-of-range", False, "looks up {}, so a real run would fail here."),
    "unregistered": (
        "unregistered",
        False,
        "uses parameters that model.parameters() does not list. They are counted, but "
        "no optimizer sees them. Hold them in an nn.ModuleList or an nn.ParameterList.",
    ),
    "label": (
        "out-of-range",
        False,
        "the loss gets {}, so a real run would fail here. Number the classes from 0, and give "
        "the last layer an output for each.",
    ),
    "warning": ("warning", False, "torch warns: {}"),
}


def _observed(trace: Trace) -> Iterator[Note]:
    """Yield a note for each finding and module."""
    details: dict[Finding, dict[tuple[str, str], list[str]]] = {finding: {} for finding in _NOTES}
    warned = set()
    for finding, module, detail, source in trace.observations:
        if finding == "warning":  # many layers may run one line
            if (detail, source) in warned:
                continue
            warned.add((detail, source))
        details.get(finding, {}).setdefault((module, source), []).append(detail)
    for finding, (code, inexact, message) in _NOTES.items():
        for (module, source), found in details[finding].items():
            detail = found[-1] if code == "out-of-range" else " and ".join(found)
            yield Note(code, module, message.format(detail), inexact, source)


def _uncounted(trace: Trace) -> Iterator[Note]:
    places: dict[str, dict[str, None]] = {}
    for operation in trace.operations:
        for name in operation.uncounted:
            places.setdefault(name, {})[trace.calls[operation.call].module] = None
    for name, (first, *others) in places.items():
        more = f", and in {len(others)} other module{'s' * (len(others) > 1)}" if others else ""
        message = (
            f"{name} has no cost rule and is left out of MACs and FLOPs here{more}. "
            "fxsum.register_cost adds one."
        )
        yield Note("uncounted", first, message, inexact=True)


def _idle(trace: Trace) -> Iterator[Note]:
    """Yield a note for each outermost module that was never called, and for unused parameters."""
    modules, used = trace.modules, {call.module for call in trace.calls}
    unused: dict[str, list[str]] = {}
    for resident, weight in trace.weights.items():
        if resident in trace.users:
            used.add(weight.module)
        elif not weight.is_buffer:
            unused.setdefault(weight.module, []).append(weight.name)
    busy: set[str | None] = {None}
    name: str | None
    for name in used:
        while name not in busy:
            busy.add(name)
            name = modules[name].parent  # type: ignore[index]
    parents = {info.parent for info in modules.values()}
    for name, info in modules.items():
        if name in busy and name not in unused:
            continue
        # Calls inside TorchScript cannot be seen, and a container is never called itself.
        is_hidden = issubclass(trace.classes[info.parent or ""], torch.jit.ScriptModule)
        is_empty = hasattr(trace.classes[name], "__len__") and not (
            name in parents or name in unused
        )
        is_private = name.rpartition(".")[2].startswith("_") and name not in unused
        is_trivial = is_empty or is_private or issubclass(trace.classes[name], _NEEDLESS)
        if name not in busy and info.parent in busy and not (is_hidden or is_trivial):
            yield Note("uncalled", name, f"this {info.type} was never called.")
        elif name in unused and (name in busy or is_hidden):
            yield Note("unused", name, f"never used: {', '.join(unused[name])}.")


def _untrained(trace: Trace) -> Iterator[Note]:
    """Yield a note that names the trainable weights which got no gradient."""
    if trace.step is None or not trace.step.loss:
        return
    names = [
        weight.name
        for resident, weight in trace.weights.items()
        if weight.trainable and resident not in trace.step.gradients
    ]
    if names:
        more = f" and {len(names) - _NAMES_LISTED:,} more" if names[_NAMES_LISTED:] else ""
        listed = ", ".join(names[:_NAMES_LISTED]) + more
        yield Note("no-gradient", "", f"the loss gives no gradient to {listed}.")


def notes_of(trace: Trace, settings: Settings) -> Iterator[Note]:
    """Yield the notes of an annotated trace, the inexact ones first."""
    if trace.failure is not None:
        message = "forward failed; this is what ran before that."
        yield Note("partial", trace.failure.module, message, inexact=True)
    yield from _uncounted(trace)
    yield from _observed(trace)
    if trace.calls and trace.failure is None:
        yield from mistakes_in(trace, settings)
        yield from _untrained(trace)
        yield from _idle(trace)
