"""What the backward pass of a training step starts from."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from fxsum import _torch
from fxsum._utils.trees import tensors_by_path
from fxsum._utils.units import format_shape
from fxsum.dag.roles import is_cache_path
from fxsum.errors import FxsumError, did_you_mean, named
from fxsum.fake.conversion import Converter
from fxsum.fake.tensor import Fake
from fxsum.fake.wrappers import is_traced_through

_NAMES_LISTED = 4


class RealLeaf(FxsumError):
    """A real tensor has got into the autograd graph of a trace."""


def named_outputs(result: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of a result by their paths, those inside a distribution too."""
    yield from ((path or "output", tensor) for path, tensor in tensors_by_path(result))
    for leaf in _torch.tree_leaves(result):
        if isinstance(leaf, Distribution):
            yield from named_outputs(vars(leaf))


def default_losses(result: Any) -> list[tuple[str, Tensor]]:
    """Return the output named `loss`; or each that has a gradient and that no other comes from."""
    found = {
        id(tensor): (path, tensor) for path, tensor in named_outputs(result) if tensor.requires_grad
    }
    own = getattr(result, "loss", None)
    if isinstance(own, Tensor) and own.requires_grad:
        return [("loss", own)]
    outputs = [(path, tensor) for path, tensor in named_outputs(result) if path == "loss"]
    if outputs and outputs[0][1].requires_grad:
        return outputs
    outputs = [(path, tensor) for path, tensor in found.values() if not is_cache_path(path)]
    outputs = outputs or list(found.values())
    if len(outputs) < 2:
        return outputs
    nodes = list(autograd_nodes(tensor for _, tensor in outputs))
    edges = {edge for node in nodes for edge in node.next_functions}
    leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return [
        (path, tensor)
        for path, tensor in outputs
        if (id(tensor) not in leaves if tensor.is_leaf else _edge(tensor) not in edges)
    ]


def _edge(tensor: Any) -> tuple[Any, int]:
    return tensor.grad_fn, tensor.output_nr


def _listed(names: list[str]) -> str:
    rest = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def described(losses: list[tuple[str, Tensor]]) -> str:
    """Say in words what the default loss is."""
    names = [path for path, _ in losses]
    if not names:
        return ""
    if names[1:]:
        return f"the sum of the outputs {_listed(names)}"
    output = "the output" if names == ["output"] else f"the output {names[0]}"
    return f"the sum of {output}" if losses[0][1].dim() else output


def output_named(result: Any, name: str) -> Any:
    outputs = dict(named_outputs(result))
    if name not in outputs:
        labels = " A transformers model returns its loss if it gets labels." * (name == "loss")
        raise FxsumError(
            named("loss", repr(name)) + f" names no output. They are {_listed(list(outputs))}."
            f"{did_you_mean(name, outputs) or labels}",
            option="loss",
            got=name,
        )
    return outputs[name]


def checked_loss(loss: Any) -> Tensor:
    """Return the loss that the user asked for, or raise an error if no step can start from it."""
    if not isinstance(loss, Tensor):
        problem = f"a {type(loss).__name__}. Return a tensor of one element"
    elif loss.numel() != 1:
        problem = f"no scalar, but {format_shape(loss.shape)}. Take its mean or its sum"
    elif not loss.requires_grad:
        problem = "a tensor with no gradient. Compute it from a trainable weight, with no detach()"
    else:
        return loss
    raise FxsumError("The loss that " + named("loss") + f" gives is {problem}.", option="loss")


def refuse_real_leaves(outputs: Any, converter: Converter) -> None:
    """Fail if a backward pass from the outputs would give one of the user's tensors a gradient.

    No mode sees a custom autograd function take a tensor, so a real one can get into the graph.
    """
    if not converter.adopted_trainable:
        return
    for node in autograd_nodes(tensor for _, tensor in named_outputs(outputs)):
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
