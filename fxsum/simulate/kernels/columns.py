"""Kernels as columns of numbers, so that many are timed at once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy

Array: TypeAlias = "numpy.ndarray[Any, numpy.dtype[Any]]"
_Label = TypeVar("_Label", bound=Hashable)


class Times(NamedTuple):
    """Seconds for each kernel: in all, and of its arithmetic and its traffic alone."""

    total: Array
    compute: Array
    memory: Array


def column(values: Iterable[float]) -> Array:
    return numpy.fromiter(values, float)


def flags(values: Iterable[bool]) -> Array:
    return numpy.fromiter(values, bool)


class Labels(Generic[_Label]):
    """A column with few distinct values, such as dtypes."""

    def __init__(self, labels: Iterable[_Label]) -> None:
        self._numbers: dict[_Label, int] = {}
        numbers = (self._numbers.setdefault(label, len(self._numbers)) for label in labels)
        self._rows = numpy.fromiter(numbers, int)

    def map(self, value_of: Callable[[_Label], float]) -> Array:
        values: Array = column(map(value_of, self._numbers))[self._rows]
        return values


def overlapped(first: Array, second: Array, order: float) -> Array:
    """Add two times by a norm. Order 1 is their sum, and a high order the longer of them."""
    seconds: Array = (first**order + second**order) ** (1 / order)
    return seconds
