"""The collectives around the layers that tensor parallelism has split."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxsum.fake.tensor import Fake, alias_of
from fxsum.plans.mesh import Group
from fxsum.what_if.parallel.collectives import exchange
from fxsum.what_if.parallel.styles import Style

# For each way, what it does in the forward pass and what mirrors that in the backward pass.
_WAYS = {
    "shared": ("alias", "all_reduce"),
    "sum": ("all_reduce", "alias"),
    "split": ("slice", "all_gather"),
    "gather": ("all_gather", "slice"),
    "gather and share": ("all_gather", "reduce_scatter"),
    "sum and split": ("reduce_scatter", "all_gather"),
}


def _moved(x: Any, group: Group, how: str, shape: tuple[int, ...]) -> Any:
    if how == "alias":
        return alias_of(x) if isinstance(x, Fake) else x
    if how == "slice":
        return x[tuple(map(slice, shape))].clone()
    return exchange(group, how, x, shape)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, group: Group, way: str, shape: tuple[int, ...]) -> Any:
        ctx.backwards = group, _WAYS[way][1], tuple(x.shape)
        return _moved(x, group, _WAYS[way][0], shape)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (grad,), (group, how, shape) = grads, ctx.backwards
        return grad if how == "alias" else _moved(grad, group, how, shape), None, None, None


def exchanged(x: Tensor, group: Group, way: str, dim: int = -1, size: int | None = None) -> Tensor:
    """Exchange a tensor in one of `_WAYS`, after which one dimension has another size."""
    shape = list(x.shape)
    shape[dim] = size or shape[dim]
    result: Tensor = _Exchange.apply(x, group, way, tuple(shape))
    return result


class Split(NamedTuple):
    """A module under a plan, with the widths that its input is split to and its output gathered."""

    module: nn.Module
    style: Style
    inputs: int = 0
    outputs: int = 0
    rows: int = 0  # of an embedding's table, if those are split


class Exchanges:
    """Makes the split modules exchange their inputs and outputs."""

    def __init__(self, splits: list[Split], group: Group) -> None:
        self.group = group
        self.styles = {split.module: split.style for split in splits}
        self._is_in_a_region = False
        for split in splits:
            if split.style.before or split.style.after:
                vars(split.module)["forward"] = partial(self._run, split, split.module.forward)

    @contextmanager
    def region(self) -> Iterator[None]:
        """Inside, no layer shares its input or sums its output, as the caller does that once."""
        before, self._is_in_a_region = self._is_in_a_region, True
        try:
            yield
        finally:
            self._is_in_a_region = before

    def _run(self, split: Split, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, after = split.style.before, split.style.after
        x, *rest = args or (kwargs.pop(next(iter(kwargs))),)
        if split.rows:
            x = x.clamp(max=split.rows - 1)
        elif before == "split":
            x = exchanged(x, self.group, before, size=split.inputs)
        elif before and x.requires_grad and not self._is_in_a_region:
            x = exchanged(x, self.group, before)
        result = plain(x, *rest, **kwargs)
        if not after or (after == "sum" and self._is_in_a_region):
            return result
        y, *others = result if type(result) is tuple else (result,)
        y = exchanged(y, self.group, after, size=split.outputs if after == "gather" else None)
        return (y, *others) if type(result) is tuple else y
