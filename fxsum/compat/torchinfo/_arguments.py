"""`summary`'s arguments, checked as torchinfo checks them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from fxsum.compat._errors import refusal
from fxsum.compat._inputs import dtype_of, is_nested, shape_of, typed, whole_number
from fxsum.compat.torchinfo.enums import ColumnSettings, RowSettings, Verbosity
from fxsum.compat.torchinfo.formatting import FormattingOptions
from fxsum.spec import Spec

Choice = TypeVar("Choice", bound=Enum)
_NEED_A_RUN = (ColumnSettings.INPUT_SIZE, ColumnSettings.OUTPUT_SIZE, ColumnSettings.MULT_ADDS)


class Inputs(NamedTuple):
    args: Sequence[Any] | None  # None when nothing is to run
    kwargs: Mapping[str, Any]
    sizes: Any  # the result's `input_size`


def choice(kind: type[Choice], given: object, argument: str) -> Choice:
    try:
        return kind(given)
    except ValueError:
        known = ", ".join(repr(member.value) for member in kind)
        message = f"{given!r} is unknown for {argument}. Pass one of {known}."
        raise refusal(ValueError, message) from None


def formatting_of(
    col_names: Iterable[str] | None,
    col_width: int,
    depth: int,
    row_settings: Iterable[str] | None,
    verbose: int | None,
    *,
    has_input: bool,
) -> FormattingOptions:
    if col_names is None:
        col_names = ("output_size", "num_params") if has_input else ("num_params",)
    columns = tuple(choice(ColumnSettings, name, "col_names") for name in col_names)
    for column in columns:
        if column in _NEED_A_RUN and not has_input:
            message = f"The column {column.value!r} needs an input. Pass input_size or input_data."
            raise refusal(ValueError, message)
    if whole_number(col_width, "col_width") < 1:
        raise refusal(ValueError, f"col_width is {col_width}. Pass 1 or more.")
    if verbose is None:
        # A notebook or a prompt shows the result by itself.
        verbose = Verbosity.QUIET if getattr(sys, "ps1", None) else Verbosity.DEFAULT
    settings = ("depth",) if row_settings is None else row_settings
    return FormattingOptions(
        max_depth=depth,
        verbose=choice(Verbosity, verbose, "verbose"),
        col_names=columns,
        col_width=col_width,
        row_settings={choice(RowSettings, name, "row_settings") for name in settings},
    )


def _sizes_in(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: _sizes_in(value) for key, value in data.items()}
    if isinstance(data, tuple | list):
        return [_sizes_in(item) for item in data]
    return getattr(data, "shape", data)


def _from_data(data: Any) -> Inputs:
    sizes = _sizes_in(data)
    if isinstance(data, Mapping):
        return Inputs((), data, sizes)
    if isinstance(data, tuple | list):
        return Inputs(data, {}, sizes)
    if not hasattr(data, "shape"):
        message = f"input_data is a {type(data).__name__}. Pass a tensor, a list or a dict."
        raise refusal(RuntimeError, message)
    return Inputs([data], {}, sizes)


def _spec(size: Any, batch_dim: int | None) -> Spec:
    while is_nested(size) and len(size) == 1:
        size = size[0]
    shape = list(shape_of(size, ValueError))
    if batch_dim is not None:
        if not -len(shape) - 1 <= whole_number(batch_dim, "batch_dim") <= len(shape):
            message = f"batch_dim={batch_dim} lies outside {size}. Pass 0 to {len(shape)}."
            raise refusal(IndexError, message)
        shape.insert(batch_dim % (len(shape) + 1), 1)
    return Spec(shape)


def inputs_of(input_size: Any, input_data: Any, batch_dim: int | None, dtypes: Any) -> Inputs:
    if input_size is not None and input_data is not None:
        raise refusal(RuntimeError, "Both input_size and input_data were given. Pass one of them.")
    if input_data is not None:
        return _from_data(input_data)
    if input_size is None:
        return Inputs(None, {}, [])
    if isinstance(input_size, tuple | list) and not input_size:
        raise refusal(ValueError, "input_size is empty. Pass a shape, as in (1, 3, 224, 224).")
    sizes = list(input_size) if is_nested(input_size) else [input_size]
    specs = [_spec(size, batch_dim) for size in sizes]
    if dtypes is not None:
        if not isinstance(dtypes, tuple | list):
            raise refusal(TypeError, f"dtypes is {dtypes!r}. Pass a list, as in [torch.long].")
        if not dtypes:
            raise refusal(RuntimeError, "dtypes is empty. Pass one for each input.")
        specs = typed(specs, [dtype_of(dtype, ValueError) for dtype in dtypes], RuntimeError)
    return Inputs(specs, {}, sizes if is_nested(input_size) else [tuple(input_size)])
