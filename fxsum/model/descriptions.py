"""What a report keeps of a module: its type, its kernel's size and its settings."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Literal

import torch
from torch import nn

from fxsum.dag.records import ModuleInfo

_LISTS = (nn.ModuleList, nn.ModuleDict)
_LONGEST_SIZE, _LONGEST_WORD = 6, 24
_INT, _PLAIN = frozenset({int}), frozenset({int, float, bool, str})


def type_name(module: nn.Module) -> str:
    if issubclass(type(module), torch.jit.ScriptModule):
        return str(module.original_name)
    return type(module).__name__


def info_of(module: nn.Module, name: str, parent: str | None) -> ModuleInfo:
    attributes = module.__dict__
    plain: list[Any] = []
    for key in _public(tuple(attributes)):
        value = attributes[key]
        kind = type(value)
        if kind in _PLAIN or (kind is tuple and _INT.issuperset(map(type, value))):
            plain += key, value, kind  # as 1, 1.0 and True are equal
    kernel = _kernel_size(attributes["kernel_size"]) if "kernel_size" in attributes else None
    return ModuleInfo(
        name, type_name(module), parent, kernel, _listed(*plain), container_kind(module)
    )


def container_kind(module: nn.Module) -> Literal["", "chain", "list"]:
    if issubclass(type(module), _LISTS):
        return "list"
    return "chain" if issubclass(type(module), nn.Sequential) else ""


def _kernel_size(size: object) -> tuple[int, ...] | None:
    if type(size) is int:
        return (size,)
    return (
        tuple(size) if isinstance(size, tuple | list) and _INT.issuperset(map(type, size)) else None
    )


@lru_cache(maxsize=1024)  # a class's modules mostly have the same attributes
def _public(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if name[:1] != "_" and name != "training"]


@lru_cache(maxsize=1024)  # most modules have a twin
def _listed(*plain: Any) -> str:
    """List the settings that are numbers, short words or sizes."""
    settings = zip(plain[::3], plain[1::3], strict=True)
    return ", ".join([f"{name}={value!r}" for name, value in settings if _is_short(value)])


def _is_short(value: Any) -> bool:
    if type(value) is tuple:
        return 0 < len(value) < _LONGEST_SIZE and max(map(abs, value)) < 2**64
    if type(value) is str:
        return len(value) < _LONGEST_WORD
    return type(value) is not int or abs(value) < 2**64
