"""`model_info`: a model's parameter counts and size, with no input."""

from __future__ import annotations

from torch import nn

from fxsum.compat._layers import MB
from fxsum.compat._study import study

__all__ = ["model_info"]


def model_info(model: nn.Module) -> dict[str, float]:
    """Print and return the parameter counts, and the sizes of parameters and buffers in MB."""
    data = study(model).data
    totals = data.totals
    frozen = totals.params - totals.trainable_params
    total_size = (totals.param_bytes + data.buffer_bytes) / MB
    print(
        f"Total Parameters = {totals.params:,}",
        f"Trainable Parameters = {totals.trainable_params:,}",
        f"Non-trainable Parameters = {frozen:,}",
        "=" * 50,
        f"Model size: {total_size:.3f} MB",
        sep="\n",
    )
    return {
        "total_params": totals.params,
        "trainable_params": totals.trainable_params,
        "non_trainable_params": frozen,
        "total_size_mb": total_size,
        "param_size_mb": totals.param_bytes / MB,
        "buffer_size_mb": data.buffer_bytes / MB,
    }
