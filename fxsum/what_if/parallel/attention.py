"""torch's `MultiheadAttention` on some of its heads, which its own `forward` cannot run."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn


def attend_with_own_heads(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Stand in for `forward`, once the layer's projections have been split."""
    tokens = 1 if layer.batch_first and query.dim() == 3 else 0
    biases = (None,) * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    queries, keys, values = (
        nn.functional.linear(x, weight, bias)
        .unflatten(-1, (-1, layer.head_dim))
        .movedim(tokens, -2)
        for x, weight, bias in zip(
            (query, key, value), layer.in_proj_weight.chunk(3), biases, strict=True
        )
    )
    mask = None if attn_mask is None or is_causal else attn_mask[(0,) * (attn_mask.dim() - 2)]
    if key_padding_mask is not None:
        padding = key_padding_mask[..., None, None, :].to(queries.dtype)
        mask = padding if mask is None else padding + mask
    weights = None
    if need_weights:
        weights = (queries @ keys.mT).softmax(-1)
        mixed, weights = weights @ values, weights.mean(-3) if average_attn_weights else weights
    else:
        rate = layer.dropout * layer.training
        mixed = nn.functional.scaled_dot_product_attention(
            queries, keys, values, mask, rate, is_causal
        )
    return layer.out_proj(mixed.movedim(-2, tokens).flatten(-2)), weights
