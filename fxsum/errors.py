"""The errors that fxsum raises, and the wording of their messages."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from difflib import get_close_matches
from typing import Any

IS_FOR_THE_COMMAND = ContextVar("fxsum_command", default=False)  # so messages name its flags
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


def either(python: str, command: str) -> str:
    """Choose between a message's words for Python and those for the command."""
    return command if IS_FOR_THE_COMMAND.get() else python


def flag_of(option: str) -> str:
    return _FLAGS.get(option, f"--{option.replace('_', '-')}")


def named(option: str, value: object = "") -> str:
    """Name an option as it is typed: `depth=2` in Python, and `--depth 2` for the command."""
    return either(f"{option}={value}", f"{flag_of(option)} {value}".rstrip())


def train_mode() -> str:
    return either('mode="train"', "--train")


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


def bad_option(option: str, got: object, problem: str, expected: str, hint: str = "") -> FxsumError:
    """Return the error for a value that an option does not take."""
    message = f"{named(option, repr(got))} {problem}. Pass {expected}.{hint}"
    return FxsumError(message, option=option, expected=expected, got=got)


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Return a sentence, led by a space, with the known names nearest to `typed`; or nothing."""
    nearest = get_close_matches(typed, list(known), n=3)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
