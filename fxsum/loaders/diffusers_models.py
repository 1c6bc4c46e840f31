"""Models of diffusers, by class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fxsum._utils.signatures import named_parameters
from fxsum.errors import FxsumError, did_you_mean
from fxsum.loaders.libraries import check_keys, construct, failing_as, require
from fxsum.loaders.request import Request, typed


def diffusers_model(name: str, request: Request, saved: Mapping[str, Any] | None = None) -> Any:
    """`saved` is a config.json; without one the class has its defaults."""
    diffusers = require("diffusers", request.name)
    known = {member.lower(): member for member in dir(diffusers) if member[0].isupper()}
    with failing_as(f"diffusers cannot import {name}"):
        cls = getattr(diffusers, known[name.lower()]) if name.lower() in known else None
    if cls is None:
        models = [member for member in dir(diffusers.models) if member[0].isupper()]
        advice = " A newer diffusers may have it: pip install --upgrade diffusers" if saved else ""
        raise FxsumError(
            f"diffusers {diffusers.__version__} has no model class {name!r}."
            f"{did_you_mean(name, models)}{advice}"
        )
    if not (isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin)):
        raise FxsumError(
            f"diffusers' {name} is not a model. Name a class such as UNet2DConditionModel, "
            "FluxTransformer2DModel or AutoencoderKL."
        )
    return _built(cls, request, saved).eval()


def _built(cls: Any, request: Request, saved: Mapping[str, Any] | None) -> Any:
    check_keys(request.config, named_parameters(cls), cls.__name__)
    if saved is None:
        advice = (
            "The class's defaults may be incomplete: name a repository that has it as "
            "hf:owner/name/folder, or set what is missing with " + typed("config={...}") + "."
        )
        return construct(lambda: cls(**request.config), request.name, advice)
    config = {**saved, **request.config}
    quantisation = config.pop("quantization_config", None)
    # Values listed there are reset to the class's defaults, overrides included.
    config.pop("_use_default_values", None)
    model = construct(lambda: cls.from_config(config), request.name, "Check the config's values.")
    if quantisation:
        model.register_to_config(quantization_config=quantisation)
        model.to(torch.bfloat16)  # which a quantised checkpoint computes in
    return model
