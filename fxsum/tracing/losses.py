"""What the backward pass of a training step starts from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from fxsum import _torch
from fxsum._utils.trees import tensors_by_path
from fxsum.errors import FxsumError
from fxsum.fake.conversion import Converter
from fxsum.fake.tensor import Fake
from fxsum.fake.wrappers import is_traced_through


class RealLeaf(FxsumError):
    """A real tensor has got into the autograd graph of a trace."""


def candidates(result: Any) -> Iterator[Tensor]:
    own = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", None)
    if isinstance(own, Tensor):
        yield own
    yield from (tensor for _, tensor in tensors_by_path(result))
    for leaf in _torch.tree_leaves(result):
        if isinstance(leaf, Distribution):
            yield from candidates(vars(leaf))


def loss_of(result: Any) -> Tensor | None:
    """Return the model's own `loss`, or else its first output that has a gradient."""
    return next((tensor for tensor in candidates(result) if tensor.requires_grad), None)


def refuse_real_leaves(outputs: Any, converter: Converter) -> None:
    """Fail if a backward pass from the outputs would give one of the user's tensors a gradient.

    No mode sees a custom autograd function take a tensor, so a real one can get into the graph.
    """
    if not converter.adopted_trainable:
        return
    for node in autograd_nodes(candidates(outputs)):
        if hasattr(node, "variable") and not (
            isinstance(node.variable, Fake) or is_traced_through(node.variable)
        ):
            raise RealLeaf(
                "a custom autograd function takes a trainable tensor from outside the model, "
                "whose gradient must stay as it is. Register it as a parameter."
            )


def autograd_nodes(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Yield each autograd node behind some tensors, once."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            yield node
