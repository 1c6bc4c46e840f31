"""Attention under context parallelism: a device's queries meet each device's keys in turn."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxsum.plans.mesh import Group
from fxsum.what_if.parallel.collectives import send


def _whole_bytes(group: Group, key: Tensor, value: Tensor) -> int:
    return group.devices * (key.numel() + value.numel()) * key.element_size()


class RingAttention(torch.autograd.Function):
    """Tokens are dealt out so that a causal mask leaves each turn half its work.

    Only the device's own keys and values are saved, and the others' pass by again for backward.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *operands, ctx.is_causal, ctx.group = arguments
        send(ctx.group, "all_gather", _whole_bytes(ctx.group, *operands[1:3]))
        for _ in range(ctx.group.devices):
            output, log_sums = torch.ops.fxsum.attention(*operands, is_causal=ctx.is_causal)
        ctx.save_for_backward(*operands, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        query, key, value, mask, _, _ = ctx.saved_tensors
        operands = grads[0], query, key, value, mask if ctx.needs_input_grad[3] else None
        for kind in "all_gather", "reduce_scatter":
            send(ctx.group, kind, _whole_bytes(ctx.group, key, value))
        for _ in range(ctx.group.devices):
            found = torch.ops.fxsum.attention_backward(*operands, is_causal=ctx.is_causal)
        return (*found, None, None, None)[:6]
