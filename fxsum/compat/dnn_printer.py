"""`DNN_printer`, as dnn-printer 0.0.2 has it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from fxsum.compat._inputs import batched, check_device, whole_number
from fxsum.compat._layers import (
    MB,
    bytes_in,
    footer,
    is_childless,
    is_container,
    layers_of,
    shapes_in,
)
from fxsum.compat._study import current_mode, study

__all__ = ["DNN_printer"]

_HEADING = "{:>20} {:>20} {:>15} {:>13} {:>15}"
_LINE = "{:>20}  {:>20} {:>10} {:>13} {:>15}"


def DNN_printer(
    model: nn.Module,
    input_size: Sequence[int] | Sequence[Sequence[int]],
    batch_size: int = -1,
    device: str | torch.device = "cuda",
) -> None:
    """Print the size of each childless module's output and parameters, then the totals.

    `input_size` leaves the batch out, and is a list for several inputs. `device` is ignored.
    """
    check_device(device, AssertionError)
    batch_size = whole_number(batch_size, "batch_size")
    found = study(model, batched(input_size), modes=current_mode(model))
    layers = layers_of(found, lambda module: is_childless(module) and not is_container(module))
    heading = _HEADING.format("Layer (type)", "Output Shape", "O-Size(MB)", "Param #", "P-Size(MB)")
    lines = [heading, "=" * 82]
    for layer in layers:
        line = _LINE.format(
            layer.label,
            str(shapes_in(layer.call.result, batch_size)),
            f"{bytes_in([layer.call.result], batch_size) / MB} MB",
            f"{layer.params:,}",
            f"{layer.param_bytes / MB} MB",
        )
        lines.append(line)
    lines += footer(found, (layer.call.result for layer in layers), batch_size, width=64)
    print("\n".join(lines))
