"""Finding the user's own line, in a traceback or on the stack."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_STANDARD = sysconfig.get_path("stdlib") + os.sep
_TORCH_LAYER = ("forward", "torch")
_FXSUM = f"{Path(__file__).parents[1]}{os.sep}"


class Place(NamedTuple):
    """A line of source code."""

    function: str
    file: str
    line: int
    helper: str = ""  # the function that `forward` called to get there, if any

    def __str__(self) -> str:
        return spelt(self)


@lru_cache(maxsize=4096)
def spelt(place: Place | None) -> str:
    """Return a place as "model.py:41", the same string each time."""
    return f"{os.path.basename(place.file)}:{place.line}" if place else ""


@lru_cache(maxsize=4096)
def _owner(file: str) -> str:
    """Whose a file is: "python" (and fxsum), "torch", "library" or "user"."""
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    if torch_file and file.startswith(os.path.dirname(torch_file) + os.sep):
        return "torch"
    if file.startswith((_FXSUM, "<frozen")):
        return "python"
    if {"site-packages", "dist-packages"} & set(file.split(os.sep)):
        return "library"
    return "python" if file.startswith(_STANDARD) else "user"


def is_users_file(file: str) -> bool:
    return _owner(file) == "user"


def failing_place(error: BaseException, *, in_libraries: bool) -> Place | None:
    """Return the innermost line of the user's that an error passed through.

    `in_libraries` also takes a library's line, or failing that a torch layer's.
    """
    places = [
        Place(frame.f_code.co_name, frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    owners = ("user", "library") if in_libraries else ("user",)
    found = [place for place in places if _owner(place.file) in owners]
    if in_libraries and not found:
        found = [place for place in places if (place.function, _owner(place.file)) == _TORCH_LAYER]
    return found[-1] if found else None


class _Line:
    """What one instruction of some code is to a model."""

    __slots__ = ("code", "helped", "is_edge", "is_torchs", "name", "place")

    def __init__(self, frame: FrameType) -> None:
        self.code = code = frame.f_code  # kept, so that its id stays its own
        name, owner = code.co_name, _owner(code.co_filename)
        is_models = owner != "python" and (owner != "torch" or name == "forward")
        self.place = Place(name, code.co_filename, frame.f_lineno) if is_models else None
        self.is_torchs = owner == "torch"
        # A decorator's wrapper and a comprehension have no name that tells anything.
        is_plain = name[0] != "<" and code.co_freevars in ((), ("__class__",))
        is_telling = name == "forward" or is_plain
        # Its function's, if the user or a library wrote that.
        self.name = name * is_telling if owner in ("user", "library") else None
        self.is_edge = name == "with_modes" and not is_models  # of the trace
        self.helped: dict[str, Place] = {}  # its place, by each helper that has led to it


def _is_unwatched(forward: FrameType) -> bool:
    """Whether a `forward` is that of a layer which the model does not hold, and no scope sees."""
    caller = forward.f_back
    return caller is not None and caller.f_globals.get("__name__") == "torch.nn.modules.module"


class Places:
    """Finds the model's own line on the stack. It looks at each instruction once in a trace."""

    def __init__(self) -> None:
        self._lines: dict[tuple[int, int], _Line] = {}

    def innermost(self, frame: FrameType | None, outer: Place | None) -> Place | None:
        """Return the innermost line that is a model's, from `frame` outwards.

        `outer` is the line that called the running module, and stands for any in torch's layers.
        """
        while frame is not None:
            line = self._lines.get((id(frame.f_code), frame.f_lasti)) or self._new(frame)
            if (line.place or line.is_edge) and not (line.is_torchs and _is_unwatched(frame)):
                return (outer or line.place) if line.is_torchs else line.place
            frame = frame.f_back
        return None

    def calling(self, frame: FrameType | None, outer: Place | None) -> Place | None:
        """Return what `innermost` does, with the helper that led to that line."""
        while frame is not None:
            line = self._lines.get((id(frame.f_code), frame.f_lasti)) or self._new(frame)
            place = line.place
            if place is not None and not (line.is_torchs and _is_unwatched(frame)):
                if line.is_torchs:
                    return outer or place
                if place.function == "forward":
                    return place
                helper = self._helper(line.name or "", frame.f_back)
                if helper not in line.helped:
                    line.helped[helper] = Place(*place[:3], helper)
                return line.helped[helper]
            frame = None if line.is_edge else frame.f_back
        return None

    def _helper(self, outer: str, frame: FrameType | None) -> str:
        """Name the outermost function that `forward`, or the traced function, called on the way."""
        inner = ""
        while frame is not None and outer != "forward":
            name = (self._lines.get((id(frame.f_code), frame.f_lasti)) or self._new(frame)).name
            if name is None:
                break
            if name:
                inner, outer = outer, name
            frame = frame.f_back
        return inner

    def _new(self, frame: FrameType) -> _Line:
        line = self._lines[id(frame.f_code), frame.f_lasti] = _Line(frame)
        return line


def caller_outside_fxsum() -> FrameType | None:
    """Return the innermost frame on the stack that is not fxsum's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _owner(frame.f_code.co_filename) == "python":
        frame = frame.f_back
    return frame


def calling_frame() -> FrameType:
    """Return the innermost frame outside fxsum's package, be it the standard library's."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_FXSUM):
        frame = frame.f_back
    return frame


def models_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the user's and libraries' frames, from `frame` out to the edge of the trace."""
    while frame is not None and frame.f_code.co_name != "with_modes":
        if _owner(frame.f_code.co_filename) in ("user", "library"):
            yield frame
        frame = frame.f_back


def is_torchs(frame: FrameType) -> bool:
    return _owner(frame.f_code.co_filename) == "torch"
