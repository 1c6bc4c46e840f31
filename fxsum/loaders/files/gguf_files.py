"""A GGUF file: its weights from the header, and its model where transformers knows the config."""

from __future__ import annotations

from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import torch

from fxsum.errors import FxsumError
from fxsum.loaders.files.checkpoint import checkpoint_of_entries
from fxsum.loaders.files.shards import gathered, shards_beside
from fxsum.loaders.headers import Entry
from fxsum.loaders.libraries import failing_as, require
from fxsum.loaders.pretrained.models import transformers_model_from
from fxsum.loaders.repository import Folder
from fxsum.loaders.request import Request
from fxsum.what_if.quantisation import STORED_AS

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}


def gguf_model(path: Path, request: Request) -> Any:
    gguf, shards = require("gguf", request.name), shards_beside(path)
    architectures: list[str] = []

    def read(shard: Path) -> dict[str, Entry]:
        with failing_as(f"{shard} is not a GGUF file, or is cut short"):
            reader = gguf.GGUFReader(shard)
            if field := reader.get_field("general.architecture"):
                architectures.append(field.contents())
            return {tensor.name: _entry(tensor) for tensor in reader.tensors}

    entries = gathered(shards, read)
    with suppress(FxsumError), failing_as(""):
        transformers = require("transformers", request.name)
        config, _ = transformers.PreTrainedConfig.get_config_dict(
            shards[0].parent, gguf_file=shards[0].name
        )
        config |= {"dtype": "float16", "tie_word_embeddings": "output.weight" not in entries}
        model = transformers_model_from(config, str(path), Folder(str(path.parent)), request)
        numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        names = gguf.get_tensor_name_map(numbers[architectures[0]], model.config.num_hidden_layers)
        vars(model)[STORED_AS] = _stored_as(model, names, entries)
        return model
    request.refuse_config("holds weights that transformers has no model for")
    request.cautions.append(f"transformers has no model for {path}, so only its weights count.")
    return checkpoint_of_entries(entries)


def _entry(tensor: Any) -> Entry:
    kind, shape = tensor.tensor_type.name, tuple(map(int, reversed(tensor.shape)))
    return Entry(shape, torch.float16, int(tensor.n_bytes), _FLOATS.get(kind, kind.lower()))


def _stored_as(model: Any, names: Any, entries: dict[str, Entry]) -> dict[str, tuple[str, int]]:
    """Give each parameter its format and bytes. Fails unless the model has the file's weights."""
    rest = {name: entry for name, entry in entries.items() if not name.startswith("rope_")}
    found, unmatched = {}, {}
    for name, weight in model.named_parameters():
        own = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if own in rest and prod(rest[own].shape) == weight.numel():
            entry = rest.pop(own)
            found[name] = entry.format, entry.nbytes
        else:
            unmatched[name] = weight.numel()
    elements = sum(prod(entry.shape) for entry in rest.values())
    if elements != sum(unmatched.values()):
        raise FxsumError("The model's weights are not the file's.")
    if unmatched:  # such as two of the file's matrices that the model keeps as one
        nbytes = sum(entry.nbytes for entry in rest.values())
        format = max(rest.values(), key=lambda entry: entry.nbytes).format
        found |= {name: (format, nbytes * count // elements) for name, count in unmatched.items()}
    return found
