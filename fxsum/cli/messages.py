"""The library's errors, reworded for someone who has flags and no Python prompt."""

from __future__ import annotations

import re
from collections.abc import Iterator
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
# The loaders name an option in both spellings, as in "unpickle=True (--unpickle)".
_BOTH_SPELLINGS = re.compile(r"\b(?:\w+=\S*|seq|batch) \((--?[a-z][^()]*)\)")
_ABOUT_PARTIAL = re.compile(r"\s*[^.\n]* in error\.partial\.")


@contextmanager
def naming_flags() -> Iterator[None]:
    """Around a check of options, whose errors name them as Python does."""
    try:
        yield
    except FxsumError as error:
        message = str(error)
        for pattern, replacement in _OF_OPTIONS:
            message = re.sub(pattern, replacement, message)
        raise FxsumError(message) from error


def explained(error: Exception) -> str:
    if isinstance(error, FxsumError):
        return _ABOUT_PARTIAL.sub("", _BOTH_SPELLINGS.sub(r"\1", str(error)))
    cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
    return f"{cause}. Pass --debug for the traceback."
