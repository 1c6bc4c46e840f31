"""What a run has asked of its tensors' values, and what else it did that needs a note."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

from fxsum._utils import limits
from fxsum._utils.bytecode import is_formatting
from fxsum._utils.frames import calling_frame
from fxsum._utils.limits import LimitReached
from fxsum.shape_prop.values.probes import Probe
from fxsum.shape_prop.values.reading import AS_ARRAY
from fxsum.tracing.scopes import Scopes
from fxsum.tracing.trace import Finding, Observation

_ASKED = {"bool": "a condition", "tolist": "a list", **dict.fromkeys(AS_ARRAY, "an array")}
_PROBED = ("item", "tolist", "numpy")


class Steers(LimitReached):
    """Ends a probing run, as a drawn value is used for more than text."""


class Readings:
    """What a run has asked of its tensors' values. One that `probes` hands out `Probe`s."""

    def __init__(self, scopes: Scopes, probes: bool) -> None:
        self.images = 0  # in the batch
        self.arrays_taken = 0  # NumPy's, that became tensors
        # When floats first left for NumPy: the module, and the arrays taken in until then.
        self.first_array: tuple[str, int] | None = None
        self.operations: set[int] = set()  # those whose values Python read
        self.observations: list[Observation] = []
        self.may_only_print = True  # so far no drawn value has steered the run for certain
        self._scopes, self._probes = scopes, probes
        self._drawn: Counter[int] = Counter()  # by module call

    def answer(self, function: str, drawn: Any) -> Any:
        """Return what Python gets from a function such as `item`, whose result was drawn."""
        what = _ASKED.get(function, "a number")
        if self._scopes.is_muted or (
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
        if scopes.is_muted:
            return
        self.may_only_print &= may_only_print
        self.observations.append(Observation("drawn", scopes.module, what))
        if self._probes:
            raise Steers
        self._drawn[scopes.current] += 1
        limit = limits.DRAWN_READS + limits.DRAWN_READS_AN_IMAGE * max(self.images - 1, 0)
        if self._drawn[scopes.current] > limit:
            raise LimitReached(
                f"did not end within the limit of {limit:,} operations that read drawn "
                "values. It seems to loop until a value is reached that random ones never give; "
                "pass real weights and inputs, or bound the loop"
            )

    def note(self, finding: Finding, detail: str = "") -> None:
        """Note something in the module that is running."""
        if not self._scopes.is_muted:
            self.observations.append(Observation(finding, self._scopes.module, detail))
