"""Says where and why `forward` failed."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable
from typing import Any

from fxsum._utils.frames import Place, failing_place
from fxsum._utils.limits import LimitReached
from fxsum._utils.signatures import named_parameters
from fxsum.errors import FxsumError, TraceError, either, printable
from fxsum.shape_prop.shapes import Mismatch
from fxsum.spec import spec_of
from fxsum.tracing.step.backward import Overwritten
from fxsum.tracing.trace import Failure, Trace

_OPERANDS_SHOWN = 6
_ABOUT_THE_CALL = re.compile(r"missing \d+ required|positional argument|unexpected keyword")


def _shortened(name: str) -> str:
    return printable(name if len(name) <= 200 else f"{name[:100]}...{name[-100:]}")


def _features_expected(failure: Failure) -> int | None:
    """Return the features that a linear layer takes, if it was given another number."""
    if failure.function == "linear" and len(failure.operands) > 1:
        given, weight = (operand.tensor for operand in failure.operands[:2])
        if given.shape[-1:] != weight.shape[-1:] and weight.shape:
            return weight.shape[-1]
    return None


def _reason(failure: Failure) -> str:
    error, features = failure.error, _features_expected(failure)
    if features is not None:
        return f"expects {features} features and got {failure.operands[0].tensor}"
    if isinstance(error, Mismatch | LimitReached):
        return str(error)
    if isinstance(error, FxsumError):
        return "failed: " + str(error)
    text = str(error).strip()
    return f"raised {type(error).__name__}" + (f": {text}" if text else "")


def _whereabouts(trace: Trace, failure: Failure) -> str:
    """Say which modules the operands came from, and which line failed."""
    origins = []
    for operand in failure.operands[:_OPERANDS_SHOWN]:
        if operation := trace.operation(operand.source):
            origins.append(_shortened(trace.calls[operation.call].module) or operation.label)
        elif 0 <= operand.source < len(trace.inputs):
            origins.append(f"the input {printable(trace.inputs[operand.source].path)}")
    places = [f"from {' and '.join(dict.fromkeys(origins))}"] if origins else []
    if place := failing_place(failure.error, in_libraries=True):
        places.append(_quoted(place).lstrip())
    return ", ".join(places)


def _call_hint(model: Callable[..., Any], failure: Failure) -> str:
    error = failure.error
    if failure.module or not (isinstance(error, TypeError) and _ABOUT_THE_CALL.search(str(error))):
        return ""
    names = ", ".join(named_parameters(model))
    takes = f"It takes ({names}). " if names else ""
    by_name = either("in kwargs={...}.", "as -i NAME=SHAPE.")
    return f"{takes}Pass one input for each argument, and named ones " + by_name


def _quoted(place: Place | None) -> str:
    line = linecache.getline(place.file, place.line).strip() if place else ""
    return f" at {place}: {line}" if line else f" at {place}" if place else ""


def _overwritten(trace: Trace, error: Overwritten) -> TraceError:
    """Return the error for a saved tensor that was changed, with the two lines that clash."""
    saver = error.saver
    module = trace.calls[saver.call].module if saver else ""
    label, place = (saver.label, saver.place) if saver else ("An operation", None)
    lines = [
        f"In the backward pass, {_who(trace, module)} {error}. A real step fails in the same way.",
        f"{label} saved it{_quoted(place)}",
        f"{error.writer} changed it{_quoted(error.place)}",
        "Make that change out of place, as in h = h + x, or after the backward pass.",
    ]
    made = TraceError("\n  ".join(lines), module)
    made.__cause__ = error
    return made


def _who(trace: Trace, module: str) -> str:
    return printable(
        f"{_shortened(module)} ({trace.modules[module].type})" if module else trace.name
    )


def trace_error(model: Callable[..., Any], trace: Trace, hint: str = "") -> TraceError:
    """Return the error for a trace that failed. Its `partial` is left to the caller."""
    failure = trace.failure
    assert failure is not None
    error, module, operands = failure.error, failure.module, failure.operands
    if isinstance(error, Overwritten):
        return _overwritten(trace, error)
    phase = "In the backward pass, " if failure.in_backward else ""
    lines = [f"{phase}{_who(trace, module)} " + _reason(failure)]
    if operands:
        shown = ", ".join(str(operand.tensor) for operand in operands[:_OPERANDS_SHOWN])
        lines.append(f"in {failure.label}({shown}{', ...' * (len(operands) > _OPERANDS_SHOWN)})")
    lines.append(_whereabouts(trace, failure))
    lines.append(hint or _call_hint(model, failure) or getattr(error, "hint", ""))
    if trace.saw("addresses") and "data_ptr" not in lines[0]:
        lines.append("It called data_ptr() before this, which gives no real address in a trace.")
    if trace.saw("drawn") and not isinstance(error, LimitReached):
        lines.append("Values were drawn at random before this, so a real run may not fail here.")
    if count := len(trace.operations):
        before = "operation before it is" if count == 1 else f"{count:,} operations before it are"
        lines.append(either(f"The {before} in error.partial.", ""))
    given = [operand.tensor for operand in operands if operand.resident not in trace.weights]
    made = TraceError(
        "\n  ".join(filter(None, lines)),
        module,
        expected=error.expected if isinstance(error, Mismatch) else None,
        got=tuple(spec_of(tensor.shape, tensor.dtype) for tensor in given),
    )
    made.expected, made.__cause__ = _features_expected(failure) or made.expected, error
    return made
