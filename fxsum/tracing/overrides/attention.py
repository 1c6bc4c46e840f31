"""Attention as CUDA runs it: one fused operator where it has a kernel, and else written out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.units import format_shape
from fxsum.dag.kernels import causal_share
from fxsum.fake.layout import Layout
from fxsum.fake.operators import define
from fxsum.plans.mesh import Group
from fxsum.shape_prop.shapes import Mismatch, New, broadcast, like, shape_rule
from fxsum.tracing.overrides.fused import refuse_second_derivative, show_to_policies
from fxsum.tracing.overrides.ring import RingAttention

# `share` is that of the scores which a window or a block mask leaves to compute.
_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, *, bool is_causal=False, float share=1."
)
define(f"attention({_OPERANDS}) -> (Tensor, Tensor)")
define(f"attention_backward(Tensor grad, {_OPERANDS}) -> Tensor[]")
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256
_ALIGNMENT = 16  # in bytes, of a head in the memory-efficient kernel
_MASK_ALIGNMENT = 8  # in elements, of a mask's rows there
# From then on that kernel takes grouped queries, and both take inputs that have no batch.
_IS_2_14 = torch.__version__ >= "2.14"


@shape_rule("fxsum::attention")
def _attention_shape(
    op: Any, query: Layout, key: Layout, value: Layout, mask: Any, **_: Any
) -> Any:
    if (
        min(len(part.shape) for part in (query, key, value)) < 2
        or not query.dtype.is_floating_point
    ):
        raise Mismatch(f"cannot attend with query {query}, key {key} and value {value}")
    fits = query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2]
    if not fits or len({query.dtype, key.dtype, value.dtype}) > 1:
        raise Mismatch(f"cannot attend with query {query}, key {key} and value {value}")
    batch, *others = (part.shape[:-2] for part in (query, key, value))
    if batch and others[0] and batch[-1] % others[0][-1] == 0:
        others = [other[:-1] + (1,) * bool(other) for other in others]  # grouped queries
    rows = (*broadcast(batch, *others), query.shape[-2])
    scores = (*rows, key.shape[-2])
    if mask is not None and broadcast(mask.shape, scores) != scores:
        raise Mismatch(f"cannot add a mask of {mask} to scores of {format_shape(scores)}")
    if mask is not None and mask.dtype not in (query.dtype, torch.float32):
        raise Mismatch(f"needs a mask of bool or {query.info.dtype}, and got {mask}")
    # The flash kernel lays the output out as the query is, and the other with tokens before heads.
    order = like(query).order if len(rows) == len(query.shape) - 1 else None
    if len(rows) == 3 and (mask is not None or query.dtype not in _HALVES):
        order = (3, 1, 2, 0)
    log_sums = New(rows, torch.promote_types(query.dtype, torch.float32))
    return New((*rows, value.shape[-1]), query.dtype, order), log_sums


@shape_rule("fxsum::attention_backward")
def _attention_backward_shape(op: Any, grad: Layout, *operands: Layout | None, **_: Any) -> Any:
    return [like(operand) for operand in operands if operand is not None]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *operands, is_causal, share = arguments
        ctx.skipping = {"is_causal": is_causal, "share": share}
        output, log_sums = torch.ops.fxsum.attention(*operands, **ctx.skipping)
        ctx.save_for_backward(*operands, output, log_sums)
        ctx.mark_non_differentiable(log_sums)
        ctx.set_materialize_grads(False)
        return output, log_sums

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        refuse_second_derivative()
        query, key, value, mask, _, _ = ctx.saved_tensors
        learnt_mask = mask if ctx.needs_input_grad[3] else None
        found = torch.ops.fxsum.attention_backward(
            grads[0], query, key, value, learnt_mask, **ctx.skipping
        )
        return (*found, None, None, None)[:6]


def _kernel_for(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    is_grouped: bool,
    allowed: tuple[bool, bool, bool],
) -> _torch.OpOverload | None:
    """Return the flash or the memory-efficient kernel, if one takes these on an A100 or later."""
    parts = query, key, value
    ranks = (3, 4) if _IS_2_14 else (4,)
    if query.dim() not in ranks or any(
        part.dim() != query.dim() or not part.numel() or part.shape[:-3] != query.shape[:-3]
        for part in parts
    ):
        return None
    heads, key_heads = query.shape[-3], key.shape[-3]
    is_grouped |= _IS_2_14 and key_heads == 1
    if key_heads != value.shape[-3] or not (is_grouped or key_heads == heads):
        return None
    strided = parts if mask is None or mask.dtype is torch.bool else (*parts, mask)
    if any(part.stride(-1) != 1 != part.shape[-1] for part in strided):
        return None
    widths, (flash, efficient, cudnn) = {part.shape[-1] for part in parts}, allowed
    if (flash or cudnn) and mask is None and query.dtype in _HALVES and len(widths) == 1:
        is_square = not is_causal or query.shape[-2] == key.shape[-2]
        if is_square and max(widths) <= _WIDEST_FLASH_HEAD:
            return _torch.FLASH_ATTENTION
    if any(width * query.element_size() % _ALIGNMENT for width in widths):
        return None
    if query.dtype not in (*_HALVES, torch.float32) or not (_IS_2_14 or key_heads == heads):
        return None
    return _torch.EFFICIENT_ATTENTION if efficient or cudnn else None


def _as_bias(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Make a mask what the memory-efficient kernel takes: additive, and with aligned rows."""
    bias = mask.to(query.dtype) if mask.dtype is torch.bool else mask
    if bias.dim() and any(step % _MASK_ALIGNMENT for step in bias.stride()[:-1]):
        keys = bias.shape[-1]
        bias = torch.constant_pad_nd(bias, (0, _MASK_ALIGNMENT - keys % _MASK_ALIGNMENT))[
            ..., :keys
        ]
    # The kernel gives a gradient for each sample and head, which autograd then adds up.
    return bias.expand(*query.shape[:-1], key.shape[-2]) if bias.requires_grad else bias


def attention(
    allowed: tuple[bool, bool, bool],
    ring: Group | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Stand in for `scaled_dot_product_attention`, given the fused kernels that are `allowed`.

    Under context parallelism, `ring` has the devices with the rest of the keys.
    """
    heads = [part.shape[-3] if part.dim() > 2 else 1 for part in (query, key)]
    if not enable_gqa and 1 not in heads and heads[0] != heads[1]:
        raise Mismatch(f"got {heads[0]} query heads and {heads[1]} key heads without enable_gqa")
    if not 0 <= dropout_p <= 1:
        raise Mismatch(f"needs a dropout_p from 0 to 1, and has {dropout_p}")
    share = 1.0
    if hasattr(attn_mask, "seq_len_kv"):  # torch's CausalBias, which is a flag and no tensor
        share = causal_share(query.shape[-2], key.shape[-2], vars(attn_mask).get("window"))
        attn_mask = None
    kernel = _kernel_for(query, key, value, attn_mask, is_causal, enable_gqa, allowed)
    if kernel is not None:
        bias = None if attn_mask is None else _as_bias(attn_mask, query, key)
        show_to_policies(torch.ops.fxsum.attention.default, kernel)
        if ring is not None:
            return RingAttention.apply(query, key, value, bias, bool(is_causal), ring)
        return _Attention.apply(query, key, value, bias, bool(is_causal), share)[0]
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = _additive(attn_mask, query.dtype)
    operands = query, key, value, attn_mask
    if not _torch.under_functorch():
        _attention_shape(None, *(getattr(part, "fx_layout", None) for part in operands))
    return _written_out(*operands, dropout_p, is_causal, scale)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=dtype))


def _written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """Attend in plain operators, in float32 at least, with the whole score matrix."""
    dtype = query.dtype
    wide = [part.float() if dtype in _HALVES else part for part in (query, key, value)]
    root = abs(query.shape[-1] ** -0.5 if scale is None else scale) ** 0.5
    query, key, value = wide[0] * root, wide[1], wide[2]
    if is_causal:
        mask = _additive(torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril(), dtype)
    if min(query.dim(), key.dim()) > 2 and 1 < key.shape[-3] < query.shape[-3]:
        group = query.shape[-3] // key.shape[-3]
        key, value = (part.repeat_interleave(group, -3) for part in (key, value))
    scores = query @ (key.transpose(-2, -1) * root)
    if mask is not None:
        scores = scores + mask if _torch.under_functorch() else scores.add_(mask)
    scores = _torch.safe_softmax(scores, -1)
    if dropout_p:
        scores = torch.native_dropout(scores, dropout_p, True)[0]
    _weights = scores.to(dtype)  # torch returns these too, and then drops them
    return (scores @ value).to(dtype)


def jagged_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Attend within each sequence of jagged tensors."""
    sequences = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = [attend(*(part[None] for part in parts), *args, **kwargs)[0] for parts in sequences]
    rows = torch.cat([output.transpose(0, 1) for output in outputs])
    return torch.nested.nested_tensor_from_jagged(rows, query.offsets()).transpose(1, 2)


def _share_of_blocks(known: Callable[[Tensor], Tensor | None], block_mask: Any) -> float:
    """Return the share of blocks that a `BlockMask`'s tuple keeps; 1 if its values are unknown."""
    partial_counts, indices, full_counts = block_mask[2:5]
    kept = 0
    for counts in partial_counts, full_counts:
        if counts is not None:
            if (values := known(counts)) is None:
                return 1.0
            with _torch.no_modes():
                kept += int(values.sum())
    return min(max(kept, 1) / max(indices.numel(), 1), 1.0)


def flex_attention(
    known: Callable[[Tensor], Tensor | None],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    *_: Any,
    **__: Any,
) -> Any:
    share = _share_of_blocks(known, block_mask)
    output, log_sums = _Attention.apply(query, key, value, None, False, share)
    return output, log_sums, log_sums.detach()
