"""`fit`: whether a model fits on a GPU, and what would make it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fxsum.errors import FxsumError, named
from fxsum.hardware.gpus import as_gpu
from fxsum.model.copying import Copier
from fxsum.model.inputs import Arguments, arguments_of
from fxsum.plans.checking import checked
from fxsum.plans.options import AnalysisOptions
from fxsum.report import measurements_of
from fxsum.spec import Spec
from fxsum.studies.remedies import fit_of
from fxsum.studies.trials import Changes, Job, Trials
from fxsum.studies.ways import Fit

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fxsum.api import Model


def with_batch(arguments: Arguments, batch: int, size: int) -> Arguments:
    """Give each input that has `batch` samples `size` of them: its first ones, or repeats."""

    def cut(given: Tensor | Spec) -> Tensor | Spec:
        if tuple(given.shape[:1]) != (batch,):
            return given
        if isinstance(given, Tensor):
            return given[:size] if size <= batch else given[:1].repeat_interleave(size, 0)
        return Spec((size, *given.shape[1:]), given.dtype, fill=given.fill, below=given.below)

    return Arguments(*Copier(cut).copy((arguments.args, arguments.kwargs)))


def fit(
    model: Model,
    /,
    *inputs: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[AnalysisOptions],
) -> Fit:
    """As `analyze` with `gpu=`. Where it does not fit, trace the least drastic options that do.

    Print the result for a table of them.
    """
    if options.get("gpu") is None:
        raise FxsumError(
            "fit needs a GPU. Pass one such as " + named("gpu", '"h100"') + ".", option="gpu"
        )
    arguments = arguments_of(inputs, args, kwargs)
    batch = None

    def job_of(changes: Changes) -> Job:
        changed = {**options, **changes}
        size, own = changed.pop("batch", None), arguments
        if arguments and batch and isinstance(size, int):
            own = with_batch(arguments, batch, size)
        return Job(model, own, checked(changed))

    trials = Trials(job_of)
    report = trials.report({})
    batch = measurements_of(report).batch
    return fit_of(trials, report, bool(as_gpu(options["gpu"]).bfloat16_tflops))
