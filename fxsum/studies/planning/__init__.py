"""`plan`: how to lay a training run out over a cluster."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import isfinite
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fxsum._utils.numbers import whole_number
from fxsum._utils.units import parse_count
from fxsum.errors import FxsumError, bad_option, named
from fxsum.hardware.gpus import as_gpu
from fxsum.model.copying import Copier
from fxsum.model.inputs import Arguments, arguments_of
from fxsum.plans.checking import checked
from fxsum.plans.options import OPTIONS, AnalysisOptions, refuse_unknown
from fxsum.spec import Spec
from fxsum.studies.fitting import with_batch
from fxsum.studies.planning.layouts import Layouts, Question
from fxsum.studies.planning.search import MOST_GPUS, LayoutSearch
from fxsum.studies.trials import Changes, Job, Trials

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fxsum.api import Model

__all__ = ["Layouts", "plan"]

_MOST_SEQUENCES = 2**30


def _question(
    options: Mapping[str, Any], gpus: Any, batch: Any, tokens: Any, price: Any
) -> Question:
    for option, value, example in (
        ("gpu", options.get("gpu"), "h100"),
        ("gpus", gpus, 64),
        ("global_batch", batch, 512),
    ):
        if value is None:
            message = (
                f"plan needs {named(option)}. Pass one such as {named(option, repr(example))}."
            )
            raise FxsumError(message, option=option)
    for option, value, most in ("gpus", gpus, MOST_GPUS), ("global_batch", batch, _MOST_SEQUENCES):
        if whole_number(option, value) > most:
            raise bad_option(option, value, "is past the limit", f"{most:,} or fewer")
    if options.get("accumulation") is not None:
        message = f"{named('accumulation')} follows from {named('global_batch')}. Leave it out."
        raise FxsumError(message, option="accumulation")
    tokens = parse_count(tokens) if isinstance(tokens, str) else tokens
    for option, value in ("tokens", tokens), ("price", price):
        is_number = type(value) in (int, float) and 0 < value < 1e30 and isfinite(value)
        if value is not None and not is_number:
            raise bad_option(option, value, "is no amount", "a number above 0")
    if price is not None and tokens is None:
        message = f"{named('price')} needs the tokens to train on, such as {named('tokens', 1e12)}."
        raise FxsumError(message, option="price")
    return Question(as_gpu(options["gpu"]).name, gpus, batch, tokens, price)


def layouts_of(
    job_of: Callable[[Changes], Job],
    options: Mapping[str, Any],
    asked: tuple[Any, Any, Any, Any],
    announce: Callable[[str], None] = lambda text: None,
    defaults: Mapping[str, Any] | None = None,
) -> Layouts:
    """Search the layouts of a job that has `options`. `asked` is as `plan` takes it, in order."""
    question = _question(options, *asked)
    usual = {"mode": "train", **(defaults or {}), "optimizer": "adamw"}
    added = {name: value for name, value in usual.items() if options.get(name) is None}
    trials = Trials(lambda changes: job_of(added | changes))
    search = LayoutSearch(trials, {**options, **added}, question.global_batch, announce)
    ways = [way._replace(options=added | way.options) for way in search.ways(question.gpus)]
    considered = search.considered
    if ways or (found := search.fewest_gpus(question.gpus)) is None:
        return Layouts(tuple(ways), considered, question.gpus if ways else None, question)
    way = found[1]._replace(options=added | found[1].options)
    return Layouts((), considered, found[0], replace(question, on_more=way))


def _batch_of(arguments: Arguments) -> int:
    """Return the first dimension of the first input that has several."""
    given: list[Tensor | Spec] = []
    Copier(given.append).copy((arguments.args, arguments.kwargs))
    return int(next((each.shape[0] for each in given if each.shape[1:]), 1))


def plan(
    model: Model,
    /,
    *inputs: Any,
    gpus: int | None = None,
    global_batch: int | None = None,
    tokens: int | float | str | None = None,
    price: float | None = None,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[AnalysisOptions],
) -> Layouts:
    """Find the fastest layouts of a training step that fit on `gpus` of a `gpu`.

    The inputs give the shape of one sequence, such as `(1, 8192)`, and `global_batch` counts the
    sequences in a step. Each kind of parallelism, the micro-batch and checkpointing are searched,
    unless an option of `analyze` fixes them. With `tokens` to train on, such as "15T", and the
    `price` of a GPU for an hour, the table also has days and cost.

    Example:
        print(fxsum.plan(model, (1, 8192), gpu="h100", gpus=64, global_batch=512))
    """
    refuse_unknown(options, ("gpus", "global_batch", "tokens", "price", *OPTIONS))
    arguments = arguments_of(inputs, args, kwargs)
    if arguments is None:
        raise FxsumError("plan needs an input. Pass one sequence's shape, such as (1, 8192).")
    batch = _batch_of(arguments)

    def job_of(changes: Changes) -> Job:
        changed: dict[str, Any] = {**options, **changes}
        return Job(model, with_batch(arguments, batch, changed.pop("batch")), checked(changed))

    return layouts_of(job_of, options, (gpus, global_batch, tokens, price))
