"""The collectives around the layers that tensor parallelism has split."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fxsum.fake.tensor import Fake, alias_of
from fxsum.what_if.parallel.collectives import Group
from fxsum.what_if.parallel.styles import Style


class _Exchange(torch.autograd.Function):
    """A collective in one direction, with what mirrors it in the other."""

    @staticmethod
    def forward(ctx: Any, x: Any, group: Group, way: str, width: int) -> Any:
        ctx.group, ctx.way, ctx.shape = group, way, x.shape
        if way == "shared":
            return alias_of(x) if isinstance(x, Fake) else x
        if way == "split":
            return x[..., :width].clone()
        kind = "all_reduce" if way == "sum" else "all_gather"
        return group.exchange(kind, x, (*x.shape[:-1], width))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (grad,) = grads
        if ctx.way == "gather":
            grad = grad[..., : ctx.shape[-1]].contiguous()
        elif ctx.way != "sum":
            kind = "all_reduce" if ctx.way == "shared" else "all_gather"
            grad = ctx.group.exchange(kind, grad, ctx.shape)
        return grad, None, None, None


class Split(NamedTuple):
    """A module under a plan, with the widths that its input is split to and its output gathered."""

    module: nn.Module
    style: Style
    inputs: int = 0
    outputs: int = 0
    rows: int = 0  # of an embedding's table, if those are split


def _communicating(
    split: Split, group: Group, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    style = split.style
    x, *rest = args or (kwargs.pop(next(iter(kwargs))),)
    if split.rows:
        x = x.clamp(max=split.rows - 1)
    elif style.before == "split" or (style.before and x.requires_grad):
        x = _Exchange.apply(x, group, style.before, split.inputs)
    result = plain(x, *rest, **kwargs)
    if not style.after:
        return result
    y, *others = result if type(result) is tuple else (result,)
    y = _Exchange.apply(
        y, group, style.after, split.outputs if style.after == "gather" else y.shape[-1]
    )
    return (y, *others) if type(result) is tuple else y


def add_collectives(splits: list[Split], group: Group) -> None:
    """Make the split modules exchange their inputs and outputs."""
    for split in splits:
        if split.style.before or split.style.after:
            vars(split.module)["forward"] = partial(
                _communicating, split, group, split.module.forward
            )
