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
    queries, keys, window = query.shape[-2], key.shape[-2], settings.get("sliding_window")
    is_causal, bias = bool(is_causal) and queries == keys, None
    if is_causal and window and window < keys:
        bias = import_module("torch.nn.attention.bias").causal_upper_left(queries, keys)
        bias.window, is_causal = window, False  # which only the estimate of time reads
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, bias, settings.get("dropout", 0.0), is_causal, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous(), None


def use_flash_attention(model: Any) -> None:
    """Switch the parts of a model that take any attention function. The rest keep their default."""
    import_module("transformers").AttentionInterface.register(_NAME, _attend)
    for module in model.modules():
        if getattr(module, "_supports_attention_backend", False):
            module.config._attn_implementation = {"": _NAME}
