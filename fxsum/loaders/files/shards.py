"""Finds all the files of a checkpoint that is split into shards."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fxsum.errors import FxsumError
from fxsum.loaders.repository import read_json

_SHARD = re.compile(r"(.*[-_])(\d{1,9})([-_]of[-_](\d{1,6})\b.*)")
_T = TypeVar("_T")


def shards_beside(path: Path) -> list[Path]:
    """List the shards of the checkpoint that a file such as model-00001-of-00002.bin is one of."""
    shard = _SHARD.fullmatch(path.name)
    if shard is None or not 0 <= int(shard[2]) <= int(shard[4]) > 0:
        return [path]
    for index in sorted(path.parent.glob("*.index*.json")):
        listed = read_json(index).get("weight_map")
        if isinstance(listed, dict) and path.name in listed.values():
            return sorted(shards_listed({"weight_map": listed}, index))
    found = {
        int(other[2]): sibling
        for sibling in path.parent.iterdir()
        if (other := _SHARD.fullmatch(sibling.name)) and other.group(1, 3) == shard.group(1, 3)
    }
    # Most writers count from 1. A few count from 0, up to the total or up to one less.
    first, total = int(0 not in found), int(shard[4])
    width = len(shard[2]) if shard[2].startswith("0") else 1
    return [
        found.get(number) or path.with_name(f"{shard[1]}{number:0{width}}{shard[3]}")
        for number in range(first, total + (first or total in found))
    ]


def doubt_about(shards: Sequence[Path]) -> str:
    """Say if shards that count from 0 may lack their last one, which only an index would tell."""
    shard = _SHARD.fullmatch(shards[0].name)
    if shard is None or int(shard[2]) or len(shards) > int(shard[4]):
        return ""
    if any(shards[0].parent.glob("*.index*.json")):
        return ""
    return (
        f"The shards of {shards[0].name} count from 0 and have no index. If they run up to "
        f"{int(shard[4])}, as some writers' do, the last one is missing."
    )


def shards_listed(index: Mapping[str, Any], path: Path) -> list[Path]:
    """List the files that an index such as model.safetensors.index.json names."""
    names = index["weight_map"].values() if isinstance(index["weight_map"], dict) else ()
    if not names or len({Path(str(name)).suffix for name in names}) > 1:
        raise FxsumError(
            f"The weight_map of {path} must name .safetensors files, or else pickled ones. "
            "For other weights, name the model's config.json."
        )
    return [path.parent / str(name) for name in dict.fromkeys(map(str, names))]


def gathered(shards: Sequence[Path], read: Callable[[Path], Mapping[str, _T]]) -> dict[str, _T]:
    """Return the tensors of all shards by their names."""
    if missing := [shard for shard in shards if not shard.is_file()]:
        raise FxsumError(
            f"{missing[0]} is missing ({len(missing)} of the {len(shards)} shards). Download the "
            "rest, or name the model's config.json, which needs no weights."
        )
    tensors: dict[str, _T] = {}
    for shard in shards:
        found = read(shard)
        for name in found.keys() & tensors.keys():
            raise FxsumError(f"{name} is in {shard} and in an earlier shard too.")
        tensors |= found
    return tensors
