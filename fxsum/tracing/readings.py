"""What a run has asked of its tensors' values, and what else it did that needs a note."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from math import prod
from typing import Any

from fxsum._utils import limits
from fxsum._utils.bytecode import is_formatting
from fxsum._utils.frames import Place, calling_frame, spelt
from fxsum._utils.limits import LimitReached
from fxsum.shape_prop.values.probes import Probe
from fxsum.shape_prop.values.reading import AS_ARRAY
from fxsum.tracing.progress import Progress
from fxsum.tracing.scopes import Scopes
from fxsum.tracing.trace import Finding, Observation

_ASKED = {"bool": "a condition", "tolist": "a list", **dict.fromkeys(AS_ARRAY, "an array")}
_PROBED = ("item", "tolist", "numpy")


class Steers(LimitReached):
    """Ends a probing run, as a drawn value is used for more than text."""


class Readings:
    """What a run has asked of its tensors' values. One that `probes` hands out `Probe`s."""

    def __init__(self, scopes: Scopes, progress: Progress, probes: bool) -> None:
        self.arrays_taken = 0  # NumPy's, that became tensors
        # When floats first left for NumPy: the module, and the arrays taken in until then.
        self._first_array: tuple[str, int] | None = None
        self.operations: set[int] = set()  # those whose values Python read
        self._observations: list[Observation] = []
        self._may_only_print = True  # so far no drawn value has steered the run for certain
        self._scopes, self._progress, self._probes = scopes, progress, probes
        self._most_drawn = limits.DRAWN_READS  # in one module call
        self._drawn: Counter[int] = Counter()  # by module call

    def allow_for(self, shapes: Iterable[tuple[int, ...]]) -> None:
        """Raise the limit of drawn values for each image among inputs of these shapes."""
        images = sum(prod(shape[:-3]) for shape in shapes if len(shape) in (3, 4))
        self._most_drawn += limits.DRAWN_READS_AN_IMAGE * max(images - 1, 0)

    def note_array(self) -> None:
        """Note that floats leave for NumPy, where fxsum cannot count the work on them."""
        self._first_array = self._first_array or (self._scopes.module, self.arrays_taken)

    def findings(self) -> Iterator[Observation]:
        yield from self._observations
        if self._first_array is not None and self.arrays_taken > self._first_array[1]:
            yield Observation("numpy", self._first_array[0])
        if self._may_only_print:
            yield Observation("may-only-print")

    def answer(self, function: str, drawn: Any) -> Any:
        """Return what Python gets from a function such as `item`, whose result was drawn."""
        what = _ASKED.get(function, "a number")
        if self._progress.is_silent or (
            function in ("float", "int") and is_formatting(calling_frame())
        ):
            return drawn
        if function in _PROBED and self._probes:
            return Probe(drawn, partial(self.note_drawn, what))
        self.note_drawn(what, may_only_print=function in _PROBED)
        return drawn

    def note_drawn(self, what: str, may_only_print: bool = False) -> None:
        """Note that a drawn value may steer the run."""
        scopes = self._scopes
        if self._progress.is_silent:
            return
        self._may_only_print &= may_only_print
        self._observations.append(Observation("drawn", scopes.module, what))
        if self._probes:
            raise Steers
        self._drawn[scopes.current] += 1
        if self._drawn[scopes.current] > (limit := self._most_drawn):
            raise LimitReached(
                f"did not end within the limit of {limit:,} operations that read drawn "
                "values. It seems to loop until a value is reached that random ones never give; "
                "pass real weights and inputs, or bound the loop"
            )

    def note(self, finding: Finding, detail: str = "", place: Place | None = None) -> None:
        """Note something in the module that is running."""
        if not self._progress.is_silent:
            self._observations.append(
                Observation(finding, self._scopes.module, detail, spelt(place))
            )
