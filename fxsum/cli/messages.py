"""Errors as the command shows them."""

from __future__ import annotations

from fxsum.errors import FxsumError

WHERE_NOTES_ARE = ("report.notes has all", "--json has all")


def explained(error: BaseException) -> str:
    """Return the one message to print for an error."""
    if isinstance(error, FxsumError):
        return str(error)
    cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
    return f"{cause}. Pass --debug for the traceback."
