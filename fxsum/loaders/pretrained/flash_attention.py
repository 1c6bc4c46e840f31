"""Stands in for `attn_implementation="flash_attention_2"`, whose package needs a GPU."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from torch import Tensor, nn

_NAME = "fxsum_fused"


def is_flash(implementation: object) -> bool:
    return "flash" in str(implementation)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **settings: Any
) -> tuple[Tensor, None]:
    """Attend as FlashAttention does: with no tensor for a mask, and no repeat of grouped keys."""
    is_causal = settings.get("is_causal")
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, dropout_p=settings.get("dropout", 0.0),
        is_causal=bool(is_causal) and query.shape[-2] == key.shape[-2], enable_gqa=True,
    )  # fmt: skip
    return output.transpose(1, 2).contiguous(), None


def use_flash_attention(model: Any) -> None:
    """Switch the parts of a model that take any attention function. The rest keep their default."""
    import_module("transformers").AttentionInterface.register(_NAME, _attend)
    for module in model.modules():
        if getattr(module, "_supports_attention_backend", False):
            module.config._attn_implementation = {"": _NAME}
