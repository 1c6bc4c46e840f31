"""Files that only pickle can open."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxsum import _torch
from fxsum.errors import FxsumError
from fxsum.loaders.files.checkpoint import checkpoint_of
from fxsum.loaders.files.shards import gathered
from fxsum.loaders.libraries import failing_as
from fxsum.loaders.request import Request, typed

PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "module")


def pickled_model(shards: list[Path], request: Request) -> Any:
    """A whole model that `torch.save` wrote, or the weights of a state dict."""
    if not request.unpickle:
        raise FxsumError(
            f"{shards[0]} is a pickle, and opening one can run any code. If you trust the file, "
            "pass "
            + typed("unpickle=True")
            + "; or name the model's code, config.json or .safetensors file."
        )
    request.refuse_config("is already built")
    if shards[1:] or not shards[0].is_file():
        return checkpoint_of(gathered(shards, lambda path: _weights(path, _contents(path))))
    found = _contents(shards[0])
    return found if isinstance(found, nn.Module) else checkpoint_of(_weights(shards[0], found))


def _contents(path: Path) -> Any:
    """Load a file with its tensors on meta, and take the model or its weights from a checkpoint."""
    with failing_as(f"{path} cannot be unpickled"):
        # The format from before torch 1.6 is read whole anyway, and would lose its ties on meta.
        device = "meta" if zipfile.is_zipfile(path) else "cpu"
        found = torch.load(path, map_location=device, weights_only=False)
    while isinstance(found, Mapping) and (keys := [key for key in _USUAL_KEYS if key in found]):
        if isinstance(found[keys[0]], torch.Tensor):
            break
        found = found[keys[0]]
    return found


def _weights(path: Path, found: Any) -> dict[str, torch.Tensor]:
    """Return a state dict's tensors, with one object for those that are the same elements."""
    entries = found.items() if isinstance(found, Mapping) else ()
    tensors = {str(name): saved for name, saved in entries if isinstance(saved, torch.Tensor)}
    if not tensors:
        raise FxsumError(f"{path} holds a {type(found).__name__}, not a model or a state dict.")
    first: dict[object, torch.Tensor] = {}
    return {name: first.setdefault(_place(tensor), tensor) for name, tensor in tensors.items()}


def _place(tensor: torch.Tensor) -> object:
    if tensor.layout is not torch.strided or not tensor.numel():
        return id(tensor)
    return _torch.place_in_file(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
