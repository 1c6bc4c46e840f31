"""Attention and recurrent layers as single operators of fxsum's own.

Which kernel torch picks for these depends on the device and on its flags, and the slow ones hold
a whole score matrix or loop over time. No number may depend on that choice.
"""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.units import format_shape
from fxsum.errors import FxsumError
from fxsum.fake.layout import Layout
from fxsum.shape_prop.shapes import Mismatch, New, broadcast, like, shape_rule

_library = torch.library.Library("fxsum", "FRAGMENT")
for _schema in (
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask) -> (Tensor, Tensor)",
    "attention_backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? mask)"
    " -> Tensor[]",
    "recurrent(Tensor input, Tensor[] states, Tensor[] weights, int width, int kept) -> Tensor[]",
    "recurrent_backward(Tensor input, Tensor[] states, Tensor[] weights, bool[] wanted,"
    " int directions) -> Tensor[]",
):
    if not hasattr(torch.ops.fxsum, _schema.partition("(")[0]):
        _library.define(_schema)


@shape_rule("fxsum::attention")
def _attention_shape(op: Any, query: Layout, key: Layout, value: Layout, mask: Any) -> Any:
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
    # The fused kernels lay the output out as the query is.
    order = like(query).order if len(rows) == len(query.shape) - 1 else None
    log_sums = New(rows, torch.promote_types(query.dtype, torch.float32))
    return New((*rows, value.shape[-1]), query.dtype, order), log_sums


@shape_rule("fxsum::attention_backward")
def _attention_backward_shape(op: Any, grad: Layout, *operands: Layout | None) -> Any:
    return [like(operand) for operand in operands if operand is not None]


class SecondDerivative(FxsumError):
    """A gradient was to be differentiated again, which only the written-out forms allow."""


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise SecondDerivative("a second derivative passes through a fused kernel.")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Any:
        output, log_sums = torch.ops.fxsum.attention(*operands)
        ctx.save_for_backward(*operands, output, log_sums)
        ctx.mark_non_differentiable(log_sums)
        ctx.set_materialize_grads(False)
        return output, log_sums

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        _refuse_second_derivative()
        query, key, value, mask, _, _ = ctx.saved_tensors
        learnt_mask = mask if ctx.needs_input_grad[3] else None
        found = torch.ops.fxsum.attention_backward(grads[0], query, key, value, learnt_mask)
        return (*found, None)[:4]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    heads = [part.shape[-3] if part.dim() > 2 else 1 for part in (query, key)]
    if not enable_gqa and 1 not in heads and heads[0] != heads[1]:
        raise Mismatch(f"got {heads[0]} query heads and {heads[1]} key heads without enable_gqa")
    if not 0 <= dropout_p <= 1:
        raise Mismatch(f"needs a dropout_p from 0 to 1, and has {dropout_p}")
    if hasattr(attn_mask, "seq_len_kv"):  # torch's CausalBias, which is a flag and no tensor
        attn_mask = None
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        # The fused kernels take an additive mask, so a real call makes this copy too.
        attn_mask = attn_mask.to(query.dtype)
    return _Attention.apply(query, key, value, attn_mask)[0]


def written_out_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Attention in plain operators, which holds the whole score matrix."""
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = attn_mask.to(query.dtype)  # torch makes it additive
    return _torch.math_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)


def jagged_attention(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """Attend within each sequence of jagged tensors."""
    sequences = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = [attend(*(part[None] for part in parts), *args, **kwargs)[0] for parts in sequences]
    rows = torch.cat([output.transpose(0, 1) for output in outputs])
    return torch.nested.nested_tensor_from_jagged(rows, query.offsets()).transpose(1, 2)


def flex_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    output, log_sums = _Attention.apply(query, key, value, None)
    return output, log_sums, log_sums.detach()


@shape_rule("fxsum::recurrent")
def _recurrent_shape(
    op: Any, data: Layout, states: list[Layout], weights: list[Layout], width: int, kept: int
) -> Any:
    if data.shape[-1] != weights[0].shape[1] or data.dtype is not weights[0].dtype:
        expected = f"{weights[0].shape[1]} features of {weights[0].info.dtype}"
        raise Mismatch(f"expects {expected} and got {data}")
    finals = [New(state.shape, state.dtype) for state in states]
    return [New((*data.shape[:-1], width), data.dtype), *finals, New([kept], data.dtype)]


@shape_rule("fxsum::recurrent_backward")
def _recurrent_backward_shape(
    op: Any, data: Layout, states: Any, weights: Any, wanted: Any, directions: int
) -> Any:
    operands = zip([data, *states, *weights], wanted, strict=True)
    return [like(tensor) for tensor, is_wanted in operands if is_wanted]


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state_count: int, width: int, kept: int, data: Tensor, *rest: Any) -> Any:
        states, weights = list(rest[:state_count]), list(rest[state_count:])
        *outputs, workspace = torch.ops.fxsum.recurrent(data, states, weights, width, kept)
        ctx.state_count, ctx.directions = state_count, width // states[0].shape[-1]
        ctx.save_for_backward(workspace, data, *rest)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        _refuse_second_derivative()
        _, data, *rest = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[3:])
        states, weights = rest[: ctx.state_count], rest[ctx.state_count :]
        found = iter(
            torch.ops.fxsum.recurrent_backward(data, states, weights, wanted, ctx.directions)
        )
        return None, None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


# Vectors of the hidden size that one step of a layer keeps for the backward pass, by its gates.
_KEPT_FOR_BACKWARD = {1: 1, 3: 7, 4: 7}


def recurrent(data: Tensor, *args: Any) -> Any:
    """Stand in for `torch.lstm`, `gru`, `rnn_tanh` and `rnn_relu`, on padded or packed input."""
    is_packed = isinstance(args[0], Tensor) and not args[0].is_floating_point()
    state, weights, _, layers, _, _, bidirectional, *rest = args[is_packed:]
    batch_first = bool(rest and rest[0])
    states = list(state) if isinstance(state, list | tuple) else [state]
    directions, hidden = 1 + bool(bidirectional), states[-1].shape[-1]
    steps, gates = prod(data.shape[:-1]), weights[0].shape[0] // hidden
    width = directions * states[0].shape[-1]
    if torch.is_grad_enabled() and any(
        tensor.requires_grad for tensor in (data, *states, *weights)
    ):
        kept = layers * directions * hidden * _KEPT_FOR_BACKWARD[gates] + (layers - 1) * width
    else:
        # The steps before they are stacked, and the layer below.
        kept = directions * hidden + (width if layers > 1 else 0)
    # Meanwhile: one direction's gates for all steps, and both directions before they are joined.
    _scratch = data.new_empty(steps * hidden * (gates + 2 * (directions - 1)))
    # The kernels work with time first, and the result's strides show it.
    sequence = data.transpose(0, 1) if batch_first else data
    output, *finals = _Recurrent.apply(
        len(states), width, steps * kept, sequence, *states, *weights
    )
    return (output.transpose(0, 1) if batch_first else output, *finals)
