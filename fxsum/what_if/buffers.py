"""Memory that a way of spreading a model holds, outside the model's own operations."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fxsum import _torch
from fxsum.dag.events import Kind
from fxsum.fake.storage import Storage, Timeline
from fxsum.fake.tensor import Fake


class Buffers:
    """Makes storages on a timeline, and remembers what kind of bytes each holds."""

    def __init__(self, timeline: Timeline, dtensors: Iterable[Any]) -> None:
        self.kinds: dict[int, Kind] = {}  # by block
        self._timeline = timeline
        self._dtensors = {id(_torch.local_part(dtensor)): dtensor for dtensor in dtensors}

    def new(self, nbytes: int, kind: Kind) -> Storage:
        storage = Storage(nbytes, None, self._timeline)  # type: ignore[arg-type]
        self.kinds[storage.block] = kind
        return storage

    def gradient_of(self, weight: Fake) -> Fake | None:
        """Return this device's gradient of a weight, or of the DTensor that it is a part of."""
        gradient = self._dtensors.get(id(weight), weight).grad
        gradient = _torch.local_part(gradient) if _torch.is_dtensor(gradient) else gradient
        return gradient if isinstance(gradient, Fake) else None

    def drop_gradient(self, weight: Fake) -> None:
        gradient = self.gradient_of(weight)
        if gradient is not None:
            self.kinds[gradient.fx_storage.block] = "gradients"
        self._dtensors.get(id(weight), weight).grad = None
