"""The checks on arguments that several tools share."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fxsum.compat._errors import Kind, refusal
from fxsum.errors import FxsumError
from fxsum.spec import Spec, as_dtype

# The tools whose shapes leave the batch out run two samples, as a batch norm needs in training.
TRACED_BATCH = 2


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        given = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise refusal(AttributeError, f"The model is {given}. Pass a torch.nn.Module instance.")


def check_device(device: object, kind: Kind) -> None:
    """No number depends on the device, but a misspelt one is still an error."""
    if isinstance(device, str):
        try:
            torch.device(device.lower())
        except RuntimeError:
            message = f'device={device!r} is no device. Pass "cpu" or "cuda", or leave it out.'
            raise refusal(kind, message) from None


def whole_number(given: Any, name: str) -> int:
    try:
        return operator.index(given)
    except TypeError:
        raise refusal(TypeError, f"{name} is {given!r}. Pass a whole number.") from None


def dtype_of(given: object, kind: Kind) -> torch.dtype:
    """From a dtype, its name, or a tensor type such as `torch.LongTensor`, or that type's name."""
    if isinstance(given, str) and re.fullmatch(r"torch\.(cuda\.)?\w+Tensor", given):
        given = getattr(torch, given.rpartition(".")[2], given)
    if given is torch.Tensor:
        return torch.get_default_dtype()
    try:
        return as_dtype(getattr(given, "dtype", given))
    except FxsumError as error:
        raise refusal(kind, str(error)) from None


def shape_of(given: object, too_small: Kind) -> tuple[int, ...]:
    """`too_small` is the error for a dimension of 0 or less."""
    if not isinstance(given, tuple | list):
        is_array = hasattr(given, "shape")  # whose text is all its values
        what = f"The {type(given).__name__}" if is_array else repr(given)
        raise refusal(TypeError, f"{what} is not a shape. Pass a tuple, as in (3, 224, 224).")
    shape = tuple(whole_number(size, f"A dimension of {given!r}") for size in given)
    if any(size < 1 for size in shape):
        raise refusal(too_small, f"The shape {shape} is empty. Pass 1 or more for each dimension.")
    return shape


def is_nested(given: object) -> bool:
    """Whether it is a list of shapes, and not one."""
    return isinstance(given, tuple | list) and any(isinstance(item, tuple | list) for item in given)


def shapes_of(given: Any, too_small: Kind) -> list[tuple[int, ...]]:
    """From a shape or a list of them."""
    return [shape_of(shape, too_small) for shape in (given if is_nested(given) else [given])]


def batched(given: object, dtypes: Sequence[torch.dtype] = ()) -> list[Spec]:
    """The inputs for a shape, or a list of them, that leaves the batch out."""
    if isinstance(given, list):  # the originals unpack each shape, so an array of sizes serves
        given = [item.tolist() if getattr(item, "ndim", 0) == 1 else item for item in given]
    shapes = shapes_of(given, RuntimeError)
    if isinstance(given, list) and not given:
        raise refusal(TypeError, "The list of shapes is empty. Pass a shape for each input.")
    return typed([Spec((TRACED_BATCH, *shape)) for shape in shapes], dtypes, ValueError)


def typed(specs: list[Spec], dtypes: Sequence[torch.dtype], too_few: Kind) -> list[Spec]:
    """The inputs with their dtypes, of which a single one serves for all."""
    if not dtypes:
        return specs
    if len(dtypes) == 1:
        dtypes = list(dtypes) * len(specs)
    if len(dtypes) < len(specs):
        message = f"There are {len(specs)} inputs and {len(dtypes)} dtypes. Pass one for each."
        raise refusal(too_few, message)
    return [
        Spec(spec.shape, dtype, fill=spec.fill) for spec, dtype in zip(specs, dtypes, strict=False)
    ]
