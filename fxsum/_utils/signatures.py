"""What a callable takes."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn


def _parameters(function: Any) -> list[inspect.Parameter]:
    try:
        called = function.forward if isinstance(function, nn.Module) else function
        return list(inspect.signature(called).parameters.values())
    except (TypeError, ValueError):
        # Some built-in functions have no signature.
        return [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]


def named_parameters(function: Any) -> dict[str, inspect.Parameter]:
    """The parameters of a callable, or of a module's `forward`, less *args and **kwargs."""
    return {
        each.name: each
        for each in _parameters(function)
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def required_parameters(function: Any) -> list[str]:
    return [name for name, each in named_parameters(function).items() if each.default is each.empty]


def takes_any_keyword(function: Any) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in _parameters(function))
