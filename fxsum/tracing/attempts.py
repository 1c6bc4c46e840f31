"""Tracing a call: run it, and run it again with corrections if a guess made it fail."""

from __future__ import annotations

import linecache
import re
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.frames import failing_place
from fxsum._utils.limits import LimitReached
from fxsum._utils.random_state import host_random_state
from fxsum._utils.undo import run_with
from fxsum.errors import FxsumError, named
from fxsum.model.inputs import Arguments
from fxsum.plans.plan import Plan
from fxsum.spec import Spec, as_dtype
from fxsum.tracing.conditions import Conditions
from fxsum.tracing.generating.decoding import decode
from fxsum.tracing.overrides.fused import SecondDerivative
from fxsum.tracing.pairing import loosened, pairs_in
from fxsum.tracing.readings import Steers
from fxsum.tracing.run import Run
from fxsum.tracing.step.backward import Overwritten
from fxsum.tracing.step.losses import RealLeaf
from fxsum.tracing.trace import Failure, Port, Trace

_CHECKS_A_DTYPE = re.compile(r"dtype|float|\bint|long|bool|ind(ex|ices)", re.IGNORECASE)
_MOST_CORRECTIONS = 12
_REPEATS = 12  # of a call that drew from Python's or NumPy's generator

Model = Callable[..., Any]


def traced(
    model: Model, arguments: Arguments | None, conditions: Conditions, *, backward: bool = True
) -> tuple[Trace, Conditions]:
    """Trace a call, or with no arguments only list the weights. A failure is in the trace.

    Also returns the conditions with the corrections that the call needed.
    """
    if arguments is None:
        return Run(model, replace(conditions, pairs=())).finish(), conditions
    random_state, context = host_random_state(), conditions.plan.context or 0
    if conditions.plan.mesh.tensor > 1:
        conditions = _with_pairs(model, arguments, conditions)
    if context and conditions.plan.generate:  # its prefill has run, so this very likely does
        trace = _attempt(model, arguments, conditions, context=context)
        if trace.failure is None and not trace.saw("invented", "grew"):
            return trace, conditions
    trace, conditions = _on_either_device(model, arguments, conditions, backward)
    if trace.saw("missed-views"):
        conditions = replace(conditions, needs_true_views=True)
        trace = _attempt(model, arguments, conditions, backward)
    if trace.saw("stepped"):
        _refuse_changes_to_a_step(conditions.plan)
    if trace.saw("grew", "stepped") and not conditions.warms_up:
        conditions = replace(conditions, warms_up=True, is_under_way=trace.saw("stepped"))
        trace = _attempt(model, arguments, conditions, backward)
    elif conditions.plan.accumulation > 1:
        if trace.saw("kept", "blank-gradients") and not conditions.makes_gradients:
            conditions = replace(conditions, makes_gradients=True)
            trace = _attempt(model, arguments, conditions, backward)
    elif trace.saw("kept") and not conditions.warms_up:
        later = _attempt(model, arguments, replace(conditions, follows_a_step=True), backward)
        # A model that carries its state on is reset by its user, or its next step is another job.
        if later.failure is None and _macs(later, conditions) == _macs(trace, conditions):
            trace = later
    if trace.failure is None and context:
        trace = _attempt(model, arguments, conditions, context=context)
        if trace.failure is not None:
            conditions = replace(conditions, masks_cover_context=False)
            other = _attempt(model, arguments, conditions, context=context)
            trace = trace if other.failure else other
    if trace.failure is None:
        has_drawn = host_random_state() != random_state
        trace = _with_doubts_settled(trace, model, arguments, conditions, backward, has_drawn)
    return trace, conditions


def _with_doubts_settled(
    trace: Trace,
    model: Model,
    arguments: Arguments,
    conditions: Conditions,
    backward: bool,
    has_drawn: bool,
) -> Trace:
    """Run again where a trace may depend on random or invented values, and note if it does."""
    context = conditions.plan.context or 0

    def again(**changes: Any) -> Trace:
        return _attempt(model, arguments, replace(conditions, **changes), context=context)

    def differs(other: Trace) -> bool:
        return other.failure is not None or _work(other) != _work(trace)

    # The work may differ from call to call, as where layers are dropped at random.
    is_random = has_drawn or trace.saw("own-draws")
    if is_random and any(differs(again(seed=seed)) for seed in range(_REPEATS)):
        trace = trace.noting("varies")
    if trace.saw("invented") and differs(again(has_other_values=True)):
        trace = trace.noting("guessed-values")
    if trace.saw("drawn") and trace.saw("may-only-print"):
        with suppress(Steers):
            probing = _attempt(
                model, arguments, replace(conditions, probes=True), backward, context
            )
            if not (differs(probing) or probing.saw("drawn")):
                others = [seen for seen in trace.observations if seen.finding != "drawn"]
                trace = replace(trace, observations=tuple(others))
    return trace


def _with_pairs(model: Model, arguments: Arguments, conditions: Conditions) -> Conditions:
    """Find how to split the layers that the model's own plan leaves out, so that it still runs."""
    if not Run(model, conditions).finish().unplanned:
        return conditions
    trace, conditions = _on_either_device(model, arguments, conditions)
    pairs = [] if trace.failure else pairs_in(trace)
    while any(not pair.is_loose for pair in pairs):
        failure = _attempt(model, arguments, replace(conditions, pairs=pairs)).failure
        if failure is None:
            break
        pairs = loosened(pairs, failure.module.replace(".base_layer", ""))
    return replace(conditions, pairs=pairs)


def _macs(trace: Trace, conditions: Conditions) -> int:
    calls = (call for operation in trace.operations for call in operation.operators)
    return sum(map(conditions.macs_of, calls))


def _refuse_changes_to_a_step(plan: Plan) -> None:
    if plan.lora or plan.accumulation > 1:
        option = "lora" if plan.lora else "accumulation"
        raise FxsumError(
            named(option) + " cannot change a function that calls backward() itself. Pass the "
            "model instead, or write it into the function.",
            option=option,
        )


def _attempt(
    model: Model,
    arguments: Arguments,
    conditions: Conditions,
    backward: bool = False,
    context: int = 0,
) -> Trace:
    run = Run(model, conditions)

    def work() -> Trace:
        prepared = run.prepare(arguments)
        if context:
            decode(run, prepared, context)
        else:
            run.forward(prepared)
        del prepared
        if backward and conditions.is_training and run.failure is None:
            run.backward()
        return run.finish()

    return run_with([run.leftovers_removed], work)


def _on_either_device(
    model: Model, arguments: Arguments, conditions: Conditions, backward: bool = False
) -> tuple[Trace, Conditions]:
    """Take CUDA's side of a branch on the device, or the CPU's if only that one runs."""
    told_the_truth = replace(conditions, pretends_gpu=False)
    try:
        on_gpu = _corrected(model, arguments, conditions, backward)
    except FxsumError as error:
        if error.option != "optimizer" or not conditions.pretends_gpu:
            raise
        # One whose state is a tensor subclass makes that on the device that it is told of.
        return _corrected(model, arguments, told_the_truth, backward)
    failure = on_gpu[0].failure
    if failure is None or isinstance(failure.error, LimitReached | Overwritten):
        return on_gpu
    on_cpu = _corrected(model, arguments, told_the_truth, backward)
    is_better = on_cpu[0].failure is None or _progress(on_cpu[0]) > _progress(on_gpu[0])
    return on_cpu if is_better else on_gpu


def _corrected(
    model: Model, arguments: Arguments, conditions: Conditions, backward: bool = False
) -> tuple[Trace, Conditions]:
    """Return a trace that ends well, or else the one that got furthest, and its conditions."""
    best, tried = _attempt(model, arguments, conditions, backward), [conditions]
    while best.failure is not None and len(tried) <= _MOST_CORRECTIONS:
        untried = (other for other in _corrections(best, conditions) if other not in tried)
        if (other := next(untried, None)) is None:
            break
        tried.append(other)
        trace = _attempt(model, arguments, other, backward)
        if trace.failure is None or _is_further(
            trace, best, other.input_dtypes is conditions.input_dtypes
        ):
            best, conditions = trace, other
    return best, conditions


def _work(trace: Trace) -> list[object]:
    return [(operation.function, operation.outputs) for operation in trace.operations]


def _is_further(trace: Trace, best: Trace, has_same_inputs: bool) -> bool:
    """Whether a corrected run that also failed is the better one to go on from."""
    assert trace.failure is not None and best.failure is not None
    is_new = has_same_inputs and str(trace.failure.error) != str(best.failure.error)
    return _progress(trace) > _progress(best) or (is_new and _progress(trace) == _progress(best))


def _progress(trace: Trace) -> tuple[int, bool]:
    return len(trace.operations), bool(trace.failure and trace.failure.function)


def _corrections(trace: Trace, conditions: Conditions) -> Iterator[Conditions]:
    """Yield conditions under which the call may run, such as another dtype for a guessed input."""
    failure = trace.failure
    assert failure is not None
    error, text = failure.error, str(failure.error)
    if isinstance(error, Overwritten):
        return
    # The line of a bare `assert` is all that it says.
    place = None if failure.function else failing_place(error, in_libraries=True)
    said = f"{text} {linecache.getline(place.file, place.line)}" if place else text
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    if trace.saw("arrays"):
        yield replace(conditions, arrays_as_tensors=True)
    if _torch.WANTS_AUTOGRAD.search(text):
        yield replace(conditions, needs_autograd=True)
    if _torch.WANTS_NO_SAVED_HOOKS.search(text):
        yield replace(conditions, hooks_saved_tensors=False)
    if isinstance(error, SecondDerivative) or _torch.WANTS_FORWARD_DERIVATIVE.search(text):
        yield replace(conditions, is_unfused=True)
    if isinstance(error, RealLeaf) or any("triton" in file for file in files):
        yield replace(conditions, needs_stand_ins=True)
    if _torch.WANTS_STAND_INS.search(said):
        yield replace(conditions, needs_stand_ins=True)
    if not failure.function:
        ports = trace.inputs[::-1] if _CHECKS_A_DTYPE.search(said) else ()
        for dtype in torch.long, torch.bool:
            yield from _with_dtype(conditions, ports, dtype)
        return
    dtypes = [torch.long] if _torch.WANTS_INTEGERS.search(text) else []
    dtypes += [torch.bool] if _torch.WANTS_BOOLEANS.search(text) else []
    if dtypes or _torch.ABOUT_DTYPES.search(text):
        dtypes += [as_dtype(operand.tensor.dtype) for operand in failure.operands[::-1]]
        dtypes.append(torch.float32)
    for dtype in dict.fromkeys(dtypes):
        yield from _with_dtype(conditions, _guessed_ancestors(trace, failure), dtype)


def _with_dtype(
    conditions: Conditions, ports: Iterable[Port], dtype: torch.dtype
) -> Iterator[Conditions]:
    """Yield the conditions with each guessed input in turn given `dtype`."""
    for port in ports:
        if port.guess is not None and dtype is not as_dtype(port.operand.tensor.dtype):
            yield replace(conditions, input_dtypes={**conditions.input_dtypes, port.guess: dtype})


def _guessed_ancestors(trace: Trace, failure: Failure) -> Iterator[Port]:
    """Yield the inputs behind a failed call, the nearest first.

    Of two that are as near, the later operand's is first, as indices follow what they index.
    """
    queue = [operand.source for operand in failure.operands[::-1]]
    seen = {-1}
    for number in queue:
        if number not in seen:
            seen.add(number)
            if operation := trace.operation(number):
                queue += [operand.source for operand in operation.operands]
            elif number < len(trace.inputs):
                yield trace.inputs[number]


def hint_for(model: Model, arguments: Arguments, conditions: Conditions, failure: Failure) -> str:
    """If the model runs once a usual slip in the first input is mended, say so."""
    if failure.in_backward or isinstance(failure.error, LimitReached | FxsumError):
        return ""
    first = arguments.args[0] if arguments.args else None
    if isinstance(first, Tensor) and 0 not in first.shape and not first.is_nested:
        # The mended input is dense and has no values, which alone may make it run.
        plain = replace(arguments, args=(Spec(first.shape, first.dtype), *arguments.args[1:]))
        if _on_either_device(model, plain, conditions)[0].failure is None:
            return ""
    for mended, hint in _usual_slips(arguments):
        if _on_either_device(model, mended, conditions)[0].failure is None:
            return hint
    return ""


def _usual_slips(arguments: Arguments) -> Iterator[tuple[Arguments, str]]:
    """Yield the arguments with the first one mended, and the hint to give if they then run."""
    first = arguments.args[0] if arguments.args else None
    if isinstance(first, list) and first and all(type(size) is int and size > 0 for size in first):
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
