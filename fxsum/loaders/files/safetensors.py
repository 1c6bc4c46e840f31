"""The tensors of .safetensors files, from their headers alone."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fxsum.errors import FxsumError
from fxsum.loaders.files.checkpoint import Checkpoint, checkpoint_of
from fxsum.loaders.request import Request

_LARGEST_HEADER = 100_000_000  # the format's own limit
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d{1,6})\b.*)")
_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def shards_beside(path: Path) -> list[Path]:
    """Every shard of the checkpoint that a file such as model-00001-of-00002.safetensors is of."""
    shard = _SHARD.fullmatch(path.name)
    if shard is None or not 0 <= int(shard[2]) <= int(shard[4]) > 0:
        return [path]
    # Most writers count from 1, a few from 0.
    shards = [
        path.with_name(f"{shard[1]}{number:0{len(shard[2])}}{shard[3]}")
        for number in range(int(shard[4]) + 1)
    ]
    if not shards[0].exists():
        return shards[1:]
    return shards if shards[-1].exists() else shards[:-1]


def shards_listed(index: Mapping[str, Any], path: Path) -> list[Path]:
    """The files that a model.safetensors.index.json names."""
    names = index["weight_map"].values() if isinstance(index["weight_map"], dict) else ()
    if not names or not all(str(name).endswith(".safetensors") for name in names):
        raise FxsumError(
            f"The weight_map of {path} must name .safetensors files. "
            "For other weights, name the model's config.json."
        )
    return [path.parent / name for name in dict.fromkeys(names)]


def model_from_headers(shards: list[Path], request: Request) -> Checkpoint:
    request.refuse_config("holds only weights")
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise FxsumError(
            f"{missing[0]} is missing ({len(missing)} of the {len(shards)} shards). Download the "
            "rest, or name the model's config.json, which needs no weights."
        )
    tensors: dict[str, torch.Tensor] = {}
    for shard in shards:
        tensors |= _tensors_in(shard)
    return checkpoint_of({name: tensors[name] for name in sorted(tensors, key=_in_number_order)})


def _in_number_order(name: str) -> str:
    """Headers are sorted as text, which puts layer 10 before layer 2."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def _tensors_in(path: Path) -> dict[str, torch.Tensor]:
    damaged = f"{path} is not a safetensors file, or is cut short"
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise FxsumError(f"{path} is a Git LFS pointer. Fetch the file with: git lfs pull")
        length = int.from_bytes(start, "little")
        if not 0 < length <= _LARGEST_HEADER:
            raise FxsumError(f"{damaged}: it does not begin with the length of a header.")
        text = file.read(length)
    try:
        return {
            name: torch.empty(entry["shape"], dtype=_dtype(entry["dtype"], path), device="meta")
            for name, entry in json.loads(text).items()
            if name != "__metadata__"
        }
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise FxsumError(f"{damaged}: its header cannot be read.") from error


def _dtype(name: str, path: Path) -> torch.dtype:
    if name not in _DTYPES:
        raise FxsumError(
            f"{path} holds tensors of type {name}, which fxsum cannot count. "
            "Name the model's config.json instead."
        )
    return _DTYPES[name]
