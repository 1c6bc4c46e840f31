"""Follows each optimizer that steps during a trace, be it fxsum's or the traced function's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fxsum._utils.process import optimizer_steps_watched
from fxsum._utils.undo import Undo
from fxsum.dag.records import Phase
from fxsum.errors import FxsumError
from fxsum.fake.storage import Timeline
from fxsum.fake.tensor import Fake
from fxsum.fake.wrappers import is_traced_through
from fxsum.tracing.progress import Progress
from fxsum.tracing.step.optimizers import parameters_of, use_cudas_defaults


class Updates:
    """The optimizers' steps of one run. Their operations become no nodes."""

    def __init__(self, progress: Progress, timeline: Timeline) -> None:
        self.optimizers: dict[torch.optim.Optimizer, None] = {}
        self.spans: list[tuple[int, int]] = []  # of the timeline
        self._progress, self._timeline = progress, timeline
        self._depth = self._start = 0  # an optimizer may step others
        self._phase_before: Phase = "forward"

    def watch(self, undo: Undo) -> None:
        optimizer_steps_watched(self._before, self._after, undo)

    def _begin(self) -> None:
        self._start, self._phase_before = len(self._timeline), self._progress.enter("optimizer")

    def _end(self) -> None:
        self._progress.enter(self._phase_before)
        if not self._progress.is_rehearsal:
            self.spans.append((self._start, len(self._timeline)))

    def _outside(self, closure: Callable[[], Any]) -> Any:
        """Call a step's closure, whose forward and backward pass are no part of the update."""
        self._end()
        depth, self._depth = self._depth, 0
        result = closure()
        self._depth = depth
        self._begin()
        return result

    def _before(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        held = parameters_of(optimizer)
        if not all(isinstance(weight, Fake) or is_traced_through(weight) for weight in held):
            raise FxsumError(
                f"a {type(optimizer).__name__} that holds the model's real parameters was to take "
                "a step, and its state must stay as it is. Let the function refer to it directly, "
                "so that fxsum can copy it"
            )
        self.optimizers[optimizer] = None
        use_cudas_defaults(optimizer)
        self._depth += 1
        if self._depth > 1:
            return None
        self._begin()
        if callable(kwargs.get("closure")):
            kwargs = kwargs | {"closure": partial(self._outside, kwargs["closure"])}
        elif args[1:] and callable(args[1]):
            args = args[0], partial(self._outside, args[1]), *args[2:]
        return args, kwargs

    def _after(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._end()
