"""Reads the header of a .safetensors file."""

from __future__ import annotations

import json
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fxsum.errors import FxsumError

_LARGEST_HEADER = 100_000_000  # the format's own limit
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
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


class Entry(NamedTuple):
    """One tensor of a file of weights."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    format: str = ""  # its name, if torch has no dtype for it


def entries_in(path: Path) -> dict[str, Entry]:
    damaged = f"{path} is not a safetensors file, or is cut short"
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise FxsumError(f"{path} is a Git LFS pointer. Fetch the file with: git lfs pull")
        length = int.from_bytes(start, "little")
        if not 0 < length <= _LARGEST_HEADER:
            raise FxsumError(f"{damaged}: it does not begin with the length of a header.")
        text = file.read(length)
    if len(text) < length:
        raise FxsumError(f"{damaged}: its header is longer than the file.")
    try:
        header = {name: entry for name, entry in json.loads(text).items() if name != "__metadata__"}
        entries = {name: _entry(path, name, entry) for name, entry in header.items()}
        spans = sorted((*entry["data_offsets"], name) for name, entry in header.items())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FxsumError(f"{damaged}: its header cannot be read.") from error
    for (_, stop, first), (begin, _, second) in pairwise(spans):
        if begin < stop:
            raise FxsumError(f"{path} is damaged: {first} and {second} lie in the same bytes.")
    return entries


def _entry(path: Path, name: str, entry: Any) -> Entry:
    kind, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    if kind not in _DTYPES and kind not in _PACKED_BITS:
        raise FxsumError(
            f"{path} holds tensors of type {kind}, which fxsum cannot count. "
            "Name the model's config.json instead."
        )
    if not all(type(size) is int and 0 <= size < 2**63 for size in (*shape, start, stop)):
        raise ValueError(name)
    dtype = _DTYPES.get(kind, torch.uint8)
    if prod(shape) * _PACKED_BITS.get(kind, 8 * dtype.itemsize) != 8 * (stop - start):
        raise FxsumError(
            f"{path} is damaged: its header puts the {prod(shape):,} {kind} values of {name} in "
            f"{stop - start:,} bytes."
        )
    return Entry(shape, dtype, stop - start, kind.lower() if kind in _PACKED_BITS else "")
