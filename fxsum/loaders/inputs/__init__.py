"""Working out what to call a model with."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch

from fxsum._utils.numbers import is_shape
from fxsum._utils.signatures import base_model, named_parameters
from fxsum.errors import FxsumError
from fxsum.loaders.inputs.diffusers_inputs import diffusers_guesses
from fxsum.loaders.inputs.guesses import Situation, first_that_runs
from fxsum.loaders.inputs.text import warn_of_positions
from fxsum.loaders.inputs.transformers_inputs import transformers_guesses
from fxsum.loaders.request import Request, typed
from fxsum.spec import Spec

ArgsAndKwargs = tuple[tuple[Any, ...], dict[str, Any]]

_GUESSERS = (
    ("transformers.modeling_utils", "PreTrainedModel", transformers_guesses),
    ("diffusers.models.modeling_utils", "ModelMixin", diffusers_guesses),
)


def choose_inputs(model: Any, request: Request) -> ArgsAndKwargs:
    """The inputs that were given, and for a library's model the others that it needs."""
    args = tuple(_resized(Spec(arg) if is_shape(arg) else arg, request) for arg in request.args)
    kwargs = {name: _resized(value, request) for name, value in request.kwargs.items()}
    if request.infer_inputs:
        args, kwargs = _completed(model, args, kwargs, request)
    if request.infer_inputs and not args and not kwargs and (request.batch or request.seq):
        raise FxsumError(
            f"{request.name} does not state its inputs, so batch and seq have nothing to change. "
            f"Give the inputs with " + typed("args=") + ", as in -i 8x3x224x224."
        )
    if request.seq is not None and not request.uses_seq and (args or kwargs):
        raise FxsumError(
            f"{request.name} takes no sequence that "
            + typed("seq", "--seq")
            + " could set. Leave it out, or give "
            "the input's whole shape with " + typed("args=") + "."
        )
    return args, kwargs


def _completed(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], request: Request
) -> ArgsAndKwargs:
    inner = base_model(model)
    for module, base, guesses in _GUESSERS:
        # A library that was never imported cannot have made the model.
        if module in sys.modules and isinstance(inner, getattr(sys.modules[module], base)):
            placed = dict(zip(named_parameters(inner), args, strict=False))
            situation = Situation(inner, request, placed | kwargs)
            found = first_that_runs(situation, guesses)
            if guesses is transformers_guesses:
                warn_of_positions(situation, found)
            return args, {name: value for name, value in found.items() if name not in placed}
    if args or kwargs:
        return args, kwargs
    return request.example or _lightning_example(model, request)


def _lightning_example(model: Any, request: Request) -> ArgsAndKwargs:
    """PyTorch Lightning's convention for a model that states its own inputs."""
    example = getattr(model, "example_input_array", None)
    if example is None:
        return (), {}
    if isinstance(example, Mapping):
        return (), {name: _resized(_described(value), request) for name, value in example.items()}
    items = example if isinstance(example, tuple) else (example,)
    return tuple(_resized(_described(item), request) for item in items), {}


def _described(value: Any) -> Any:
    return Spec(value.shape, value.dtype) if isinstance(value, torch.Tensor) else value


def _resized(value: Any, request: Request) -> Any:
    """`batch` sets a Spec's first dimension, and `seq` the second of one that holds tokens."""
    if not isinstance(value, Spec) or not value.shape:
        return value
    shape = [request.batch or value.shape[0], *value.shape[1:]]
    is_whole = value.dtype is not None and not value.dtype.is_floating_point
    if request.seq and len(shape) > 1 and (is_whole or (value.dtype is None and len(shape) == 2)):
        shape[1], request.uses_seq = request.seq, True
    return Spec(shape, value.dtype, fill=value.fill, below=value.below)
