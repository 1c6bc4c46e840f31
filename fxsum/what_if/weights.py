"""Puts other tensors in the place of a model's weights."""

from __future__ import annotations

from math import ceil

import torch
from torch import nn

from fxsum import _torch
from fxsum.fake.conversion import Converter
from fxsum.fake.history import Source
from fxsum.fake.storage import Resident
from fxsum.fake.tensor import Fake, FakeParameter


def resident_of(weight: Fake) -> Resident:
    assert weight.fx_storage.resident is not None
    return weight.fx_storage.resident


def new_weight(
    converter: Converter, shape: tuple[int, ...], dtype: torch.dtype, is_trainable: bool = True
) -> Fake:
    """Make a parameter that has no values."""
    layout = converter.layouts.dense(shape, dtype)
    weight = converter.given(Source(layout, None), None, FakeParameter)
    weight.requires_grad = is_trainable
    return weight


def replace_weights(root: nn.Module, replacements: dict[int, Fake]) -> None:
    """Give every module the new weights, by the ids of the old. Ties stay."""
    for module in root.modules():
        table = vars(module)[_torch.PARAMETERS]
        table.update({name: replacements.get(id(old), old) for name, old in table.items()})


def first_rows(shape: tuple[int, ...], devices: int) -> tuple[int, ...]:
    """Return the shape of the first device's part: whole rows, as FSDP2 splits them."""
    return (*(ceil(rows / devices) for rows in shape[:1]), *shape[1:])


def share_of(nbytes: int, shape: tuple[int, ...], devices: int) -> int:
    """Return the bytes of the first device's part of a tensor."""
    rows = shape[0] if shape else 1
    return nbytes * ceil(rows / devices) // rows if rows else 0
