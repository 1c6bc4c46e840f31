"""The whole pipeline: a model to a trace, the trace to the DAG, the DAG to a report."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import fx, nn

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
from fxsum.plans.checking import checked
from fxsum.plans.options import OPTIONS
from fxsum.plans.plan import Plan
from fxsum.report import Report, measurements_of
from fxsum.rewrites.all import rewritten
from fxsum.simulate.cluster.layouts import Layout, Replica
from fxsum.simulate.cluster.parts import Part, blocks_of, parts_of
from fxsum.simulate.cluster.timing import Timer
from fxsum.spec import dtype_name
from fxsum.tracing.attempts import hint_for, traced
from fxsum.tracing.conditions import Conditions
from fxsum.tracing.export import graph_module
from fxsum.tracing.failures import trace_error
from fxsum.tracing.generating.calls import calls_of
from fxsum.tracing.trace import Failure, Trace


class Analyst:
    """Makes reports of one model. It remembers what a run had to correct, for the next one.

    With `checks_large_indices` it is slower, and sees a look-up past a table's end at any size.
    """

    def __init__(self, checks_large_indices: bool = False) -> None:
        self._checks_large_indices = checks_large_indices
        self._corrected: dict[Hashable, Conditions] = {}

    def trace(
        self, model: object, arguments: Arguments | None, plan: Plan, backward: bool = True
    ) -> Trace:
        """Trace a call on a copy of the model, and put costs on its nodes. Raises if it fails."""
        entry, prices = runnable(model), Prices()
        # `build` gives empty arguments for a model whose inputs it cannot know.
        is_empty = arguments is not None and not (arguments.args or arguments.kwargs)
        if is_empty and signature_of(entry).parameters:
            arguments = None
        if arguments is None and (plan.is_training or plan.context is not None):
            message = "A training or decoding step needs an input. Pass one, such as a shape."
            raise FxsumError(message)
        conditions = Conditions(plan, prices.macs_of, self._checks_large_indices)
        kind_of_call = (
            plan.mode,
            plan.dtype,
            not plan.context,
            arguments and tuple(arguments.kwargs),
        )
        if known := self._corrected.get(kind_of_call):
            conditions = known.carried_over(plan, prices.macs_of)
        try:
            trace, corrected = traced(entry, arguments, conditions, backward=backward)
        except RecursionError:  # in a walk over the inputs; one in `forward` is the trace's failure
            raise too_deep() from None
        annotate(trace, prices)
        if trace.failure is not None and arguments is not None:
            raise _error_of(trace, trace.failure, entry, arguments, conditions)
        self._corrected[kind_of_call] = corrected
        return rewritten(trace, plan, prices)

    def _measured(self, model: object, arguments: Arguments | None, plan: Plan) -> Measurements:
        trace = self.trace(model, arguments, plan)
        measurements = assemble(trace, plan.settings)
        _torch.unlink_nodes(trace.graph)  # the garbage collector would be twice as slow
        return measurements

    def _generation(self, model: object, arguments: Arguments | None, plan: Plan) -> Measurements:
        calls = calls_of(runnable(model), arguments or Arguments((), {}))
        prefill = self._measured(model, calls.prefill, plan)

        def step_at(context: int) -> Measurements:
            return self._measured(model, calls.step, replace(plan, context=context))

        return with_generation(prefill, step_at, calls.prompt + (plan.context or 0), calls.batch)

    @isolated
    def report(self, model: object, arguments: Arguments | None, plan: Plan) -> Report:
        gpu = None if plan.gpu is None else as_gpu(plan.gpu)
        if plan.framework.passes_labels and arguments is not None:
            arguments = labelled(model, arguments)
        if gpu is not None:
            plan = replace(plan, mesh=replace(plan.mesh, machine=gpu.gpus_per_machine))
        if plan.is_staged:
            replica = self._measured(model, arguments, plan.for_one_replica())
            parts = parts_of(replica, blocks_of(replica))
            report = Report(Layout(replica_of(model, replica, parts, plan), plan).measurements())
        else:
            measure = self._generation if plan.generate else self._measured
            report = Report(measure(model, arguments, plan))
        return report if gpu is None else report.on(gpu)

    @isolated
    def replica(self, model: object, arguments: Arguments | None, plan: Plan) -> Measurements:
        """Measure one micro-batch of a plan's step on one replica, with no data parallelism."""
        if plan.framework.passes_labels and arguments is not None:
            arguments = labelled(model, arguments)
        return self._measured(model, arguments, plan.for_one_replica())


def replica_of(model: object, replica: Measurements, parts: Sequence[Part], plan: Plan) -> Replica:
    """Gather what the layouts of a replica need. With no GPU named, stages are cut for an H100."""
    weights = model.parameters() if isinstance(model, nn.Module) else ()
    dtype = plan.dtype or next((it.dtype for it in weights if it.is_floating_point()), None)
    timer = Timer(replica, as_gpu(plan.gpu or "h100"), plan.is_fused)
    return Replica(replica, parts, timer, dtype_name(dtype) if dtype else "float32")


def _error_of(
    trace: Trace, failure: Failure, entry: Any, arguments: Arguments, conditions: Conditions
) -> BaseException:
    if getattr(failure.error, "option", None) in OPTIONS:
        return failure.error  # the option is at fault, and not the model
    error = trace_error(entry, trace, hint_for(entry, arguments, conditions, failure))

    def report() -> Report:
        return Report(assemble(trace, conditions.plan.settings))

    # That of an endless loop would double the memory, and is seldom read.
    error.partial = report if isinstance(failure.error, LimitReached) else report()
    return error


def report_of(model: object, arguments: Arguments | None, plan: Plan) -> Report:
    return Analyst().report(model, arguments, plan)


def labelled(model: object, arguments: Arguments) -> Arguments:
    """Add the labels that Trainer would pass, if the model is one of transformers'."""

    def outputs_of(tried: Arguments) -> dict[str, tuple[int, ...]]:
        with suppress(FxsumError):
            nodes = measurements_of(report_of(model, tried, checked({}))).outputs
            return {node["name"]: node["outputs"][0].shape for node in nodes}
        return {}

    return with_labels(model, arguments, outputs_of)


@isolated
def graph_module_of(model: object, arguments: Arguments, plan: Plan) -> fx.GraphModule:
    return graph_module(Analyst().trace(model, arguments, plan, backward=False))
