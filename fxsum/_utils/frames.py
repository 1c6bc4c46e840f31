"""Finding the user's own line, in a traceback or on the stack."""

from __future__ import annotations

import sys
import sysconfig
import traceback
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

_STANDARD = Path(sysconfig.get_path("stdlib"))
_TORCH_LAYER = ("forward", "torch")
_FXSUM = Path(__file__).parents[1]


class Place(NamedTuple):
    """A line of source code."""

    function: str
    file: str
    line: int
    helper: str = ""  # the function that `forward` called to get there, if any

    def __str__(self) -> str:
        return _spelt(self.file, self.line)


@lru_cache(maxsize=4096)
def _spelt(file: str, line: int) -> str:
    return f"{Path(file).name}:{line}"


KnownPlaces = dict[tuple[int, int], tuple[Place | None, CodeType]]


@lru_cache(maxsize=4096)
def _owner(file: str) -> str:
    """Whose a file is: "python" (and fxsum), "torch", "library" or "user"."""
    path = Path(file)
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    if torch_file and path.is_relative_to(Path(torch_file).parent):
        return "torch"
    if path.is_relative_to(_FXSUM) or file.startswith("<frozen"):
        return "python"
    if {"site-packages", "dist-packages"} & set(path.parts):
        return "library"
    return "python" if path.is_relative_to(_STANDARD) else "user"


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


def calling_place(frame: FrameType | None, known: KnownPlaces) -> Place | None:
    """Return the innermost line on the stack that is a model's: the user's or a torch layer's."""
    while frame is not None:
        key = id(frame.f_code), frame.f_lasti
        if key not in known:
            code = frame.f_code
            owner = _owner(code.co_filename)
            is_models = owner != "python" and (owner != "torch" or code.co_name == "forward")
            place = Place(code.co_name, code.co_filename, frame.f_lineno) if is_models else None
            known[key] = place, code  # the code is kept, so that its id stays its own
        if place := known[key][0]:
            return place if place.function == "forward" else _with_helper(place, frame)
        frame = None if frame.f_code.co_name == "with_modes" else frame.f_back  # the trace's edge
    return None


def _with_helper(place: Place, frame: FrameType | None) -> Place:
    """Add the outermost function that `forward`, or the traced function, called on the way."""
    names = []
    while frame is not None and _owner(frame.f_code.co_filename) in ("user", "library"):
        code = frame.f_code
        if code.co_name == "forward":
            names.append("")
            break
        # A decorator's wrapper and a comprehension have no name that tells anything.
        if code.co_name[0] != "<" and code.co_freevars in ((), ("__class__",)):
            names.append(code.co_name)
        frame = frame.f_back
    return Place(*place[:3], names[-2]) if names[1:] else place


def caller_outside_fxsum() -> FrameType | None:
    """Return the innermost frame on the stack that is not fxsum's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and _owner(frame.f_code.co_filename) == "python":
        frame = frame.f_back
    return frame


def is_torchs(frame: FrameType) -> bool:
    return _owner(frame.f_code.co_filename) == "torch"
