"""Polynomials of named sizes, found exactly from a few samples."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import product
from math import prod

from fxsum._utils.numbers import is_whole
from fxsum.errors import FxsumError

Point = tuple[int, ...]

_HIGHEST_DEGREE = 6  # attention over a cube of one side length
_FIRST_MULTIPLE = 2  # models often special-case a size of 1
_POWERS = dict(enumerate(("", "", "²", "³", "⁴", "⁵", "⁶")))


@dataclass(frozen=True)
class Formula:
    """A polynomial. Print it, or call it with a size for each name.

    A branch can hide at any size, so a call also traces that size, and fails if the two differ.
    """

    names: tuple[str, ...]
    terms: dict[Point, Fraction]  # the coefficient for each tuple of the names' powers
    steps: Point  # it holds where each size is a multiple of its step,
    least: Point = ()  # from these sizes on,
    most: Point = ()  # and was confirmed up to these
    _confirm: Callable[[Formula, Point], None] | None = field(
        default=None, compare=False, repr=False
    )

    def __call__(self, **sizes: int) -> int:
        if set(sizes) != set(self.names) or not all(map(is_whole, sizes.values())):
            raise FxsumError(f"Pass a whole size for each of {', '.join(self.names)}, by name.")
        point = tuple(int(sizes[name]) for name in self.names)
        for name, size, step, least in zip(self.names, point, self.steps, self.least, strict=True):
            if size % step or size < least:
                holds = f"a multiple of {step}" if size % step else f"at least {least:,}"
                raise FxsumError(
                    f"The formula holds where {name} is {holds}. For {name}={size}, call "
                    "fxsum.analyze."
                )
        if self._confirm is not None:
            self._confirm(self, point)
        return round(value_at(self, point))

    def __str__(self) -> str:
        text = ""
        for powers, factor in sorted(self.terms.items(), key=lambda term: (sum(term[0]), term[0])):
            number = f"{abs(factor.numerator):,}"
            if factor.denominator > 1:
                number += f"/{factor.denominator:,}"
            names = [
                n + _POWERS[power] for n, power in zip(self.names, powers, strict=True) if power
            ]
            text += (" - " if factor < 0 else " + ") + "·".join([number, *names])
        limits = [
            f"{name} a multiple of {step}"
            for name, step in zip(self.names, self.steps, strict=True)
            if step > 1
        ]
        limits += [
            f"{name} ≥ {least:,}"
            for name, step, least in zip(self.names, self.steps, self.least, strict=False)
            if least > step
        ]
        text = (text[3:] if text.startswith(" + ") else "-" + text[3:]) if text else "0"
        return f"{text}, for {' and '.join(limits)}" if limits else text


def value_at(formula: Formula, point: Point) -> Fraction:
    """Evaluate a formula exactly, without checking that the sizes are multiples of its steps."""
    total = Fraction()
    for powers, factor in formula.terms.items():
        total += factor * prod(size**power for size, power in zip(point, powers, strict=True))
    return total


def _coefficients(xs: Sequence[int], ys: Sequence[Fraction]) -> list[Fraction]:
    """Return the coefficients of the polynomial through the points, constant first (Newton)."""
    differences = list(ys)
    for order in range(1, len(xs)):
        for index in range(len(xs) - 1, order - 1, -1):
            rise = differences[index] - differences[index - 1]
            differences[index] = rise / (xs[index] - xs[index - order])
    result: list[Fraction] = []
    for x, difference in zip(reversed(xs), reversed(differences), strict=True):
        pairs = zip([difference, *result], [*result, Fraction()], strict=True)
        result = [low - x * high for low, high in pairs]
    return result


def _axis(index: int, steps: Point, measure: Callable[[Point], int | None]) -> list[int] | None:
    """Return just enough sizes along one dimension to determine the polynomial, or None.

    Sizes are added until a sample lies on the curve through the earlier ones.
    """
    sizes: list[int] = []
    values: list[Fraction] = []
    for multiple in range(_FIRST_MULTIPLE, _FIRST_MULTIPLE + _HIGHEST_DEGREE + 2):
        point = tuple(
            step * (multiple if n == index else _FIRST_MULTIPLE) for n, step in enumerate(steps)
        )
        value = measure(point)
        if value is None:
            return None
        sizes.append(point[index])
        values.append(Fraction(value))
        if len(sizes) > 1 and not _coefficients(sizes, values)[-1]:
            return sizes[:-1]
    return None


def fit(
    names: tuple[str, ...], steps: Point, measure: Callable[[Point], int | None]
) -> Formula | None:
    """Fit a polynomial to samples at multiples of `steps`, or return None if none fits.

    The caller must check the result on other sizes.
    """
    axes = []
    for index in range(len(names)):
        axis = _axis(index, steps, measure)
        if axis is None:
            return None
        axes.append(axis)
    grid: dict[Point, Fraction] = {}
    for place in product(*(range(len(axis)) for axis in axes)):
        value = measure(tuple(axis[n] for axis, n in zip(axes, place, strict=True)))
        if value is None:
            return None
        grid[place] = Fraction(value)
    # Interpolating along each dimension in turn converts the samples into coefficients.
    for index, axis in enumerate(axes):
        for start in [place for place in grid if not place[index]]:
            line = [(*start[:index], n, *start[index + 1 :]) for n in range(len(axis))]
            grid.update(
                zip(line, _coefficients(axis, [grid[place] for place in line]), strict=True)
            )
    return Formula(names, {powers: factor for powers, factor in grid.items() if factor}, steps)
