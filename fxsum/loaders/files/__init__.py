"""Models in files and folders."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fxsum.errors import FxsumError
from fxsum.loaders.configs import model_from_config, model_in_repository
from fxsum.loaders.files.checkpoint import checkpoint_of_entries
from fxsum.loaders.files.exported import exported_model
from fxsum.loaders.files.gguf_files import gguf_model
from fxsum.loaders.files.pickles import PICKLE_SUFFIXES, pickled_model
from fxsum.loaders.files.shards import doubt_about, gathered, shards_beside, shards_listed
from fxsum.loaders.headers import entries_in
from fxsum.loaders.python_code import object_in_file
from fxsum.loaders.repository import ADAPTER_CONFIG, CONFIG_FILES, Folder, read_json
from fxsum.loaders.request import Request


def model_at(path: Path, request: Request) -> Any:
    """The model in a file or folder that exists."""
    try:
        return _in_folder(path, request) if path.is_dir() else _in_file(path, request)
    except OSError as error:
        raise FxsumError(f"{error.filename or path} cannot be read: {error.strerror}.") from error


def _in_file(path: Path, request: Request) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".py":
        return object_in_file(path, "", request)
    if suffix == ".pt2":
        return exported_model(path, request)
    if suffix == ".gguf":
        return gguf_model(path, request)
    if suffix in (".safetensors", *PICKLE_SUFFIXES):
        return _in_shards(shards_beside(path), request)
    if suffix != ".json":
        raise FxsumError(
            f"fxsum cannot open {path}. It opens a folder, a config.json, a .py, a .pt2, a .gguf "
            "or a .safetensors file, and a pickled model or state dict (.pt, .pth, .bin, .ckpt)."
        )
    found = read_json(path)
    if "weight_map" in found:
        return _in_shards(shards_listed(found, path), request)
    if path.name == ADAPTER_CONFIG:
        return model_in_repository(Folder(str(path.parent)), request)
    return model_from_config(found, str(path), Folder(str(path.parent)), request)


def _in_shards(shards: list[Path], request: Request) -> Any:
    if doubt := doubt_about(shards):
        request.cautions.append(doubt)
    if shards[0].suffix.lower() in PICKLE_SUFFIXES:
        return pickled_model(shards, request)
    request.refuse_config("holds only weights")
    return checkpoint_of_entries(gathered(shards, entries_in))


def _in_folder(path: Path, request: Request) -> Any:
    folder = Folder(str(path))
    if any(map(folder.find, (*CONFIG_FILES, "modules.json"))):
        return model_in_repository(folder, request)
    checkpoints: list[Path] = []
    for pattern in "*.safetensors.index*.json", "*.safetensors", "*.gguf", "*.bin.index.json":
        checkpoints = checkpoints or sorted({shards_beside(file)[0] for file in path.glob(pattern)})
    if len(checkpoints) == 1:
        return _in_file(checkpoints[0], request)
    others = checkpoints or sorted(path.glob("*/config.json"))
    if others:
        names = ", ".join(str(other.relative_to(path)) for other in others[:8])
        raise FxsumError(f"{path} has no config.json of its own. Name one of its files: {names}.")
    raise FxsumError(f"{path} has no config.json and no .safetensors file. Name a model's folder.")
