"""Errors as the command shows them."""

from __future__ import annotations

from fxsum.errors import FxsumError, for_command, message_of

WHERE_NOTES_ARE = ("report.notes has all", "--json has all")


def explained(error: BaseException) -> str:
    """Return an error's message, with flags in place of keywords."""
    if isinstance(error, FxsumError):
        return for_command(message_of(error))
    cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
    return f"{cause}. Pass --debug for the traceback."
