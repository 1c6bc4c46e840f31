"""A tree of modules made from the names of a file's tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from fxsum.errors import FxsumError
from fxsum.loaders.headers import Entry
from fxsum.what_if.quantisation import STORED_AS

# A state dict does not say which entries are buffers. These are, in every model that has them.
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked", "position_ids", "inv_freq")


class Checkpoint(nn.Module):
    """Weights without the code that uses them."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise FxsumError("A file of weights has no code to run. Leave the inputs out.")


def free_name(owner: nn.Module, name: str) -> str:
    """A name in a file may be empty or taken, as "training" and "forward" are."""
    while not name or (hasattr(owner, name) and name not in dict(owner.named_children())):
        name += "_"
    return name


def module_at(root: nn.Module, path: str, make: Callable[[str], nn.Module]) -> nn.Module:
    """The submodule with a qualified name. Missing ones on the way are made from theirs."""
    parts = path.split(".") if path else []
    for depth, part in enumerate(parts, 1):
        name = free_name(root, part)
        if not hasattr(root, name):
            root.add_module(name, make(".".join(parts[:depth])))
        root = getattr(root, name)
    return root


def _in_number_order(name: str) -> str:
    """Headers are sorted as text, which puts layer 10 before layer 2."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def checkpoint_of_entries(entries: Mapping[str, Entry]) -> Checkpoint:
    """Make the modules for the tensors that a header describes."""
    tensors = {
        name: torch.empty(entries[name].shape, dtype=entries[name].dtype, device="meta")
        for name in sorted(entries, key=_in_number_order)
    }
    formats = {
        name: (entry.format, entry.nbytes) for name, entry in entries.items() if entry.format
    }
    root = checkpoint_of(tensors)
    vars(root)[STORED_AS] = formats
    return root


def checkpoint_of(tensors: Mapping[str, torch.Tensor]) -> Checkpoint:
    """Make the modules for meta tensors. Tensors that are one object stay tied."""
    parameters: dict[int, nn.Parameter] = {}
    root = Checkpoint()
    # Every module first: "a" may name a tensor while "a.b" names another.
    owners = [module_at(root, name.rpartition(".")[0], lambda _: nn.Module()) for name in tensors]
    for owner, (name, tensor) in zip(owners, tensors.items(), strict=True):
        leaf = name.rpartition(".")[2]
        while not leaf or hasattr(owner, leaf):
            leaf += "_"
        if leaf in _BUFFERS:
            owner.register_buffer(leaf, tensor)
        else:
            parameter = nn.Parameter(tensor, tensor.is_floating_point())
            owner.register_parameter(leaf, parameters.setdefault(id(tensor), parameter))
    return root
