"""The whole pipeline: a model to a trace, the trace to the DAG, the DAG to a report."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import fx

from fxsum import _torch
from fxsum._utils.isolation import isolated
from fxsum._utils.limits import LimitReached, too_deep
from fxsum._utils.signatures import signature_of
from fxsum.assembly.generation import with_generation
from fxsum.assembly.nodes import assemble
from fxsum.costs.annotation import annotate
from fxsum.costs.registry import Prices
from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError
from fxsum.hardware.gpus import as_gpu
from fxsum.model.inputs import Arguments
from fxsum.model.labels import with_labels
from fxsum.model.subject import runnable
from fxsum.options import OPTIONS, checked
from fxsum.plans import Plan
from fxsum.report import Report, measurements_of
from fxsum.tracing.attempts import hint_for, traced
from fxsum.tracing.export import graph_module
from fxsum.tracing.failures import trace_error
from fxsum.tracing.generation import calls_of
from fxsum.tracing.run import Conditions
from fxsum.tracing.trace import Trace


def annotated_trace(
    model: object,
    arguments: Arguments | None,
    plan: Plan,
    *,
    backward: bool = True,
    checks_large_indices: bool = False,
) -> Trace:
    """Trace a call on a copy of the model, and put costs on its nodes. Raises if the call fails."""
    entry, prices = runnable(model), Prices()
    # `build` gives empty arguments for a model whose inputs it cannot know.
    if arguments and not (arguments.args or arguments.kwargs) and signature_of(entry).parameters:
        arguments = None
    if arguments is None and (plan.is_training or plan.context is not None):
        raise FxsumError("A training or decoding step needs an input. Pass one, such as a shape.")
    conditions = Conditions(plan, prices.macs_of, checks_large_indices)
    try:
        trace = traced(entry, arguments, conditions, backward=backward)
    except RecursionError:  # in a walk over the inputs; one in `forward` is the trace's failure
        raise too_deep() from None
    annotate(trace, prices)
    if trace.failure is not None and arguments is not None:
        if getattr(trace.failure.error, "option", None) in OPTIONS:
            raise trace.failure.error  # the option is at fault, and not the model
        error = trace_error(entry, trace, hint_for(entry, arguments, conditions, trace.failure))
        report = partial(_partial_report, trace, plan)
        # That of an endless loop would double the memory, and is seldom read.
        error.partial = report if isinstance(trace.failure.error, LimitReached) else report()
        raise error
    return trace


def _partial_report(trace: Trace, plan: Plan) -> Report:
    return Report(assemble(trace, plan.settings))


def _measured(
    model: object, arguments: Arguments | None, plan: Plan, checks_large_indices: bool
) -> Measurements:
    trace = annotated_trace(model, arguments, plan, checks_large_indices=checks_large_indices)
    measurements = assemble(trace, plan.settings)
    _torch.unlink_nodes(trace.graph)  # the garbage collector would take twice as long to free them
    return measurements


def _generation(
    model: object, arguments: Arguments | None, plan: Plan, checks_large_indices: bool
) -> Measurements:
    calls = calls_of(runnable(model), arguments or Arguments((), {}))
    prefill = _measured(model, calls.prefill, plan, checks_large_indices)

    def step_at(context: int) -> Measurements:
        return _measured(model, calls.step, replace(plan, context=context), checks_large_indices)

    return with_generation(prefill, step_at, calls.prompt + (plan.context or 0), calls.batch)


def labelled(model: object, arguments: Arguments) -> Arguments:
    """Add the labels that Trainer would pass, if the model is one of transformers'."""

    def outputs_of(tried: Arguments) -> dict[str, tuple[int, ...]]:
        with suppress(FxsumError):
            nodes = measurements_of(report_of(model, tried, checked({}))).outputs
            return {node["name"]: node["outputs"][0].shape for node in nodes}
        return {}

    return with_labels(model, arguments, outputs_of)


@isolated
def report_of(
    model: object,
    arguments: Arguments | None,
    plan: Plan,
    *,
    checks_large_indices: bool = False,
) -> Report:
    gpu = None if plan.gpu is None else as_gpu(plan.gpu)
    if plan.framework.passes_labels and arguments is not None:
        arguments = labelled(model, arguments)
    measure = _generation if plan.generate else _measured
    report = Report(measure(model, arguments, plan, checks_large_indices))
    return report if gpu is None else report.on(gpu)


@isolated
def graph_module_of(model: object, arguments: Arguments, plan: Plan) -> fx.GraphModule:
    return graph_module(annotated_trace(model, arguments, plan, backward=False))
