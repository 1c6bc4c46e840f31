"""Telling which library a config.json belongs to."""

from __future__ import annotations

from typing import Any

from fxsum.errors import FxsumError, either
from fxsum.loaders.diffusers_models import diffusers_model
from fxsum.loaders.libraries import check_layer_counts, failing_as
from fxsum.loaders.pretrained.adapters import adapted
from fxsum.loaders.pretrained.models import transformers_model_from
from fxsum.loaders.repository import (
    ADAPTER_CONFIG,
    PIPELINE_INDEX,
    Folder,
    Repository,
    read_json,
)
from fxsum.loaders.request import Request
from fxsum.loaders.sentence_models import with_further_modules
from fxsum.loaders.vision_models import timm_model_from

_DENOISERS = ("transformer", "unet", "prior", "decoder")


def model_in_repository(repository: Repository, request: Request) -> Any:
    """Build what a folder or a repository holds, with its adapter or its further modules."""
    is_local = isinstance(repository, Folder)
    if path := repository.find(ADAPTER_CONFIG):
        saved = read_json(path, f"{repository}/{ADAPTER_CONFIG}")
        return adapted(saved, repository, request, _transformer_in)
    if is_local and (model := _sentence_model(repository, request)) is not None:
        return model
    for filename in "config.json", PIPELINE_INDEX:
        if path := repository.find(filename):
            label = f"{repository}/{filename}"
            config = read_json(path, label)
            # Only a model with no head is worth the further request.
            is_bare = str(config.get("architectures")).endswith(("Model']", "MaskedLM']"))
            model = _sentence_model(repository, request) if is_bare and not is_local else None
            return model or model_from_config(config, label, repository, request)
    raise FxsumError(
        f"{repository} has no config.json. Name a repository or folder of transformers, diffusers, "
        "timm or peft that has one; for a GGUF file, download it and name the file."
    )


def _transformer_in(repository: Repository, request: Request, folder: str = "") -> Any:
    filename = f"{folder}/config.json".lstrip("/")
    if (path := repository.find(filename)) is None:
        raise FxsumError(f"{repository} has no {filename}.")
    label = f"{repository}/{filename}"
    return model_from_config(read_json(path, label), label, repository, request)


def _sentence_model(repository: Repository, request: Request) -> Any:
    """Build a model of sentence-transformers, or return None if the repository holds none."""
    path = repository.find("modules.json")
    listed = read_json(path, f"{repository}/modules.json", list) if path else []
    if len(listed) < 2:
        return None
    request.task = ""
    with failing_as(f"{repository}/modules.json cannot be read"):
        folder = str(listed[0]["path"])
    return with_further_modules(_transformer_in(repository, request, folder), listed, repository)


def model_from_config(
    config: dict[str, Any], label: str, repository: Repository, request: Request
) -> Any:
    """`label` names the file in messages."""
    check_layer_counts(config, label)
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
