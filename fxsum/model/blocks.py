"""Finds the repeated blocks of a model, which checkpointing and FSDP work on."""

from __future__ import annotations

from collections import defaultdict

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def _shapes(module: nn.Module) -> tuple[object, ...]:
    return tuple(getattr(parameter, "fx_layout", None) for parameter in module.parameters())


def _kind(module: nn.Module) -> object:
    """Return a key that is equal for the repeats of a block, even if their widths differ."""
    if isinstance(module, _CONTAINERS):
        return tuple(map(type, module.children()))
    return type(module) if any(True for _ in module.children()) else (type(module), _shapes(module))


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """List the outermost blocks that a container repeats. A stage of blocks is not one itself."""
    alike: dict[object, list[nn.Module]] = defaultdict(list)
    for child in module.children() if isinstance(module, _CONTAINERS) else ():
        if _shapes(child) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            alike[_kind(child)].append(child)
    repeats = {child: group for group in alike.values() if group[1:] for child in group}
    uniform = {
        id(group) for group in alike.values() if 2 * len(set(map(_shapes, group))) <= len(group)
    }
    blocks = []
    for child in module.children():
        if child in repeats and id(repeats[child]) in uniform:
            blocks.append(child)
        else:
            blocks += repeated_blocks(child) or [child] * (child in repeats)
    return list(dict.fromkeys(blocks))
