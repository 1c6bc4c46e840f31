"""The library's errors, reworded for someone who has flags and no Python prompt."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from fxsum.cli.flags import ANALYSIS_OPTIONS, VIEW_OPTIONS
from fxsum.errors import FxsumError

_OPTION = "|".join((*ANALYSIS_OPTIONS, *VIEW_OPTIONS))
_OF_OPTIONS = (
    (r'mode="train"', "--train"),
    (rf"\b({_OPTION})= ", r"--\1 "),
    (rf"\b({_OPTION})=", r"--\1 "),
    (r", or a function from parameters to an optimizer", ""),
    (r"torch\.bfloat16, or its name", "bf16, float32 or long"),
    (r"\btorch\.(?=\w)", ""),
    (r"a key of report\.modules", "a qualified name, as --no-fold --table lists them"),
)
# Narrow, since any error passes through them, and may quote the user's own code.
_OF_ANY_ERROR = (
    # The loaders name an option in both spellings, as in "unpickle=True (--unpickle)".
    (r"\b(?:kwargs=\{.*\}|\w+=\S*|seq|batch) \((--?[a-z][^()]*)\)", r"\1"),
    (r"\s*[^.\n]* in error\.partial\.", ""),
    (r"named ones in kwargs=\{\.\.\.\}", "named ones as -i NAME=SHAPE"),
    (r"Pass a shape, or fxsum\.Spec\(shape, torch\.long\)", "Pass -i SHAPE:long"),
    (r"^context= ", "--context "),
    (r" To read a saved report, use fxsum\.load\.", " Nor is it a saved report."),
)
WHERE_NOTES_ARE = ("report.notes has all", "--json has all")


def _reworded(error: FxsumError, rules: Iterable[tuple[str, str]]) -> str:
    message = str(error)
    for pattern, replacement in rules:
        message = re.sub(pattern, replacement, message)
    return message


@contextmanager
def naming_flags() -> Iterator[None]:
    """Around a check of options, whose errors name them as Python does."""
    try:
        yield
    except FxsumError as error:
        raise FxsumError(_reworded(error, _OF_OPTIONS)) from error


def explained(error: BaseException) -> str:
    if isinstance(error, FxsumError):
        return _reworded(error, _OF_ANY_ERROR)
    cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
    return f"{cause}. Pass --debug for the traceback."
