"""The errors that fxsum raises."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxsum.report import Report


def printable(text: str) -> str:
    """A user's text on one line, with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)


class FxsumError(Exception):
    """The base of every error of fxsum's. The message says what to pass instead."""

    def __str__(self) -> str:
        # Messages quote names, in which an escape sequence could take over the terminal.
        return "\n".join(map(printable, Exception.__str__(self).split("\n")))


class TraceError(FxsumError):
    """The model's `forward` failed.

    `module` is the qualified name of the module that was running ("" for the root), and `partial`
    the report of everything before the failure. The original error is `__cause__`.
    """

    def __init__(self, message: str, module: str = "", partial: Report | None = None) -> None:
        super().__init__(message)
        self.module = module
        self.partial = partial


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence, led by a space, with the known names nearest to `typed`; or nothing."""
    nearest = get_close_matches(typed, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
