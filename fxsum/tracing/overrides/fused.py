"""Recurrent layers, RMS norm and dropout as CUDA runs them, each in one operator.

Fake tensors say that they are on the CPU, where these take several and keep other tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxsum import _torch
from fxsum.errors import FxsumError
from fxsum.fake.layout import Layout
from fxsum.fake.operators import define, implement
from fxsum.shape_prop.shapes import Mismatch, New, like, shape_rule

define(
    "recurrent(Tensor input, Tensor[] states, Tensor[] weights, int width, int kept) -> Tensor[]"
)
define(
    "recurrent_backward(Tensor input, Tensor[] states, Tensor[] weights, bool[] wanted,"
    " int directions) -> Tensor[]"
)
define("rms_norm(Tensor input, int dims, Tensor? weight, float? eps) -> (Tensor, Tensor)")
define("rms_norm_backward(Tensor grad, Tensor input, Tensor? weight) -> Tensor[]")


class SecondDerivative(FxsumError):
    """A gradient was to be differentiated again, which only the written-out forms allow."""


class _Policy(NamedTuple):
    plain: Callable[..., Any]
    operators: dict[_torch.OpOverload, _torch.OpOverload]

    def __call__(self, context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        return self.plain(context, self.operators.get(op, op), *args, **kwargs)


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise SecondDerivative("a second derivative passes through a fused kernel.")


def show_to_policies(ours: _torch.OpOverload, cudas: _torch.OpOverload) -> None:
    """Let the policy of a selective checkpoint take an operator of fxsum's for CUDA's."""
    for mode in _torch.selective_checkpoints():
        if not isinstance(mode.policy_fn, _Policy):
            mode.policy_fn = _Policy(mode.policy_fn, {})
        mode.policy_fn.operators[ours] = cudas


def dropout(plain: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Stand in for `dropout`. CUDA's keeps a mask of bytes, unless it works in place."""
    given = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | kwargs
    tensor, rate = given["input"], given.get("p", 0.5)
    is_active = given.get("training", given.get("train", True)) and 0 < rate < 1
    if is_active and not given.get("inplace") and tensor.is_floating_point() and tensor.numel():
        return torch.native_dropout(tensor, rate, True)[0]
    return plain(*args, **kwargs)


@shape_rule("fxsum::rms_norm")
def _rms_norm_shape(op: Any, data: Layout, dims: int, weight: Any, eps: Any) -> Any:
    scales = New((*data.shape[:-dims], *[1] * dims), torch.promote_types(data.dtype, torch.float32))
    return New(data.shape, data.dtype), scales


@shape_rule("fxsum::rms_norm_backward")
def _rms_norm_backward_shape(op: Any, grad: Layout, *operands: Layout | None) -> Any:
    return [like(operand) for operand in operands if operand is not None]


def _rms_norm_values(data: Tensor, dims: int, weight: Tensor | None, eps: Any) -> Any:
    scales = data.to(torch.promote_types(data.dtype, torch.float32)).square()
    scales = scales.mean(tuple(range(-dims, 0)), keepdim=True).rsqrt()
    return torch.rms_norm(data, data.shape[-dims:], weight, eps), scales


implement("rms_norm", _rms_norm_values)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, dims: int, weight: Tensor | None, eps: Any) -> Any:
        output, scales = torch.ops.fxsum.rms_norm(data.contiguous(), dims, weight, eps)
        ctx.save_for_backward(data, weight, scales)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        refuse_second_derivative()
        data, weight, _ = ctx.saved_tensors
        learnt = weight if ctx.needs_input_grad[2] else None
        found = (*torch.ops.fxsum.rms_norm_backward(grads[0], data, learnt), None)
        return found[0], None, found[1], None


def rms_norm(
    plain: Callable[..., Tensor],
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    """Stand in for `rms_norm`. CUDA's kernel takes a weight of the input's own dtype."""
    shape = tuple(normalized_shape)
    fits = shape and input.shape[-len(shape) :] == shape and input.is_floating_point()
    if fits and (weight is None or (weight.shape, weight.dtype) == (shape, input.dtype)):
        show_to_policies(torch.ops.fxsum.rms_norm.default, _torch.FUSED_RMS_NORM)
        return _RmsNorm.apply(input, len(shape), weight, eps)
    return plain(input, normalized_shape, weight, eps)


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
        refuse_second_derivative()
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
