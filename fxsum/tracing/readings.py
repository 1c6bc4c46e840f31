"""What a run has asked of its tensors' values, and what else it did that needs a note."""

from __future__ import annotations

from collections import Counter

from fxsum._utils import limits
from fxsum._utils.limits import LimitReached
from fxsum.tracing.scopes import Scopes
from fxsum.tracing.trace import Finding, Observation


class Readings:
    """What a run has asked of its tensors' values."""

    def __init__(self, scopes: Scopes) -> None:
        self.images = 0  # in the batch
        self.arrays_taken = 0  # NumPy's, that became tensors
        # When floats first left for NumPy: the module, and the arrays taken in until then.
        self.first_array: tuple[str, int] | None = None
        self.operations: set[int] = set()  # those whose values Python read
        self.observations: list[tuple[Observation, object]] = []  # and the answers given
        self._scopes = scopes
        self._drawn: Counter[int] = Counter()  # by module call

    def note_drawn(self, what: str, answer: object = None) -> None:
        """Note that a drawn value may steer the run."""
        scopes = self._scopes
        if scopes.is_muted:
            return
        self.observations.append((Observation("drawn", scopes.module, what), answer))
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
            self.observations.append((Observation(finding, self._scopes.module, detail), None))
