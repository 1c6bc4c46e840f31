"""Errors that are fxsum's and also of the kind that the original tool raises."""

from __future__ import annotations

from functools import cache
from typing import Any

from fxsum.errors import FxsumError, TraceError

Kind = type[Exception]
# What a `forward` raises for an input that does not suit it.
_FORWARD_KINDS = (
    RuntimeError,
    ValueError,
    TypeError,
    IndexError,
    KeyError,
    AssertionError,
    AttributeError,
    ZeroDivisionError,
)


def _made(bases: tuple[type, ...], *args: Any) -> Exception:
    return _joined(bases)(*args)


@cache
def _joined(bases: tuple[type, ...]) -> Kind:
    def reduce(error: Exception) -> tuple[Any, ...]:
        return _made, (bases, *error.args), vars(error)

    members = {"__module__": bases[0].__module__, "__reduce__": reduce}
    return type(bases[0].__name__, bases, members)


def refusal(kind: Kind, message: str) -> Exception:
    """An `FxsumError` that `except kind` catches too."""
    return _made((FxsumError, kind), message)


def failure(error: TraceError, also: Kind | None) -> Exception:
    """The same `TraceError`, which is also of the kind that `forward` raised."""
    kinds = [kind for kind in _FORWARD_KINDS if kind is also or isinstance(error.__cause__, kind)]
    joined = _made((TraceError, *kinds), str(error))
    vars(joined).update(vars(error))
    return joined
