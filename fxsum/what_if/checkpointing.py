"""Activation checkpointing of each repeated block, whole or selective."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from fxsum.errors import FxsumError, named
from fxsum.fake.operators import traits_of
from fxsum.model.blocks import repeated_blocks

# The methods by which models of transformers, timm and diffusers turn their own on.
_SWITCHES = (
    "activation_checkpointing_enable",
    "gradient_checkpointing_enable",
    "set_grad_checkpointing",
    "enable_gradient_checkpointing",
)
# What torchtitan keeps, in torchtitan/distributed/activation_checkpoint.py.
_KEPT = frozenset(
    """
    mm addmm bmm _scaled_mm convolution upsample_bilinear2d attention
    _scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention
    reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single
    """.split()
)

_Switch = Callable[[Any], bool]  # tries a module's own switch, and tells whether it has one


def _switch_on(module: Any) -> bool:
    switch = next((name for name in _SWITCHES if hasattr(type(module), name)), None)
    if switch is not None:
        getattr(module, switch)()
    return switch is not None


def _selective_contexts() -> Any:
    """Make the contexts of one block's call, which keep `_KEPT` but for every second `mm`."""
    products = Counter[bool]()

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        name = traits_of(op).name.partition("::")[2]
        is_kept = name in _KEPT
        if name == "mm":
            products[context.is_recompute] += 1
            is_kept = products[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    # An activation that works in place changes a kept result, and no value is read here.
    return create_selective_checkpoint_contexts(policy, allow_cache_entry_mutation=True)


_SELECTIVE: dict[str, Any] = {"use_reentrant": False, "context_fn": _selective_contexts}


def _switch_to_selective(module: Any) -> bool:
    """Give the policy to transformers' switch, which also turns the cache off. Turn others off."""
    kind = type(module)
    if hasattr(kind, "gradient_checkpointing_enable"):
        module.gradient_checkpointing_enable(gradient_checkpointing_kwargs=_SELECTIVE)
        return True
    if hasattr(kind, "set_grad_checkpointing"):
        module.set_grad_checkpointing(False)
    elif hasattr(kind, "disable_gradient_checkpointing"):
        module.disable_gradient_checkpointing()
    return False


def _switched(module: nn.Module, switch: _Switch) -> list[nn.Module]:
    """Use the switches of the outermost modules that have one, and return those modules."""
    try:
        if switch(module):
            return [module]
    except (ValueError, AssertionError, NotImplementedError):  # this architecture has none
        return []
    return [found for child in module.children() for found in _switched(child, switch)]


def _checkpoint(root: nn.Module, switch: _Switch, **how: Any) -> None:
    switched = {inner for module in _switched(root, switch) for inner in module.modules()}
    blocks = [] if root in switched else repeated_blocks(root)
    if not blocks and not switched:
        raise FxsumError(
            named("checkpointing") + " needs repeated blocks in a ModuleList or a Sequential, and "
            "this model has none. Call torch.utils.checkpoint in its forward instead.",
            option="checkpointing",
        )
    for block in blocks:
        if switched.isdisjoint(block.modules()):
            vars(block)["forward"] = partial(checkpoint, block.forward, **how)


def checkpoint_blocks(root: nn.Module) -> None:
    """Make each block run again in the backward pass, in place of saving its activations."""
    _checkpoint(root, _switch_on, use_reentrant=False)


def checkpoint_selectively(root: nn.Module) -> None:
    """Make each block keep only its costly results, and recompute the rest."""
    _checkpoint(root, _switch_to_selective, **_SELECTIVE)
