"""Finding the user's own line, in a traceback or on the stack."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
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


class _Line(NamedTuple):
    """What one instruction of some code is to a model."""

    place: Place | None  # if it is the user's, a library's or a torch layer's
    name: str | None  # of its function, if the user or a library wrote it; "" if it tells nothing
    code: CodeType  # kept, so that its id stays its own


def _line_of(frame: FrameType) -> _Line:
    code, name = frame.f_code, frame.f_code.co_name
    owner = _owner(code.co_filename)
    is_models = owner != "python" and (owner != "torch" or name == "forward")
    place = Place(name, code.co_filename, frame.f_lineno) if is_models else None
    # A decorator's wrapper and a comprehension have no name that tells anything.
    is_telling = name == "forward" or (name[0] != "<" and code.co_freevars in ((), ("__class__",)))
    return _Line(place, name * is_telling if owner in ("user", "library") else None, code)


class Places:
    """Finds the model's own line on the stack. It looks at each instruction once in a trace."""

    def __init__(self) -> None:
        self._lines: dict[tuple[int, int], _Line] = {}

    def calling(self, frame: FrameType | None, with_helper: bool = True) -> Place | None:
        """Return the innermost line that is a model's, from `frame` outwards."""
        while frame is not None:
            key = id(frame.f_code), frame.f_lasti
            place, _, code = self._lines.get(key) or self._lines.setdefault(key, _line_of(frame))
            if place:
                is_helped = with_helper and place.function != "forward"
                return _helped(place, self._helper(frame)) if is_helped else place
            frame = None if code.co_name == "with_modes" else frame.f_back  # the trace's edge
        return None

    def _helper(self, frame: FrameType | None) -> str:
        """Name the outermost function that `forward`, or the traced function, called on the way."""
        inner = outer = ""
        while frame is not None and outer != "forward":
            key = id(frame.f_code), frame.f_lasti
            name = (self._lines.get(key) or self._lines.setdefault(key, _line_of(frame))).name
            if name is None:
                break
            if name:
                inner, outer = outer, name
            frame = frame.f_back
        return inner


@lru_cache(maxsize=4096)
def _helped(place: Place, helper: str) -> Place:
    return place._replace(helper=helper)


def caller_outside_fxsum() -> FrameType | None:
    """Return the innermost frame on the stack that is not fxsum's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _owner(frame.f_code.co_filename) == "python":
        frame = frame.f_back
    return frame


def is_torchs(frame: FrameType) -> bool:
    return _owner(frame.f_code.co_filename) == "torch"
