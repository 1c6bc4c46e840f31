"""What a callable takes."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from fxsum import _torch

# For a builtin that has no signature.
_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


def signature_of(function: Any) -> inspect.Signature:
    """Return the signature of a callable, or of a module's `forward` past torch's wrappers."""
    while isinstance(function, nn.Module) and (inner := _torch.wrapped_module_name(function)):
        function = function.get_submodule(inner)
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except (AttributeError, TypeError, ValueError):
        return _ANYTHING


def named_parameters(function: Any) -> dict[str, inspect.Parameter]:
    """Return the parameters of a callable, less *args and **kwargs."""
    return {
        name: parameter
        for name, parameter in signature_of(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def required_parameters(function: Any) -> list[str]:
    parameters = named_parameters(function).values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]


def takes_any_keyword(function: Any) -> bool:
    parameters = signature_of(function).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def positional_names(function: Any, count: int) -> list[str]:
    """Return a name for each of the first `count` positional arguments."""
    parameters = named_parameters(function).values()
    names = [
        parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY
    ]
    unnamed = ["input"] if count == 1 else [f"input{number}" for number in range(count)]
    return [*names, *unnamed[len(names) :]][:count]


def base_model(model: Any) -> Any:
    """Return the model inside peft's wrapper, whose `forward` says what the wrapper takes."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model
