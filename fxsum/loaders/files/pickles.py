"""Files that only pickle can open."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxsum.errors import FxsumError
from fxsum.loaders.files.checkpoint import checkpoint_of
from fxsum.loaders.libraries import failing_as
from fxsum.loaders.request import UNPICKLE, Request

PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "module")


def pickled_model(path: Path, request: Request) -> Any:
    """A whole model that `torch.save` wrote, or the weights of a state dict."""
    if not request.unpickle:
        raise FxsumError(
            f"{path} is a pickle, and opening one can run any code. If you trust the file, pass "
            + UNPICKLE
            + "; or name the model's code, config.json or .safetensors file."
        )
    request.refuse_config("is already built")
    with failing_as(f"{path} cannot be unpickled"):
        found = torch.load(path, map_location="meta", weights_only=False)
    while isinstance(found, Mapping) and (keys := [key for key in _USUAL_KEYS if key in found]):
        if isinstance(found[keys[0]], torch.Tensor):
            break
        found = found[keys[0]]
    if isinstance(found, nn.Module):
        return found
    entries = found.items() if isinstance(found, Mapping) else ()
    tensors = {str(name): saved for name, saved in entries if isinstance(saved, torch.Tensor)}
    if not tensors:
        raise FxsumError(f"{path} holds a {type(found).__name__}, not a model or a state dict.")
    return checkpoint_of(tensors)
