"""The errors that fxsum raises, and the wording of their messages."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

# The flags that are not spelt as their keywords.
_FLAGS = {
    "inputs": "-i",
    "infer_inputs": "--no-inputs",
    "config": "--set",
    "mode": "--train",
    "fold": "--no-fold",
    "rounded": "--no-round",
    "frames": "--no-frames",
}


def printable(text: str) -> str:
    """Return a user's text on one line, with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)


class Wording(str):
    """Text for Python that carries another spelling for the command. `+` keeps both."""

    for_command: str

    def __add__(self, other: str) -> Wording:
        return joined([self, other])

    def __radd__(self, other: str) -> Wording:
        return joined([other, self])


def either(python: str, command: str) -> Wording:
    """Return text that reads `python` in an exception and `command` on the command line."""
    wording = Wording(python)
    wording.for_command = command
    return wording


def for_command(text: str) -> str:
    return text.for_command if isinstance(text, Wording) else text


def joined(parts: Iterable[str], separator: str = "") -> Wording:
    """As `str.join`, for both spellings. Empty parts are left out."""
    parts = list(parts)
    command = separator.join(filter(None, map(for_command, parts)))
    return either(separator.join(filter(None, parts)), command)


def flag_of(option: str) -> str:
    return _FLAGS.get(option, f"--{option.replace('_', '-')}")


def named(option: str, value: object = "") -> Wording:
    """Name an option as it is typed: `depth=2` in Python, and `--depth 2` for the command."""
    return either(f"{option}={value}", f"{flag_of(option)} {value}".rstrip())


TRAINING = either('mode="train"', "--train")


class FxsumError(Exception):
    """The base of every error of fxsum's. The message says what to pass instead.

    Where they are known, `option` is the keyword at fault, `expected` is what was wanted, and `got`
    is what came.
    """

    def __init__(
        self, *args: object, option: str | None = None, expected: Any = None, got: Any = None
    ) -> None:
        super().__init__(*args)
        self.option, self.expected, self.got = option, expected, got

    def __str__(self) -> str:
        # Messages quote names, in which an escape sequence could take over the terminal.
        return "\n".join(map(printable, Exception.__str__(self).split("\n")))


class TraceError(FxsumError):
    """The model's `forward` failed.

    `module` is the qualified name of the module that was running ("" for the root), and `partial`
    the report of everything before the failure. `got` holds a `Spec` for each tensor that the
    failing operation was given, weights aside. The original error is `__cause__`.
    """

    def __init__(self, message: str, module: str = "", partial: Any = None, **fields: Any) -> None:
        super().__init__(message, **fields)
        self.module = module
        self._partial: Any = partial

    @property
    def partial(self) -> Any:
        """The report up to the failure. If it was set to a function, that makes it on first use."""
        if callable(self._partial):
            self._partial = self._partial()
        return self._partial

    @partial.setter
    def partial(self, report: Any) -> None:
        self._partial = report

    def __reduce__(self) -> Any:
        return type(self), self.args, vars(self) | {"_partial": self.partial}


def message_of(error: BaseException) -> str:
    """Return an error's message, with the command's spelling if it has one."""
    return error.args[0] if error.args and isinstance(error.args[0], Wording) else str(error)


def bad_option(option: str, got: object, problem: str, expected: str, hint: str = "") -> FxsumError:
    """Return the error for a value that an option does not take."""
    message = named(option, repr(got)) + f" {problem}. Pass " + expected + "." + hint
    return FxsumError(message, option=option, expected=str(expected), got=got)


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Return a sentence, led by a space, with the known names nearest to `typed`; or nothing."""
    nearest = get_close_matches(typed, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
