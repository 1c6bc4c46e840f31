"""`module_stats`, as MegEngine has it, for PyTorch models."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from fxsum.compat._inputs import check_model, shapes_of, whole_number
from fxsum.compat._study import Study, study
from fxsum.compat.megengine import _tables
from fxsum.compat.megengine._operations import is_counted
from fxsum.compat.megengine._tables import Row, Table, scaled, text_of
from fxsum.compat.megengine._values import activation_moments, with_tensors
from fxsum.dag.records import ModuleCall
from fxsum.spec import Spec

__all__ = ["module_stats"]

_SIZES = "size size_cum percentage size_bar"
_PARAMETER_COLUMNS = f"name dtype shape mean std param_dim nbits {_SIZES}"
_OPERATION_COLUMNS = "name class_name input_shapes output_shapes flops flops_cum percentage bar"
_ACTIVATION_COLUMNS = "name class_name dtype shape {} nbits act_dim " + _SIZES


class TotalStats(NamedTuple):
    param_size: int
    param_dims: int
    flops: int
    act_size: int
    act_dims: int


class StatsDetails(NamedTuple):
    params: list[Row]
    flops: list[Row]
    activations: list[Row]


def _arguments(model: nn.Module, inputs: Any, input_shapes: Any) -> Sequence[Any]:
    if inputs is None:
        return [Spec(shape) for shape in shapes_of(input_shapes, ValueError)]
    floating = (
        parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()
    )
    given = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
    return list(with_tensors(given, next(floating, torch.float32)))


def _warn_of_omissions(found: Study, calls: list[ModuleCall]) -> None:
    total = found.data.totals.macs
    omitted = total - sum(map(found.macs, calls))
    if omitted > 0:
        warnings.warn(
            f"total_flops leaves out {omitted:,} of the model's {total:,} multiply-accumulates, "
            "which are outside convolution and linear modules. fxsum.summary counts them all.",
            stacklevel=3,
        )


def _overview(params: Table, flops: Table, activations: Table) -> str:
    items: dict[str, object] = {"#params": len(params.rows[:-1])}
    if params.rows:
        items["total_param_dims"] = scaled(params.dims)
        items["total_param_size"] = scaled(params.amount, "B")
    if flops.rows:
        items["total_flops"] = scaled(flops.amount, "OPs")
    if activations.rows:
        items["total_act_dims"] = scaled(activations.dims)
        items["total_act_size"] = scaled(activations.amount, "B")
    if flops.rows and params.amount:
        items["flops/param_size"] = f"{flops.amount / params.amount:.3f}"
    return text_of(["item", "value"], ({"item": key, "value": items[key]} for key in items))


def module_stats(
    model: nn.Module,
    inputs: Any = None,
    input_shapes: Sequence[int] | Sequence[Sequence[int]] | None = None,
    cal_params: bool = True,
    cal_flops: bool = True,
    cal_activations: bool = True,
    logging_to_stdout: bool = True,
    bar_length_max: int = 20,
) -> tuple[TotalStats, StatsDetails] | None:
    """Print tables of parameters, operations and activations, and return their totals and rows.

    `inputs` are arrays or tensors, nested at will, and `input_shapes` is a shape with the batch or
    a list of them. With `inputs` and `cal_activations`, a copy of the model is really run, for the
    activations' means.
    """
    if inputs is None and not input_shapes:
        logging.getLogger(__name__).error("module_stats needs inputs or input_shapes. Pass one.")
        return None
    check_model(model)
    bar_length = whole_number(bar_length_max, "bar_length_max")
    arguments = _arguments(model, inputs, input_shapes)
    found = study(model, arguments)
    # Attention's `out_proj` is a linear module too, though only its weights are used.
    calls = [call for call in found.data.calls if is_counted(found.modules[call.module])]
    params = flops = activations = Table([], 0)
    if cal_params:
        params = _tables.parameter_table(found, bar_length)
    if cal_flops:
        flops = _tables.operation_table(found, calls, bar_length)
        _warn_of_omissions(found, calls)
    if cal_activations:
        names = {call.module for call in calls}
        moments = None if inputs is None else activation_moments(model, arguments, names)
        activations = _tables.activation_table(found, calls, moments, bar_length)
    if logging_to_stdout:
        for title, table, columns in [
            ("param", params, _PARAMETER_COLUMNS),
            ("flops", flops, _OPERATION_COLUMNS),
            (
                "activations",
                activations,
                _ACTIVATION_COLUMNS.format("mean std" * (inputs is not None)),
            ),
        ]:
            if table.rows:
                print(f"{title} stats:\n{text_of(columns.split(), table.rows)}")
        print(f"summary:\n{_overview(params, flops, activations)}")
    return (
        TotalStats(params.amount, params.dims, flops.amount, activations.amount, activations.dims),
        StatsDetails(list(params.rows), list(flops.rows), list(activations.rows)),
    )
