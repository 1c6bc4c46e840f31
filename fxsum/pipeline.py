"""The whole pipeline: a model to a trace, the trace to the DAG, the DAG to a report."""

from __future__ import annotations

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
from fxsum.model.subject import runnable
from fxsum.options import OPTIONS, AnalysisOptions, settings_of
from fxsum.report import Report
from fxsum.tracing.attempts import hint_for, traced
from fxsum.tracing.export import graph_module
from fxsum.tracing.failures import trace_error
from fxsum.tracing.generation import calls_of
from fxsum.tracing.run import Conditions
from fxsum.tracing.trace import Trace


def annotated_trace(
    model: object,
    arguments: Arguments | None,
    options: AnalysisOptions,
    *,
    backward: bool = True,
    checks_large_indices: bool = False,
) -> Trace:
    """Trace a call on a copy of the model, and put costs on its nodes. Raises if the call fails."""
    entry, prices = runnable(model), Prices()
    # `build` gives empty arguments for a model whose inputs it cannot know.
    if arguments and not (arguments.args or arguments.kwargs) and signature_of(entry).parameters:
        arguments = None
    if arguments is None and (options["mode"] == "train" or options["context"] is not None):
        raise FxsumError("A training or decoding step needs an input. Pass one, such as a shape.")
    conditions = Conditions(options, prices.macs_of, checks_large_indices)
    try:
        trace = traced(entry, arguments, conditions, backward=backward)
    except RecursionError:  # in a walk over the inputs; one in `forward` is the trace's failure
        raise too_deep() from None
    annotate(trace, prices)
    if trace.failure is not None and arguments is not None:
        if getattr(trace.failure.error, "option", None) in OPTIONS:
            raise trace.failure.error  # the option is at fault, and not the model
        error = trace_error(entry, trace, hint_for(entry, arguments, conditions, trace.failure))
        report = partial(_partial_report, trace, options)
        # That of an endless loop would double the memory, and is seldom read.
        error.partial = report if isinstance(trace.failure.error, LimitReached) else report()
        raise error
    return trace


def _partial_report(trace: Trace, options: AnalysisOptions) -> Report:
    return Report(assemble(trace, settings_of(options)))


def _measured(
    model: object, arguments: Arguments | None, options: AnalysisOptions, checks_large_indices: bool
) -> Measurements:
    trace = annotated_trace(model, arguments, options, checks_large_indices=checks_large_indices)
    measurements = assemble(trace, settings_of(options))
    _torch.unlink_nodes(trace.graph)  # the garbage collector would take twice as long to free them
    return measurements


def _generation(
    model: object, arguments: Arguments | None, options: AnalysisOptions, checks_large_indices: bool
) -> Measurements:
    calls = calls_of(runnable(model), arguments or Arguments((), {}))
    prefill = _measured(model, calls.prefill, options, checks_large_indices)

    def step_at(context: int) -> Measurements:
        return _measured(model, calls.step, options | {"context": context}, checks_large_indices)

    return with_generation(prefill, step_at, calls.prompt + (options["context"] or 0), calls.batch)


@isolated
def report_of(
    model: object,
    arguments: Arguments | None,
    options: AnalysisOptions,
    *,
    checks_large_indices: bool = False,
) -> Report:
    gpu = None if options["gpu"] is None else as_gpu(options["gpu"])
    measure = _generation if options["generate"] else _measured
    report = Report(measure(model, arguments, options, checks_large_indices))
    return report if gpu is None else report.on(gpu)


@isolated
def graph_module_of(
    model: object, arguments: Arguments, options: AnalysisOptions
) -> fx.GraphModule:
    return graph_module(annotated_trace(model, arguments, options, backward=False))
