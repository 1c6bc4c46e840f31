"""`Progress`: which phase a run is in, and whether that is recorded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fxsum.dag.records import Phase


class Progress:
    """Only the forward pass makes nodes. A rehearsal, such as an earlier step, leaves no record."""

    def __init__(self) -> None:
        self.phase: Phase = "forward"
        self.is_rehearsal = False

    @property
    def is_silent(self) -> bool:
        """Whether what runs now is none of the model's recorded work, and gets no notes."""
        return self.is_rehearsal or self.phase == "optimizer"

    def enter(self, phase: Phase) -> Phase:
        """Change the phase, and return the one to go back to."""
        before, self.phase = self.phase, phase
        return before

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        before, self.is_rehearsal = self.is_rehearsal, True
        try:
            yield
        finally:
            self.is_rehearsal = before
