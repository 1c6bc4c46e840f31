"""`summary`, in the module where torchinfo has it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from fxsum.compat._inputs import check_device
from fxsum.compat._layers import input_bytes
from fxsum.compat._study import study
from fxsum.compat.torchinfo._arguments import choice, formatting_of, inputs_of
from fxsum.compat.torchinfo._rows import rows_of
from fxsum.compat.torchinfo.enums import Mode
from fxsum.compat.torchinfo.model_statistics import ModelStatistics


def summary(
    model: nn.Module,
    input_size: Sequence[Any] | None = None,
    input_data: Any = None,
    batch_dim: int | None = None,
    cache_forward_pass: bool | None = None,
    col_names: Iterable[str] | None = None,
    col_width: int = 25,
    depth: int = 3,
    device: torch.device | str | None = None,
    dtypes: Sequence[torch.dtype] | None = None,
    mode: str | None = None,
    row_settings: Iterable[str] | None = None,
    verbose: int | None = None,
    **kwargs: Any,
) -> ModelStatistics:
    """Print the tree of module calls with the totals, and return them.

    Args:
        input_size: a shape with the batch, or a list of them, whose dtypes are in `dtypes`.
            In a list, an empty shape is a scalar.
        input_data: a tensor, a list of arguments or a dict of keywords. With neither this nor
            `input_size`, nothing runs and the rows are the modules.
        batch_dim: where to add a batch of 1 to each shape of `input_size`.
        col_names, row_settings: values of `ColumnSettings` and of `RowSettings`.
        depth: the levels of modules to show.
        mode: "eval", the default, "train", or "same" for the one that the model is in.
        verbose: 0 prints nothing, and is the default in a notebook; 2 adds each parameter.
        cache_forward_pass, device: ignored.
        kwargs: more keywords for `forward`.
    """
    check_device(device, RuntimeError)
    inputs = inputs_of(input_size, input_data, batch_dim, dtypes)
    has_input = inputs.args is not None
    options = formatting_of(col_names, col_width, depth, row_settings, verbose, has_input=has_input)
    chosen = Mode.EVAL if mode is None else choice(Mode, mode, "mode")
    is_training = getattr(model, "training", False) if chosen is Mode.SAME else chosen is Mode.TRAIN
    found = study(
        model,
        inputs.args,
        {**inputs.kwargs, **kwargs},
        modes=["train" if is_training else "eval"],
        fails_with=RuntimeError,
    )
    rows, totals = rows_of(found, batch_dim), found.data.totals
    # torchinfo's estimate: the outputs of childless modules with parameters, and their gradients.
    outputs = sum(row.output_bytes for row in rows if row.is_leaf_layer and row.num_params)
    statistics = ModelStatistics(
        summary_list=rows,
        input_size=inputs.sizes,
        formatting=options,
        total_params=totals.params,
        trainable_params=totals.trainable_params,
        total_mult_adds=totals.macs,
        total_input=input_bytes(found) if has_input else None,
        total_param_bytes=totals.param_bytes,
        total_output_bytes=2 * outputs,
    )
    if options.verbose:
        print(statistics)
    return statistics


def clear_cached_forward_pass() -> None:
    """Do nothing: no forward pass is ever cached here."""
