"""`summary`, as in the variant of torchsummary that takes `input_data`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fxsum.compat._errors import refusal
from fxsum.compat._inputs import batched, dtype_of, whole_number
from fxsum.compat._layers import first_tensor, footer, is_childless, layers_of, shapes_in
from fxsum.compat._study import current_mode, study

__all__ = ["summary"]

_WIDTH = 74
_LINE = "{:<30}  {:>20} {:>20}"


def _is_listed(module: nn.Module) -> bool:
    return is_childless(module) or isinstance(module, nn.MultiheadAttention)


def _inputs(data: Any, data_args: Any, shape: Any, dtype: Any) -> Sequence[Any]:
    if data is not None:
        return [data]
    if data_args is not None:
        if not isinstance(data_args, tuple | list):
            given = type(data_args).__name__
            raise refusal(TypeError, f"input_data_args is a {given}. Pass a list of arguments.")
        return data_args
    if shape is None:
        return []
    if dtype is torch.FloatTensor or dtype is None:
        return batched(shape)
    dtypes = dtype if isinstance(dtype, tuple | list) else [dtype]
    return batched(shape, [dtype_of(dtype, TypeError) for dtype in dtypes])


def summary(
    model: nn.Module,
    input_data: Any = None,
    input_data_args: Sequence[Any] | None = None,
    input_shape: Sequence[int] | Sequence[Sequence[int]] | None = None,
    input_dtype: Any = torch.FloatTensor,
    batch_size: int = -1,
    *args: Any,
    **kwargs: Any,
) -> str:
    """Print and return each childless module call's output shape and parameters, and the totals.

    `input_data` is one argument of `forward` and `input_data_args` several. `input_shape` is a
    shape or a list of shapes, without the batch. `args` and `kwargs` go on to `forward`.
    """
    batch_size = whole_number(batch_size, "batch_size")
    inputs = _inputs(input_data, input_data_args, input_shape, input_dtype)
    found = study(model, [*inputs, *args], kwargs, modes=current_mode(model))
    layers = layers_of(found, _is_listed)
    outputs = [first_tensor(layer.call.result) for layer in layers]
    lines = ["-" * _WIDTH, _LINE.format("Layer (type)", "Output Shape", "Param #"), "=" * _WIDTH]
    lines += [
        _LINE.format(layer.label, str(shapes_in(output, batch_size)), f"{layer.params:,}")
        for layer, output in zip(layers, outputs, strict=True)
    ]
    text = "\n".join(lines + footer(found, outputs, batch_size, width=_WIDTH, decimals=6))
    print(text)
    return text
