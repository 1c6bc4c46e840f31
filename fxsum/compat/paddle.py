"""`summary`, as PaddlePaddle has it, for PyTorch models."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from fxsum._utils.numbers import is_whole
from fxsum.compat._errors import refusal
from fxsum.compat._inputs import dtype_of, is_nested, shape_of, typed
from fxsum.compat._layers import footer, is_container, layers_of, shapes_in
from fxsum.compat._study import study
from fxsum.spec import Spec

__all__ = ["summary"]

_LEAST_WIDTHS = {"Layer (type)": 15, "Input Shape": 20, "Output Shape": 20, "Param #": 15}


def _dtype(given: object) -> Any:
    """Paddle's and NumPy's dtypes go by their names."""
    name = given.__name__ if isinstance(given, type) else str(given)
    return dtype_of(name.removeprefix("paddle."), TypeError)


def _spec(given: Any) -> Spec:
    sizes = (given,) if is_whole(given) else getattr(given, "shape", given)
    if isinstance(given, list):
        raise refusal(AssertionError, f"input_size holds the list {given}. Pass it as a tuple.")
    if isinstance(sizes, tuple | list):
        is_open = [size is None or (is_whole(size) and size == -1) for size in sizes]
        if sum(is_open) > 1:
            message = f"The shape {sizes} has several unknown dimensions. Leave only the batch so."
            raise refusal(ValueError, message)
        sizes = tuple(1 if flag else size for size, flag in zip(sizes, is_open, strict=True))
    dtype = getattr(given, "dtype", None)
    fill = given.fill if isinstance(given, Spec) else None
    return Spec(shape_of(sizes, ValueError), None if dtype is None else _dtype(dtype), fill=fill)


def _inputs(input_size: Any, dtypes: Any, data: Any) -> Sequence[Any]:
    if data is not None:
        if not (hasattr(data, "shape") or isinstance(data, tuple | list | Mapping)):
            given = type(data).__name__
            raise refusal(ValueError, f"input is a {given}. Pass a tensor, a list or a dict.")
        return [data]
    if input_size is None or (isinstance(input_size, tuple | list) and not input_size):
        raise refusal(
            ValueError, "There is no input. Pass input_size, as (1, 3, 224, 224), or input."
        )
    is_several = isinstance(input_size, list) or is_nested(input_size)
    is_several |= isinstance(input_size, tuple) and bool(getattr(input_size[0], "shape", ()))
    specs = [_spec(size) for size in (input_size if is_several else [input_size])]
    if not isinstance(dtypes, tuple | list):
        dtypes = [] if dtypes is None else [dtypes]
    return typed(specs, [_dtype(dtype) for dtype in dtypes], ValueError)


def summary(
    net: nn.Module,
    input_size: Any = None,
    dtypes: str | Sequence[str] | None = None,
    input: Any = None,
) -> dict[str, int]:
    """Print each module call's shapes and parameters, and return the parameter counts.

    `input_size` includes the batch, which may be None or -1. It is an int, a tuple, anything with
    a `.shape`, or a list of those. `input` is passed to `forward` as one argument.
    """
    found = study(net, _inputs(input_size, dtypes, input), fails_with=ValueError)
    layers = layers_of(found, lambda module: not is_container(module), number_by_class=True)
    rows = [
        (label, str(shapes_in(call.args)), str(shapes_in(call.result)), f"{params:,}")
        for label, call, params, _ in layers
    ]
    widths = [
        max(least, *(len(row[column]) for row in rows))
        for column, least in enumerate(_LEAST_WIDTHS.values())
    ]
    line, width = " ".join(f"{{:^{width}}}" for width in widths), sum(widths) + 5
    lines = ["-" * width, line.format(*_LEAST_WIDTHS), "=" * width]
    lines += [line.format(*row) for row in rows]
    lines += footer(found, (layer.call.result for layer in layers), None, width=width)
    print("\n".join(lines), end="\n\n")
    totals = found.data.totals
    return {"total_params": totals.params, "trainable_params": totals.trainable_params}
