"""Means and deviations, which need real values: the only place in fxsum where a model is run."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fxsum import _torch
from fxsum._utils.isolation import isolated
from fxsum._utils.trees import rebuilt, tensors_by_path
from fxsum.fake.operators import run_with_own_draws
from fxsum.model.copying import Copier

Moments = dict[str, str]
UNKNOWN: Moments = {"mean": "", "std": ""}


def moments_of(tensor: Tensor | None) -> Moments:
    if tensor is None or tensor.is_meta or is_lazy(tensor) or not tensor.numel():
        return UNKNOWN
    # A packed or complex tensor has no mean that fits the column.
    if tensor.is_complex() or tensor.layout != torch.strided or hasattr(tensor, "quant_state"):
        return UNKNOWN
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach()
    values = values if values.dtype == torch.float64 else values.float()
    std, mean = torch.std_mean(values, correction=0)
    return {"mean": f"{mean.item():.3g}", "std": f"{std.item():.3g}"}


def with_tensors(value: Any, floating: torch.dtype) -> Any:
    """The same nesting with tensors for arrays. NumPy's floats, doubles by default, are cast."""
    if isinstance(value, numpy.ndarray):
        tensor = torch.from_numpy(value.copy())
        return tensor.to(floating) if tensor.is_floating_point() else tensor
    if isinstance(value, tuple | list):
        return rebuilt(value, [with_tensors(item, floating) for item in value])
    if isinstance(value, Mapping):
        items = {key: with_tensors(item, floating) for key, item in value.items()}
        return value if all(items[key] is value[key] for key in items) else items
    return value


class _NoValues(Exception):
    """The model or an input has a shape and nothing more."""


class _OwnDraws(_torch.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, _torch.OpOverload):
            return op(*args, **kwargs or {})
        return run_with_own_draws(op, args, kwargs or {})


def _clone(tensor: Any, device: torch.device | None = None) -> Any:
    if not isinstance(tensor, Tensor) or tensor.is_meta:
        raise _NoValues
    if isinstance(tensor, nn.Parameter) or is_lazy(tensor):
        return copy.deepcopy(tensor)
    return tensor.detach().to(device, copy=True)


@isolated
def activation_moments(
    model: nn.Module, inputs: Sequence[Any], names: Iterable[str]
) -> dict[str, list[Moments]]:
    """Those of each call of the named modules, or nothing if there are no values.

    A copy runs on copied inputs, since even in eval mode a `forward` may write to either.
    """
    held = list(chain(model.parameters(), model.buffers()))
    if any(tensor.is_meta for tensor in held):
        return {}
    device = held[0].device if held else torch.device("cpu")
    found: dict[str, list[Moments]] = {name: [] for name in names}

    def record(name: str, module: nn.Module, args: Any, result: Any) -> None:
        found[name].append(
            moments_of(next((tensor for _, tensor in tensors_by_path(result)), None))
        )

    accelerator = "cuda" if device.type == "cpu" else device.type
    devices = {tensor.device.index or 0 for tensor in held if tensor.device.type == accelerator}
    with (
        torch.random.fork_rng(list(devices), bool(devices), device_type=accelerator),
        torch.no_grad(),
    ):
        try:
            copier = Copier(_clone)
            duplicate = copier.copy(model).eval()
            arguments = Copier(partial(_clone, device=device), copier).copy(list(inputs))
        except _NoValues:
            return {}
        for name in found:
            duplicate.get_submodule(name).register_forward_hook(partial(record, name))
        with _OwnDraws():
            duplicate(*arguments)
    return found
