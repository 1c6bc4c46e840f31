"""Storages that are made and freed when real ones would be, and the timeline of that."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from types import MethodType
from typing import Any, TypeAlias

import torch

from fxsum.dag.kernels import ComputeFormat
from fxsum.fake.addresses import Address
from fxsum.fake.history import Contents

# Each event is a block of memory, and the bytes that it gains or loses. A block is known by the
# index of its first event. A weight that is dropped has only that event, under `Resident.block`.
Timeline: TypeAlias = list[tuple[int, int]]

_storage_numbers = count(1)


class Resident:
    """The memory of a weight or a constant, which is there before and after the call."""

    __slots__ = (
        "compute_format",
        "dtype",
        "element_bytes",
        "is_expert",
        "is_on_host",
        "nbytes",
        "shape",
        "shards",
        "stored_as",
    )

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.stored_as: str | None = None  # the format that it is taken to be quantised to
        self.element_bytes = 0.0  # in that format
        self.compute_format: ComputeFormat = ""  # of its products
        # The whole weight's, if this device has a part of it or computes in another dtype.
        self.shape: tuple[int, ...] | None = None
        self.dtype: torch.dtype | None = None
        self.shards = 1  # the devices that FSDP has split it over
        self.is_expert = False  # and expert parallelism has spread its layer
        self.is_on_host = False  # it is offloaded, and comes to the device only while it is used

    @property
    def block(self) -> int:
        return -id(self)


class Storage:
    """Shared by a tensor and its views. Its bytes count on a timeline, or else as `resident`."""

    # `__del__` is a slot that holds a builtin: Python code there would swallow a Ctrl-C.
    # `MethodType` binds its event to it as `partial` would, in a third of the time.
    __slots__ = (
        "__del__", "block", "born", "contents", "handle", "nbytes", "parts", "resident", "share",
        "start", "timeline", "writer", "written_by",
    )  # fmt: skip

    written_by: tuple[str, Any]  # in training: the function that last wrote to it, and its line

    def __init__(
        self,
        nbytes: int,
        contents: Contents,
        timeline: Timeline | None = None,
        born: int = -1,
        block: int | None = None,  # if the timeline has its allocation already
    ) -> None:
        self.nbytes, self.contents, self.timeline = nbytes, contents, timeline
        self.born = self.writer = born  # the operations that made it and that last wrote to it
        self.start: tuple[int, int] | None = None  # its `Address`, once it has one
        self.handle: torch.UntypedStorage | None = None
        self.resident: Resident | None = None
        self.share: Any = None  # its link to a NumPy array
        self.parts: tuple[Any, ...] = ()  # the indices and values that hold a sparse one's bytes
        if timeline is None:
            self.block, self.resident = -1, Resident(nbytes)
            self.__del__: Callable[[], object] = int
        else:
            if block is None:
                block = len(timeline)
                timeline.append((block, nbytes))
            self.block = block
            self.__del__ = MethodType(timeline.append, (block, -nbytes))

    def grow_to(self, nbytes: int) -> None:
        if nbytes <= self.nbytes:
            return
        if self.resident is not None:
            self.resident.nbytes = nbytes
        elif self.timeline is not None:
            self.timeline.append((self.block, nbytes - self.nbytes))
            self.__del__ = MethodType(self.timeline.append, (self.block, -nbytes))
        self.nbytes = nbytes

    def empty(self) -> None:
        """Count no bytes from now on."""
        self.__del__()
        self.__del__, self.nbytes = int, 0

    def make_resident(self) -> None:
        """Take it off the timeline, as it has become a weight."""
        self.__del__()
        self.__del__, self.timeline, self.resident = int, None, Resident(self.nbytes)
        self.block = self.born = self.writer = -1

    def note_freeing(self, timeline: Timeline) -> None:
        """Take a weight's bytes off a timeline once nothing holds it."""
        if self.resident is not None and self.timeline is None:
            event = self.resident.block, -self.resident.nbytes
            self.__del__ = MethodType(timeline.append, event)

    def hand_over(self, successor: Storage) -> None:
        """Let new memory stand for this weight. Each of the two counts for as long as it lives."""
        if self.resident and successor.timeline is not None and successor.resident is None:
            successor.resident = self.resident
            self.note_freeing(successor.timeline)

    def address(self) -> Address:
        self.start = self.start or (-next(_storage_numbers), 0)
        return Address(*self.start)
