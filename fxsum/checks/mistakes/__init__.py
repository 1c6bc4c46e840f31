"""Slips that run without an error. A rule stays silent unless it is sure."""

from fxsum.checks.mistakes import built, discarded, dropout, losses, mixing  # noqa: F401
from fxsum.checks.mistakes.registry import mistakes_in

__all__ = ["mistakes_in"]
