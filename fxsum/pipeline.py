"""One analysis from end to end: run the model, mend guessed inputs, and measure or explain."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from fxsum._utils.isolation import isolated
from fxsum._utils.limits import LimitReached, too_deep
from fxsum._utils.process import host_random_state
from fxsum.assembly.nodes import assemble
from fxsum.costs.registry import Prices
from fxsum.errors import FxsumError, TraceError
from fxsum.model.inputs import Arguments, signature_of
from fxsum.model.subject import runnable
from fxsum.options import Options
from fxsum.report import Report
from fxsum.tracing import failures
from fxsum.tracing.decoding import decode
from fxsum.tracing.run import Conditions, Run

_MOST_CORRECTIONS = 12
_REPEATS = 12  # of a call that drew from Python's or NumPy's generator


class Analysis:
    """Use inside a function that is `isolated`."""

    def __init__(self, model: object, options: Options) -> None:
        self._model: Callable[..., Any] = runnable(model)
        self._options = options
        self.prices = Prices()
        self.conditions = Conditions(
            self.prices.macs_of,
            options.settings.mode == "train",
            options.dtype,
            options.autocast,
            options.checks_large_indices,
        )

    def _forward(self, arguments: Arguments, conditions: Conditions, context: int = 0) -> Run:
        run = Run(self._model, conditions)
        prepared = run.prepare(arguments)
        if context:
            decode(run, prepared, context)
        else:
            run.forward(prepared)
        return run

    def _varies(self, run: Run, arguments: Arguments) -> bool:
        """Whether the work differs from call to call, as where layers are dropped at random."""
        context = self._options.settings.context or 0
        others = (self._forward(arguments, run.conditions, context) for _ in range(_REPEATS))
        work = _work(run)
        return any(_work(other) != work for other in others)

    def _corrected(self, arguments: Arguments) -> Run:
        """A run that ends well, or else the one that got furthest."""
        best = self._forward(arguments, self.conditions)
        tried = [self.conditions]
        while best.error is not None and len(tried) <= _MOST_CORRECTIONS:
            conditions = next(
                (each for each in failures.corrections(best) if each not in tried), None
            )
            if conditions is None:
                break
            tried.append(conditions)
            run = self._forward(arguments, conditions)
            if run.error is None or _progress(run) > _progress(best):
                best = run
        return best

    def _decoded(self, arguments: Arguments, conditions: Conditions, context: int) -> Run:
        run = self._forward(arguments, conditions, context)
        if run.error is None:
            return run
        other = self._forward(arguments, replace(conditions, masks_cover_context=False), context)
        if other.error is not None:
            raise self._trace_error(run) from run.error
        return other

    def forward(self, arguments: Arguments) -> Run:
        random_state = host_random_state()
        run = self._corrected(arguments)
        if run.error is None and self._options.settings.context:
            run = self._decoded(arguments, run.conditions, self._options.settings.context)
        if run.error is not None:
            is_about_inputs = not isinstance(run.error, LimitReached | FxsumError)
            slips = failures.usual_slips(arguments) if is_about_inputs else ()
            hints = (hint for mended, hint in slips if self._corrected(mended).error is None)
            raise self._trace_error(run, next(hints, None)) from run.error
        run.varies = host_random_state() != random_state and self._varies(run, arguments)
        return run

    def _trace_error(self, run: Run, hint: str | None = None) -> TraceError:
        partial = Report(assemble(run, self.prices, self._options.settings))
        return TraceError(failures.describe(run, hint), run.failed_module, partial)

    def report(self, arguments: Arguments | None) -> Report:
        options = self._options
        if arguments is not None and not (arguments.args or arguments.kwargs):
            # As `build` gives for a model whose inputs it cannot know.
            signature = signature_of(self._model)
            if signature is None or signature.parameters:
                arguments = None
        if arguments is None:
            if options.settings.mode == "train" or options.settings.context is not None:
                raise FxsumError(
                    "A training or decoding step needs an input. Pass one, such as a shape."
                )
            run = Run(self._model, self.conditions)
        else:
            run = self.forward(arguments)
        if self.conditions.train:
            run.backward()
            if run.error is not None:
                raise self._trace_error(run) from run.error
        with closing(run):
            return Report(assemble(run, self.prices, options.settings, options.optimizer))


def _work(run: Run) -> list[object]:
    return [(each.function, each.outputs) for each in run.recorder.operations]


def _progress(run: Run) -> tuple[int, bool]:
    return len(run.recorder.operations), run.failed_call is not None


@isolated
def report_of(model: object, arguments: Arguments | None, options: Options) -> Report:
    try:
        return Analysis(model, options).report(arguments)
    except RecursionError:  # in a walk over the inputs; one in `forward` is a TraceError
        raise too_deep() from None
