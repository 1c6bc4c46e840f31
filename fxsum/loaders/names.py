"""Telling which kind of name was given."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fxsum.errors import FxsumError, did_you_mean
from fxsum.loaders.configs import model_in_repository
from fxsum.loaders.diffusers_models import diffusers_model
from fxsum.loaders.files import model_at
from fxsum.loaders.hub import repository_named
from fxsum.loaders.pretrained.models import transformers_model
from fxsum.loaders.python_code import is_importable, object_in_file, object_in_module
from fxsum.loaders.request import Request
from fxsum.loaders.vision_models import timm_model, torchvision_model


def hub_model(name: str, request: Request) -> Any:
    return model_in_repository(repository_named(name, request), request)


_SOURCES: dict[str, Callable[[str, Request], Any]] = {
    "torchvision": torchvision_model,
    "timm": timm_model,
    "hf": hub_model,
    "transformers": transformers_model,
    "diffusers": diffusers_model,
}
_HUB_ADDRESS = re.compile(
    r"((?:(?:https?|hf)://|(?:www\.)?(?:huggingface|hf)\.co/).+)|(?:timm:)?hf[-_]hub:(.+)"
)
_FORMS = (
    "Name a model as torchvision:resnet50, timm:convnext_tiny, hf:openai-community/gpt2, "
    "transformers:llama, diffusers:UNet2DModel, models.py:Net or package.module:Net, or give the "
    "path of a folder, a config.json, a .pt2 or a .safetensors file."
)


def model_named(request: Request) -> Any:
    """The model, without weights, that the request's name stands for."""
    name = request.name.strip()
    if not name:
        raise FxsumError(f"The name is empty. {_FORMS}")
    if hub := _HUB_ADDRESS.fullmatch(name):
        return hub_model(hub[1] or hub[2], request)
    source, colon, rest = name.partition(":")
    if colon and source.lower() in _SOURCES:
        return _SOURCES[source.lower()](rest.strip(), request)
    for spelling in (request.name, name):
        if os.path.exists(path := os.path.expanduser(spelling)):
            return model_at(Path(path), request)
    # The last colon, since a drive letter brings one of its own.
    place, _, attribute = name.removesuffix("()").rpartition(":")
    place = place.removesuffix(":")  # pytest's spelling, as in models.py::Net
    if place.lower().endswith(".py"):
        return object_in_file(Path(os.path.expanduser(place)), attribute, request)
    if _is_dotted(attribute) and _is_dotted(place) and len(place) > 1:
        if is_importable(place):
            return object_in_module(place, attribute, request)
        hint = did_you_mean(f"{place}:", [f"{prefix}:" for prefix in _SOURCES])
        if os.path.isfile(f"{place}.py"):
            hint = f" Did you mean '{place}.py:{attribute}'?"
        raise FxsumError(f"There is no source or module named {place!r}.{hint or ' ' + _FORMS}")
    raise FxsumError(f"There is no file or folder named '{name}'.{_advice(name)}")


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _advice(name: str) -> str:
    # Python's own spelling of a name in a file: all dots, or with no suffix.
    if parts := re.fullmatch(r"(.+)[.:](\w+)", name):
        for stem in (parts[1].removesuffix(".py"), parts[1].replace(".", os.sep)):
            if os.path.isfile(f"{stem}.py") and parts[2] != "py":
                return f" Did you mean '{stem}.py:{parts[2]}'?"
    folder, leaf = os.path.split(name)
    try:
        near = did_you_mean(leaf, os.listdir(folder or "."))
    except (OSError, ValueError):
        near = ""
    if re.fullmatch(r"\w[\w-]*/[\w.-]+", name) and not os.path.isdir(folder):
        return f" For a repository on the Hugging Face Hub, write hf:{name}."
    return f"{near} {_FORMS}"
