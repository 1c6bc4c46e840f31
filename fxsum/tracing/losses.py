"""What the backward pass of a training step starts from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from fxsum import _torch
from fxsum.tracing.inputs import tensors_by_path


def _candidates(result: Any) -> Iterator[Tensor]:
    own = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    if isinstance(own, Tensor):
        yield own
    yield from (tensor for _, tensor in tensors_by_path(result))
    for leaf in _torch.tree_leaves(result):
        if isinstance(leaf, Distribution):
            yield from _candidates(vars(leaf))


def loss_of(result: Any) -> Tensor | None:
    """The model's own `loss`, or else its first output that has a gradient."""
    return next((each for each in _candidates(result) if each.requires_grad), None)
