"""Finds the weights that LoRA adapts and that quantisation packs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from fxsum import _torch
from fxsum.fake.tensor import Fake


def features_of(module: Any) -> tuple[int, int] | None:
    """Return a linear layer's input and output features; None for any other module."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    weight = vars(module)[_torch.PARAMETERS].get("weight")
    # GPT-2's layers keep their weight transposed, and state their output features as `nf`.
    if isinstance(weight, Fake) and weight.shape[1:] == (vars(module).get("nf"),):
        return weight.shape[0], weight.shape[1]
    return None


def output_heads(root: nn.Module) -> set[nn.Module]:
    """Return the layers that language models name as their output embeddings."""
    askable: list[Any] = [
        module for module in root.modules() if hasattr(type(module), "get_output_embeddings")
    ]
    return {module.get_output_embeddings() for module in askable} - {None}


def expert_weights(module: nn.Module) -> Iterator[tuple[str, Fake]]:
    """Yield a module's parameters that hold a matrix for each of its `num_experts`."""
    count = vars(module).get("num_experts")
    for name, weight in vars(module)[_torch.PARAMETERS].items() if count else ():
        if isinstance(weight, Fake) and weight.dim() == 3 and weight.shape[0] == count:
            yield name, weight


def is_router(module: nn.Module) -> bool:
    """Whether it is a bare matrix with a row for each expert, as transformers' routers are."""
    weight = vars(module)[_torch.PARAMETERS].get("weight")
    has_rows = isinstance(weight, Fake) and weight.shape[:-1] == (vars(module).get("num_experts"),)
    return has_rows and not isinstance(module, nn.Linear)
