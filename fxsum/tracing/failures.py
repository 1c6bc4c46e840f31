"""Says where and why `forward` failed, and which inputs might work instead."""

from __future__ import annotations

import re
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from fxsum._utils.limits import LimitReached
from fxsum.errors import FxsumError, printable
from fxsum.model.inputs import Arguments, signature_of
from fxsum.shape_prop.shapes import Mismatch
from fxsum.spec import Spec, as_dtype
from fxsum.tracing.losses import RealLeaf
from fxsum.tracing.recorder import Failure
from fxsum.tracing.run import Conditions, Run

_OURS, _TORCHS = Path(__file__).parents[1], Path(torch.__file__).parent
_WANTS_INTEGERS = re.compile(r"\b(indices|index|Long|long|int64|integer)\b")
_WANTS_BOOLEANS = re.compile(r"\b[Bb]ool(ean)?\b")
_WANTS_STAND_INS = re.compile(
    "no NVIDIA driver|not compiled with CUDA|torch.cuda.* not available|CausalBias"
)
_ABOUT_DTYPES = re.compile(r"dtype|[Tt]ype|[Ff]loat|not implemented for|not supported")


def _source_line(error: BaseException) -> str | None:
    """The innermost line of the user's, or failing that of a torch layer's."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if _OURS not in Path(frame.filename).parents
        and Path(frame.filename).parent != Path(sysconfig.get_path("stdlib"))
    ]
    own = [frame for frame in frames if _TORCHS not in Path(frame.filename).parents]
    layers = [frame for frame in frames if frame.name == "forward"]
    if not (own or layers):
        return None
    frame = (own or layers)[-1]
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    return f"{place}: {frame.line}" if frame.line else place


def _reason(error: BaseException, call: Failure | None) -> str:
    if call is not None and call.function.name == "linear" and len(call.operands) > 1:
        given, weight = (each.tensor for each in call.operands[:2])
        if given.shape[-1:] != weight.shape[-1:] and weight.shape:
            return f"expects {weight.shape[-1]} features and got {given}"
    if isinstance(error, Mismatch | LimitReached):
        return str(error)
    text = str(error).strip()
    if isinstance(error, FxsumError):
        return f"failed: {text}"
    return f"raised {type(error).__name__}" + (f": {text}" if text else "")


def _origin(run: Run, node: int) -> str:
    if node < len(run.inputs):
        return f"the input {run.inputs[node].path}"
    operation = run.recorder.operations[node - len(run.inputs)]
    module = run.recorder.scopes.calls[operation.call].module
    return _shortened(module) or operation.function.label


def _call_hint(run: Run) -> str | None:
    text = str(run.error)
    is_about_call = re.search(r"missing \d+ required|positional argument|unexpected keyword", text)
    if not (isinstance(run.error, TypeError) and is_about_call) or run.failed_module:
        return None
    signature = signature_of(run.subject.entry)
    names = f"It takes ({', '.join(signature.parameters)}). " if signature else ""
    return f"{names}Pass one input for each argument, and named ones in kwargs={{...}}."


def _shortened(name: str) -> str:
    return name if len(name) <= 200 else f"{name[:100]}...{name[-100:]}"


def describe(run: Run, hint: str | None) -> str:
    error, call, module = run.error, run.failed_call, run.failed_module
    assert error is not None
    who = (
        f"{_shortened(module)} ({run.subject.infos()[module].type})" if module else run.subject.name
    )
    phase = "In the backward pass, " if run.recorder.backward is not None else ""
    lines = [f"{phase}{printable(who)} {_reason(error, call)}"]
    places = []
    if call is not None and call.operands:
        shown = ", ".join(str(each.tensor) for each in call.operands[:6])
        lines.append(f"in {call.function.label}({shown}{', ...' * (len(call.operands) > 6)})")
        last = len(run.inputs) + len(run.recorder.operations)
        sources = [
            _origin(run, each.source) for each in call.operands[:6] if 0 <= each.source < last
        ]
        if sources:
            places.append(printable(f"from {' and '.join(dict.fromkeys(sources))}"))
    line = _source_line(error)
    if line is not None:
        places.append(f"at {line}")
    lines.append(", ".join(places))
    lines.append(hint or _call_hint(run) or getattr(error, "hint", ""))
    if run.twins.layouts.trace.gave_addresses and "data_ptr" not in lines[0]:
        lines.append("It called data_ptr() before this, which gives no real address in a trace.")
    if run.recorder.drawn and not isinstance(error, LimitReached):
        lines.append("Values were drawn at random before this, so a real run may not fail here.")
    count = len(run.recorder.operations)
    if count:
        before = "operation before it is" if count == 1 else f"{count:,} operations before it are"
        lines.append(f"The {before} in error.partial.")
    return "\n  ".join(line for line in lines if line)


def corrections(run: Run) -> Iterator[Conditions]:
    """Conditions under which the call may run, such as another dtype for a guessed input."""
    conditions, call, text = run.conditions, run.failed_call, str(run.error)
    if run.has_arrays and not conditions.arrays_as_tensors:
        yield replace(conditions, arrays_as_tensors=True)
    if "does not require grad" in text:
        yield replace(conditions, needs_autograd=True)
    if _WANTS_STAND_INS.search(text) or isinstance(run.error, RealLeaf):
        yield replace(conditions, needs_stand_ins=True)
    if call is None or not run.guesses:
        return
    dtypes = [torch.long] if _WANTS_INTEGERS.search(text) else []
    dtypes += [torch.bool] if _WANTS_BOOLEANS.search(text) else []
    if dtypes or _ABOUT_DTYPES.search(text):
        dtypes += [as_dtype(each.tensor.dtype) for each in call.operands[::-1]] + [torch.float32]
    for dtype in dict.fromkeys(dtypes):
        for node in _guessed_ancestors(run, call):
            if dtype is not as_dtype(run.inputs[node].operand.tensor.dtype):
                changed = {**conditions.input_dtypes, run.guesses[node]: dtype}
                yield replace(conditions, input_dtypes=changed)


def _guessed_ancestors(run: Run, call: Failure) -> Iterator[int]:
    """The nearest first, and of equals the later operand, as indices follow what they index."""
    queue = [each.source for each in call.operands[::-1]]
    seen = set()
    for node in queue:
        if node < 0 or node in seen:
            continue
        seen.add(node)
        if node in run.guesses:
            yield node
        elif 0 <= node - len(run.inputs) < len(run.recorder.operations):
            operation = run.recorder.operations[node - len(run.inputs)]
            queue += [each.source for each in operation.operands]


def usual_slips(arguments: Arguments) -> Iterator[tuple[Arguments, str]]:
    """The arguments with the first one mended, and the hint to give if the model then runs."""
    first = arguments.args[0] if arguments.args else None
    if isinstance(first, list) and first and all(type(each) is int and each > 0 for each in first):
        mended = replace(arguments, args=(Spec(first), *arguments.args[1:]))
        yield mended, f"A list goes to forward as it is. A shape is a tuple: {tuple(first)}."
    if not isinstance(first, Tensor | Spec) or 0 in first.shape:
        return
    shape = tuple(first.shape)
    batch, channels = "The batch dimension is missing", "The channels go first, not last"
    shapes = [((1, *shape), batch)]
    if len(shape) > 2:
        shapes.insert(0, ((shape[0], shape[-1], *shape[1:-1]), channels))
        shapes.insert(len(shape) > 3, shapes.pop())
        shapes.append(((1, shape[-1], *shape[:-1]), f"{batch}, and {channels.lower()}"))
    for other, slip in shapes:
        mended = replace(arguments, args=(Spec(other, first.dtype), *arguments.args[1:]))
        yield mended, f"{slip}: it runs with the shape {other}."
