"""The repeated blocks of a model that has not run, as `dag.blocks` defines them."""

from __future__ import annotations

from torch import nn

from fxsum import _torch
from fxsum.dag.blocks import outermost_blocks
from fxsum.dag.records import ModuleInfo
from fxsum.model.descriptions import container_kind, type_name


def named_blocks(root: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost blocks that a container repeats, by their qualified names."""
    modules = dict(root.named_modules())
    infos, weights = {}, {}
    for name, module in modules.items():
        parent = name.rpartition(".")[0] if name else None
        infos[name] = ModuleInfo(name, type_name(module), parent, container=container_kind(module))
        own = filter(lambda weight: weight is not None, vars(module)[_torch.PARAMETERS].values())
        weights[name] = [None if nn.parameter.is_lazy(it) else (it.shape, it.dtype) for it in own]
    return {name: modules[name] for name in outermost_blocks(infos, weights)}


def repeated_blocks(root: nn.Module) -> list[nn.Module]:
    return list(named_blocks(root).values())
