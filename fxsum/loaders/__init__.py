"""`build`: from a name or a file to a model without weights, and inputs for it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fxsum._utils.random_state import random_state_kept
from fxsum._utils.undo import applied
from fxsum.errors import FxsumError
from fxsum.loaders.inputs import choose_inputs
from fxsum.loaders.libraries import check_layer_counts, quiet
from fxsum.loaders.names import model_named
from fxsum.loaders.request import Request
from fxsum.model.inputs import Arguments
from fxsum.pipeline import labelled

__all__ = ["Built", "build"]


class Built(NamedTuple):
    """A model and one call of it, for `fxsum.analyze(model, args=args, kwargs=kwargs)`."""

    model: Any  # a module, or the plain function that was named
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def build(
    name: str | os.PathLike[str],
    *,
    batch: int | None = None,
    seq: int | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    infer_inputs: bool = True,
    train: bool = False,
    config: Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
    unpickle: bool = False,
) -> Built:
    """Build a model without its weights, and work out inputs for it.

    `name` is "torchvision:resnet50", "timm:convnext_tiny", "hf:openai-community/gpt2",
    "transformers:llama", "diffusers:UNet2DModel", "models.py:Net", "package.module:Net", or the
    path of a folder, a config.json, a .pt2 or a .safetensors file.

    - `batch`, `seq`: the batch size and the number of tokens.
    - `args`, `kwargs`: inputs of your own. Each replaces the one that would have been worked out.
    - `infer_inputs=False`: add no input to those.
    - `train=True`: add the labels that transformers' Trainer would pass.
    - `config`: constructor arguments, or values that override the config's. A dotted key such as
      "text_config.num_hidden_layers" reaches into a nested config.
    - `trust_remote_code`: run the Python code that a repository or a model's folder brings.
    - `unpickle`: open a pickled file, which can run any code.
    """
    if not isinstance(name, str | os.PathLike):
        raise FxsumError(
            f"build takes a name or a path, such as 'timm:resnet18', not a {type(name).__name__}. "
            "Pass a model that is already built to fxsum.analyze."
        )
    request = Request(
        name=os.fspath(name),
        batch=batch,
        seq=seq,
        args=args,
        kwargs={} if kwargs is None else kwargs,
        infer_inputs=infer_inputs,
        config={} if config is None else config,
        trust_remote_code=trust_remote_code,
        unpickle=unpickle,
    )
    built = with_inputs(model_of(request), request, train)
    for caution in request.cautions:
        warnings.warn(caution, stacklevel=2)
    return built


def model_of(request: Request) -> Any:
    """Build the model that a request names."""
    check_layer_counts(request.config, "config=")
    with quiet(), applied(random_state_kept):
        return model_named(request)


def with_inputs(model: Any, request: Request, train: bool = False) -> Built:
    """Work out the inputs that a request asks for."""
    with quiet(), applied(random_state_kept):
        arguments = Arguments(*choose_inputs(model, request))
        if train and (arguments.args or arguments.kwargs):
            arguments = labelled(model, arguments)
    return Built(model, arguments.args, arguments.kwargs)
