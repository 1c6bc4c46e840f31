"""Describes fused attention operators as kernels, with the work that their masks leave."""

from __future__ import annotations

from math import prod
from typing import Any

from fxsum import _torch
from fxsum.dag.kernels import Attention, Kernel, causal_share
from fxsum.fake.history import Call
from fxsum.fake.operators import traits_of

_RECOMPUTING = 1.25  # the backward pass has four products, and computes the scores again


def _first_argument(call: Call, *names: str) -> Any:
    """Return the argument with one of some names, as libraries differ; None if it has none."""
    parameters = traits_of(call.op).parameters
    return next((call.argument(name) for name in names if name in parameters), None)


def _of_sdpa(call: Call, query: Any, key: Any, value: Any) -> Attention:
    """Describe an operator that takes the heads before the tokens, as torch's does."""
    queries, keys = query.shape[-2], key.shape[-2]
    share = _first_argument(call, "share") or 1.0
    if is_causal := bool(call.argument("is_causal")):
        seen = min(queries, keys)  # its mask starts at the top left corner
        share = min(share, 1 - (keys - (seen + 1) / 2) * seen / max(queries * keys, 1))
    heads = prod(query.shape[:-3]), prod(query.shape[-3:-2]), prod(key.shape[-3:-2])
    has_mask = _first_argument(call, "mask", "attn_mask", "attn_bias") is not None
    widths = key.shape[-1], value.shape[-1]
    return Attention(*heads, queries, keys, *widths, is_causal, has_mask, share)


def _of_flash(call: Call, query: Any, key: Any, value: Any, macs: int) -> Attention:
    """Describe an operator that takes the tokens first. Packed sequences count as equally long."""
    heads, widths = query.shape[-2], (key.shape[-1], value.shape[-1])
    all_queries, all_keys = prod(query.shape[:-2]), prod(key.shape[:-2])
    keys = max(macs // max(all_queries * heads * sum(widths), 1), 1)
    batch = max(all_keys // keys, 1)
    queries = all_queries // batch
    before = _first_argument(call, "window_size_left", "window_left")
    window = before + 1 if isinstance(before, int) and before >= 0 else None
    is_causal = bool(_first_argument(call, "causal", "is_causal"))
    share = causal_share(queries, keys, window) if is_causal else 1.0
    return Attention(batch, heads, key.shape[-2], queries, keys, *widths, is_causal, False, share)


def attention_kernel(kernel: Kernel, call: Call) -> Kernel:
    """Add the sizes of attention to a kernel. One that also has projections stays as it is."""
    if not isinstance(call.op, _torch.OpOverload):
        return kernel
    operands = [_first_argument(call, name, name[0]) for name in ("query", "key", "value")]
    if None in operands or "multi_head" in kernel.name:
        return kernel
    is_backward = "backward" in kernel.name or kernel.name.endswith("bwd")
    if call.name.startswith(("fxsum::", "aten::_scaled_dot_product")):
        detail = _of_sdpa(call, *operands)
    else:
        query, key, value = operands
        detail = _of_flash(call, query, key, value, kernel.macs // (2 if is_backward else 1))
    return kernel._replace(
        name="attention_backward" if is_backward else "attention",
        macs=round(kernel.macs * detail.computed_share * (_RECOMPUTING if is_backward else 1)),
        flops=round(kernel.flops * detail.computed_share),
        detail=detail,
    )
