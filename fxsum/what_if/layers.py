"""Finds the layers that LoRA adapts, quantisation packs and tensor parallelism splits."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from fxsum import _torch
from fxsum.fake.tensor import Fake


class Layer(NamedTuple):
    """A module of the model itself, under the name that it has without peft's wrappers."""

    name: str
    module: nn.Module
    outer: nn.Module  # what the model calls: the module, or an adapter's wrapper around it


def own_layers(root: nn.Module) -> Iterator[Layer]:
    """Yield a model's modules, the parents first, and none of an adapter's."""
    pending, seen = [Layer("", root, root)], set()
    while pending:
        name, module, outer = pending.pop()
        children = vars(module)[_torch.CHILDREN]
        if module in seen:
            continue
        seen.add(module)
        if "base_layer" in children:
            pending.append(Layer(name, children["base_layer"], outer))
        elif "original_module" in children:
            pending.append(Layer(name, children["original_module"], children["original_module"]))
        else:
            yield Layer(name, module, outer)
            pending += [
                Layer(f"{name}.{key}".lstrip("."), child, child)
                for key, child in reversed(children.items())
                if child is not None and not (key == "prompt_encoder" and "base_model" in children)
            ]


def is_pretrained(module: nn.Module) -> bool:
    """Whether it is a model of transformers."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def pretrained_models(module: nn.Module) -> list[Any]:
    """List the outermost models of transformers in a module."""
    if is_pretrained(module):
        return [module]
    return [found for child in module.children() for found in pretrained_models(child)]


def features_of(module: Any) -> tuple[int, int] | None:
    """Return a linear layer's input and output features; None for any other module."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    weight = vars(module)[_torch.PARAMETERS].get("weight")
    # GPT-2's layers keep their weight transposed, and state their output features as `nf`.
    if isinstance(weight, Fake) and weight.shape[1:] == (vars(module).get("nf"),):
        return weight.shape[0], weight.shape[1]
    return None


def output_heads(root: nn.Module) -> set[nn.Module]:
    """Return the layers that language models name as their output embeddings."""
    askable: list[Any] = [
        module for module in root.modules() if hasattr(type(module), "get_output_embeddings")
    ]
    heads = (module.get_output_embeddings() for module in askable)
    return {inner for head in heads if isinstance(head, nn.Module) for inner in head.modules()}


def expert_weights(module: nn.Module) -> Iterator[tuple[str, Fake]]:
    """Yield a module's parameters that hold a matrix for each of its `num_experts`."""
    count = vars(module).get("num_experts")
    for name, weight in vars(module)[_torch.PARAMETERS].items() if count else ():
        if isinstance(weight, Fake) and weight.dim() == 3 and weight.shape[0] == count:
            yield name, weight


def has_inputs_first(experts: nn.Module) -> bool:
    """Whether stacked experts keep each matrix as inputs by outputs, unlike `nn.Linear`."""
    stated = getattr(experts, "is_transposed", None)
    if stated is not None:
        return bool(stated)
    weights = [weight for _, weight in expert_weights(experts)]
    return bool(weights[0].shape[2] != weights[-1].shape[1])
