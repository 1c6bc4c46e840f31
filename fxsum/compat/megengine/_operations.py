"""The modules that MegEngine counts, and its convention for their operations."""

from __future__ import annotations

from math import prod
from typing import Any

from torch import nn

from fxsum.compat._layers import first_tensor
from fxsum.compat._study import Study
from fxsum.dag.records import ModuleCall


def _classes(*patterns: str) -> tuple[type[nn.Module], ...]:
    return tuple(getattr(nn, pattern.format(rank)) for pattern in patterns for rank in (1, 2, 3))


_PRODUCTS: tuple[type[nn.Module], ...] = (nn.Linear, *_classes("Conv{}d", "ConvTranspose{}d"))
_NORMS: tuple[type[nn.Module], ...] = (
    *_classes("BatchNorm{}d", "InstanceNorm{}d", "LazyBatchNorm{}d", "LazyInstanceNorm{}d"),
    nn.SyncBatchNorm,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.RMSNorm,
)
_POOLS = {
    getattr(nn, f"{kind}Pool{rank}d"): rank
    for kind in ("Max", "Avg", "LP", "AdaptiveMax", "AdaptiveAvg")
    for rank in (1, 2, 3)
}
_PER_NORMALISED_ELEMENT = 7
# Told by name, since reading a parametrised `bias` would compute it.
_BIAS_NAMES = ("bias", "parametrizations.bias")


def is_counted(module: nn.Module) -> bool:
    return isinstance(module, (*_PRODUCTS, *_NORMS, *_POOLS))


def _window(module: nn.Module, before: tuple[int, ...], after: tuple[int, ...]) -> int:
    rank = next(rank for kind, rank in _POOLS.items() if isinstance(module, kind))
    kernel: Any = getattr(module, "kernel_size", None)
    if kernel is None:  # adaptive: the kernel that fits with the longest whole stride
        sizes = zip(before[-rank:], after[-rank:], strict=True)
        return prod(old - (new - 1) * (old // new) if old >= new else 1 for old, new in sizes)
    sides = tuple(kernel) if isinstance(kernel, tuple | list) else (kernel,)
    return int(prod(sides * (rank // len(sides))))


def flops_of(study: Study, call: ModuleCall) -> int:
    module = study.modules[call.module]
    given, result = first_tensor((*call.args, *call.kwargs)), first_tensor(call.result)
    if given is None or result is None or not prod(result.shape):
        return 0
    if isinstance(module, _NORMS):
        return _PER_NORMALISED_ELEMENT * prod(given.shape)
    if not isinstance(module, _PRODUCTS):
        return prod(result.shape) * _window(module, given.shape, result.shape)
    has_bias = any(key.startswith(_BIAS_NAMES) for key in study.held(call.module))
    bias_adds = result.shape[-1] if isinstance(module, nn.Linear) else prod(result.shape)
    return study.macs(call) + has_bias * bias_adds
