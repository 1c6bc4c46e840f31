"""Telling which library a config.json belongs to."""

from __future__ import annotations

from typing import Any

from fxsum.errors import FxsumError, either
from fxsum.loaders.diffusers_models import diffusers_model
from fxsum.loaders.libraries import check_layer_counts
from fxsum.loaders.repository import Repository, read_json
from fxsum.loaders.request import Request
from fxsum.loaders.transformers_models import transformers_model_from
from fxsum.loaders.vision_models import timm_model_from

PIPELINE_INDEX = "model_index.json"
_DENOISERS = ("transformer", "unet", "prior", "decoder")


def model_in_repository(repository: Repository, request: Request) -> Any:
    for filename in ("config.json", PIPELINE_INDEX):
        if path := repository.find(filename):
            label = f"{repository}/{filename}"
            return model_from_config(read_json(path, label), label, repository, request)
    raise FxsumError(
        f"{repository} has no config.json. Name a repository or folder of transformers, diffusers "
        "or timm that has one; for an adapter or a GGUF file, name the model it was made from."
    )


def model_from_config(
    config: dict[str, Any], label: str, repository: Repository, request: Request
) -> Any:
    """`label` names the file in messages."""
    check_layer_counts(config, label)
    if "quantization_config" in config:
        request.cautions.append(
            f"{label} describes a quantised checkpoint. The model is built unquantised, so its "
            "bytes are those of the full-precision weights."
        )
    if "_class_name" in config:
        if label.endswith(PIPELINE_INDEX) or str(config["_class_name"]).endswith("Pipeline"):
            return _denoiser(config, repository, request)
        return diffusers_model(str(config["_class_name"]), request, config)
    if "model_type" in config or "auto_map" in config or config.get("architectures"):
        return transformers_model_from(config, label, repository, request)
    if "architecture" in config:
        return timm_model_from(config, request)
    if "fxsum" in str(config.get("format", "")) or any("fxsum" in key for key in config):
        raise FxsumError(f"{label} is a saved report, not a model. Read it with fxsum.load.")
    raise FxsumError(
        f"{label} is not a model's config: it has no model_type (transformers), _class_name "
        "(diffusers) or architecture (timm). "
        + either("To read a saved report, use fxsum.load.", "Nor is it a saved report.")
    )


def _denoiser(index: dict[str, Any], repository: Repository, request: Request) -> Any:
    """A pipeline is several models. The one that runs at every step stands for it."""
    parts = [name for name, part in index.items() if isinstance(part, list) and all(part)]
    for name in _DENOISERS:
        if name in parts and (path := repository.find(f"{name}/config.json")):
            request.cautions.append(
                f"{repository} is a pipeline, and this is its {name} alone. Name another part as "
                f"{repository}/PART; it has {', '.join(parts)}."
            )
            label = f"{repository}/{name}/config.json"
            config = read_json(path, label)
            return diffusers_model(str(config.get("_class_name")), request, config)
    raise FxsumError(
        f"{repository} is a pipeline of several models. Name one as {repository}/PART; it has "
        f"{', '.join(parts) or 'none'}."
    )
