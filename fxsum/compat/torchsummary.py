"""`summary`, as torchsummary 1.5.1 has it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from fxsum.compat._inputs import batched, check_device, whole_number
from fxsum.compat._layers import footer, is_container, layers_of, shapes_in
from fxsum.compat._study import current_mode, study
from fxsum.dag.records import TensorInfo

__all__ = ["summary"]

_WIDTH = 64
_LINE = "{:>20}  {:>25} {:>15}"


def summary(
    model: nn.Module,
    input_size: Sequence[int] | Sequence[Sequence[int]],
    batch_size: int = -1,
    device: str | torch.device = "cuda",
) -> None:
    """Print each module call's output shape and parameters, then the totals.

    `input_size` leaves the batch out, and is a list for several inputs. `device` is ignored.
    """
    check_device(device, AssertionError)
    batch_size = whole_number(batch_size, "batch_size")
    found = study(model, batched(input_size), modes=current_mode(model))
    layers = layers_of(found, lambda module: not is_container(module))
    lines = ["-" * _WIDTH, _LINE.format("Layer (type)", "Output Shape", "Param #"), "=" * _WIDTH]
    for layer in layers:
        result = layer.call.result
        # torchsummary shows -1 in a tuple's shapes, whatever the batch size.
        shape = shapes_in(result, batch_size if isinstance(result, TensorInfo) else -1)
        lines.append(_LINE.format(layer.label, str(shape), f"{layer.params:,}"))
    lines += footer(found, (layer.call.result for layer in layers), batch_size, width=_WIDTH)
    print("\n".join(lines))
