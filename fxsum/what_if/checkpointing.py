"""Activation checkpointing of each repeated block."""

from __future__ import annotations

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from fxsum.errors import FxsumError, named
from fxsum.model.blocks import repeated_blocks

# The methods by which models of transformers, timm and diffusers turn their own on.
_SWITCHES = (
    "activation_checkpointing_enable",
    "gradient_checkpointing_enable",
    "set_grad_checkpointing",
    "enable_gradient_checkpointing",
)


def _switched_on(module: nn.Module) -> list[nn.Module]:
    """Use the switches of the outermost modules that have one, and return those modules."""
    switch = next((name for name in _SWITCHES if hasattr(type(module), name)), None)
    if switch is not None:
        try:
            getattr(module, switch)()
        except (ValueError, AssertionError, NotImplementedError):  # this architecture has none
            return []
        return [module]
    return [found for child in module.children() for found in _switched_on(child)]


def checkpoint_blocks(root: nn.Module) -> None:
    """Make each block run again in the backward pass, in place of saving its activations."""
    switched = {inner for module in _switched_on(root) for inner in module.modules()}
    blocks = [] if root in switched else repeated_blocks(root)
    if not blocks and not switched:
        raise FxsumError(
            named("checkpointing") + " needs repeated blocks in a ModuleList or a Sequential, and "
            "this model has none. Call torch.utils.checkpoint in its forward instead.",
            option="checkpointing",
        )
    for block in blocks:
        if switched.isdisjoint(block.modules()):
            vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)
