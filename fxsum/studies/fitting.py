"""`fit`: whether a model fits on a GPU, and what would make it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fxsum.errors import FxsumError, named
from fxsum.model.copying import Copier
from fxsum.model.inputs import Arguments, arguments_of
from fxsum.options import AnalysisOptions, checked
from fxsum.pipeline import report_of
from fxsum.report import Report, measurements_of
from fxsum.spec import Spec
from fxsum.studies.remedies import Changes, Fit, fit_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fxsum.api import Model


def _with_batch(arguments: Arguments, batch: int, size: int) -> Arguments:
    """Keep the first `size` samples of each input that has `batch` of them."""

    def cut(given: Tensor | Spec) -> Tensor | Spec:
        if tuple(given.shape[:1]) != (batch,):
            return given
        if isinstance(given, Tensor):
            return given[:size]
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
    report = report_of(model, arguments, checked(options))
    batch = measurements_of(report).batch or 1

    def measure(changes: Changes) -> Report:
        changed = {**options, **changes}
        size = changed.pop("batch", None)
        own = (
            _with_batch(arguments, batch, size)
            if arguments and isinstance(size, int)
            else arguments
        )
        return report_of(model, own, checked(changed))

    return fit_of(measure, report, batch)
