"""`scaling`: how a model's cost grows with named dimensions, and the largest size that fits."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from math import lcm
from operator import mul
from typing import TYPE_CHECKING, Any

from fxsum._utils.numbers import is_whole
from fxsum.errors import FxsumError, TraceError, bad_option, did_you_mean
from fxsum.hardware.gpus import Gpu
from fxsum.model.copying import Copier
from fxsum.model.inputs import Arguments, arguments_of
from fxsum.model.subject import runnable
from fxsum.plans.checking import checked
from fxsum.plans.options import AnalysisOptions
from fxsum.report import measurements_of
from fxsum.simulate.segments import Lengthened
from fxsum.spec import Spec
from fxsum.studies.formulas import Formula, Point, fit, value_at
from fxsum.studies.room import as_room
from fxsum.studies.search import largest_within
from fxsum.studies.trials import Changes, Job, Trials

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fxsum.api import Model

_QUANTITIES = {"macs": "MACs", "cache_bytes": "Cache bytes"}
# Strides, patches and windows make costs polynomial only on the multiples of some step.
_STEPS = (1, 32, 224, 512, 480, 640)
_FAR_SIZES = (13, 251, 2_053, 32_771)  # for confirming a formula: the last that the model takes
_FAR_OPERATIONS = 100_000  # the most that a loop may add to the trace for that
_ALIGNED = 64


def _with_size(point: Point, index: int, size: int) -> Point:
    return (*point[:index], size, *point[index + 1 :])


def _with_specs(arguments: Arguments, change: Callable[[Spec], Spec]) -> Arguments:
    copier = Copier(lambda leaf: change(leaf) if isinstance(leaf, Spec) else leaf)
    return Arguments(*copier.copy((arguments.args, arguments.kwargs)))


class _Misled(Exception):
    """The whole model does not bear out what its shortened copy gave."""


class Scaling:
    """A model and inputs with named dimensions. Made by `scaling`; it traces as it is asked."""

    def __init__(self, model: Model, arguments: Arguments, options: Mapping[str, Any]) -> None:
        self._model, self._arguments, self._options = model, arguments, dict(options)
        self._trials = Trials(self._job, checks_large_indices=True)
        # By point, and by whether a shortened model may stand in.
        self._samples: dict[tuple[Point, bool], dict[str, int] | TraceError] = {}
        self._is_whole = False  # every sample is of the whole model
        self._exact = True
        names: list[str] = []

        def collect(spec: Spec) -> Spec:
            names.extend(size for size in spec.shape if isinstance(size, str))
            return spec

        _with_specs(arguments, collect)
        self._names = tuple(dict.fromkeys(names))
        if not names:
            raise FxsumError(
                "No input has a named dimension. Pass one such as "
                'fxsum.Spec(("batch", "seq"), torch.long).'
            )

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names, in the order that they first appear."""
        return self._names

    @property
    def macs(self) -> Formula | None:
        """MACs as a polynomial of the dimensions, or None where none fits."""
        return self._formulas["macs"]

    @property
    def cache_bytes(self) -> Formula | None:
        """The cache's bytes as a polynomial of the dimensions, or None where none fits."""
        return self._formulas["cache_bytes"]

    def _job(self, changes: Changes) -> Job:
        """Return the job for some "sizes" by their names, and some "options"."""

        def sized(spec: Spec) -> Spec:
            shape = [changes["sizes"].get(size, size) for size in spec.shape]
            return Spec(shape, spec.dtype, fill=spec.fill, below=spec.below)

        plan = checked(self._options | changes.get("options", {}))
        return Job(self._model, _with_specs(self._arguments, sized), plan)

    def _figures(self, point: Point, is_whole: bool) -> dict[str, int]:
        changes = {"sizes": dict(zip(self._names, point, strict=True))}
        figures = None if is_whole else self._trials.lengthened(changes)
        if figures is None:
            self._is_whole |= not is_whole
            figures = Lengthened(measurements_of(self._trials.report(changes)), {})
        self._exact &= figures.short.exact
        sample = {name: getattr(figures, name) for name in _QUANTITIES}
        return sample | {"operations": figures.operations}

    def _sample(self, point: Point, is_whole: bool = False) -> dict[str, int] | TraceError:
        key = point, is_whole or self._is_whole
        if key not in self._samples:
            try:
                self._samples[key] = self._figures(*key)
            except TraceError as error:
                error.partial = None  # or every failed size would keep a whole report
                self._samples[key] = error
        return self._samples[key]

    def _fit(self, quantity: str, steps: Point) -> Formula | None:
        def measure(point: Point) -> int | None:
            sample = self._sample(point)
            return None if isinstance(sample, TraceError) else sample[quantity]

        formula = fit(self._names, steps, measure)
        if formula is None:
            return None
        most = []
        for index, step in enumerate(steps):
            far = self._far_point(index, steps)
            if far is None or not self._holds(quantity, formula, far):
                return None
            if not self._holds(quantity, formula, far, is_whole=True):
                raise _Misled
            most.append(far[index])
            # Code often has a path of its own for an aligned size, and no other sample is one.
            aligned = _with_size(far, index, lcm(step, _ALIGNED))
            if aligned < far and measure(aligned) not in (None, value_at(formula, aligned)):
                return None
        return replace(formula, most=tuple(most), _confirm=partial(self._confirm, quantity))

    def _holds(self, quantity: str, formula: Formula, point: Point, is_whole: bool = False) -> bool:
        sample = self._sample(point, is_whole)
        return not isinstance(sample, TraceError) and sample[quantity] == value_at(formula, point)

    def _confirm(self, quantity: str, formula: Formula, point: Point) -> None:
        """Raise an error unless a trace of these sizes agrees with the formula."""
        if not self._holds(quantity, formula, point, is_whole=True):
            sample = self._sample(point, is_whole=True)
            sizes = ", ".join(
                f"{name}={size}" for name, size in zip(self._names, point, strict=True)
            )
            if isinstance(sample, TraceError):
                raise FxsumError(
                    f"The formula cannot be confirmed for {sizes}. {sample}"
                ) from sample
            raise FxsumError(
                f"The formula does not hold for {sizes}, where a trace gives {sample[quantity]:,}. "
                "Call fxsum.analyze for such sizes."
            )

    def _far_point(self, index: int, steps: Point) -> Point | None:
        """Pick a point off the samples, so far along one dimension that a window shows."""
        far, operations = None, 0
        for size in _FAR_SIZES:
            multiples = [
                max(size // step, 13) if n == index else 11 for n, step in enumerate(steps)
            ]
            point = tuple(map(mul, multiples, steps))
            if far is not None and operations * point[index] > _FAR_OPERATIONS * far[index]:
                break
            sample = self._sample(point)
            if not isinstance(sample, TraceError):
                # Only where the model loops over this dimension does a larger size take longer.
                near = self._sample(tuple(2 * step for step in steps))
                assert not isinstance(near, TraceError)
                far, operations = point, sample["operations"] - near["operations"]
        return far

    @cached_property
    def _formulas(self) -> dict[str, Formula | None]:
        with suppress(_Misled, TraceError):
            return self._fitted()
        self._is_whole = True
        return self._fitted()

    def _fitted(self) -> dict[str, Formula | None]:
        formulas: dict[str, Formula | None] = dict.fromkeys(_QUANTITIES)
        for step in _STEPS:
            steps = (step,) * len(self._names)
            for quantity in [name for name, formula in formulas.items() if formula is None]:
                formulas[quantity] = self._fit(quantity, steps)
            if formulas["macs"] is not None:
                return {
                    name: formula and self._with_range(name, formula)
                    for name, formula in formulas.items()
                }
        errors = [sample for sample in self._samples.values() if isinstance(sample, TraceError)]
        if len(errors) == len(self._samples):
            raise errors[0]
        return formulas

    def _with_range(self, quantity: str, formula: Formula) -> Formula:
        """Find each dimension's true step, and the least size from which the formula holds."""
        sampled = tuple(2 * step for step in formula.steps)
        steps, least = [], []
        for index, coarse in enumerate(formula.steps):

            def holds(size: int, index: int = index) -> bool:
                return self._holds(quantity, formula, _with_size(sampled, index, size))

            step = next(
                step
                for step in range(1, coarse + 1)
                if coarse % step == 0
                and (step == coarse or all(holds(2 * coarse + n * step) for n in (1, 2, 3)))
            )
            sizes = range(step, 2 * coarse, step)
            first = 0 if holds(step) else bisect_left(sizes, True, key=holds)
            steps.append(step)
            least.append(step * (first + 1))
        return replace(formula, steps=tuple(steps), least=tuple(least))

    def __str__(self) -> str:
        lines = []
        for quantity, label in _QUANTITIES.items():
            formula = self._formulas[quantity]
            if formula is None:
                lines.append(f"{label:<13}no polynomial in {', '.join(self._names)} fits")
            elif formula.terms or quantity == "macs":
                lines.append(f"{label:<13}{formula}")
        if found := [formula for formula in self._formulas.values() if formula is not None]:
            most = zip(self._names, *(formula.most for formula in found), strict=True)
            ends = " and ".join(f"{name} {min(sizes):,}" for name, *sizes in most)
            lines.append(f"Confirmed up to {ends}.")
        if not self._exact:
            lines.append("The traces were not exact. The notes of fxsum.analyze say why.")
        return "\n".join(lines)

    __repr__ = __str__

    def largest(self, dimension: str, /, *, memory: int | float | str | Gpu, **given: Any) -> int:
        """Return the largest size of `dimension` whose peak fits in `memory`, or 0 if none does.

        `memory` is bytes, text such as "24GiB", or a GPU. The keywords are the sizes of the other
        dimensions, and options of `analyze`. In training the peak is the whole step's. The answer
        is traced, and so is the next size, which does not fit or does not run.
        """
        if dimension not in self._names:
            raise FxsumError(
                f"{dimension!r} is not one of the named dimensions, {', '.join(self._names)}."
                + did_you_mean(str(dimension), self._names)
            )
        if dimension in given:
            raise FxsumError(f"{dimension} is the size to find. Pass only the other dimensions.")
        sizes = {name: given.pop(name, None) for name in self._names if name != dimension}
        for name, size in sizes.items():
            if not is_whole(size) or size < 1:
                raise FxsumError(
                    f"{name} needs a size of 1 or more. Pass one, as in {name}=8.",
                    option=name,
                    got=size,
                )
        room = as_room(memory)
        if not room.most:
            raise bad_option("memory", memory, "is no size", 'bytes, or text such as "24GiB"')
        errors: list[TraceError] = []

        def at(size: int) -> Changes:
            return {"sizes": {**sizes, dimension: size}, "options": given}

        def peak(size: int) -> int | None:
            try:
                report = self._trials.report(at(size))
            except TraceError as error:
                errors.append(error)
                return None
            if any(note.code == "out-of-range" for note in report.notes):
                return None
            return room.needed_by(report)

        def forecast(size: int) -> int | None:
            return room.foretold(self._trials, at(size))

        found = largest_within(peak, forecast, room.most, dimension)
        if found is None:
            raise errors[0] if errors else FxsumError("The other sizes are more than it can run.")
        return found


def scaling(
    model: Model,
    /,
    *inputs: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[AnalysisOptions],
) -> Scaling:
    """As `analyze`, for inputs with named dimensions, such as `Spec(("batch", "seq"), torch.long)`.

    Print the result for its formulas, or ask it for the `largest` size that fits.
    """
    checked(options)
    runnable(model)
    return Scaling(model, arguments_of(inputs, args, kwargs) or Arguments((), {}), options)
