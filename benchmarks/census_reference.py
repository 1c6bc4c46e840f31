"""The census's second opinion: real weights, a real CPU call, and PyTorch's own counter."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

import fxsum

aten = torch.ops.aten
_POOL = 65_537  # a prime, so that no two rows of a matrix come out alike


class QuickInitialisation(TorchDispatchMode):
    """Repeats a few random numbers over each large tensor: drawing them all takes most of a run."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = func in (aten.normal_.default, aten.uniform_.default)
        if not is_random or args[0].numel() <= _POOL or not args[0].is_contiguous():
            return func(*args, **(kwargs or {}))
        flat = args[0].view(-1)
        pool = func(flat.new_empty(_POOL), *args[1:], **(kwargs or {}))
        whole = flat.numel() // _POOL * _POOL
        flat[:whole].view(-1, _POOL).copy_(pool)
        flat[whole:].copy_(pool[: flat.numel() - whole])
        return args[0]


def real_model(name: str, **options: Any) -> Any:
    """The library's own constructor, with storage and none of fxsum's machinery around it."""
    with mock.patch("fxsum.fake.weightless.empty_weights", QuickInitialisation):
        return fxsum.build(name, infer_inputs=False, **options).model


def real_inputs(inputs: Any, dtype: torch.dtype) -> Any:
    def made(spec: Any) -> Any:
        if not isinstance(spec, fxsum.Spec):
            return spec
        kind = spec.dtype or dtype
        if spec.fill is None and kind.is_floating_point:
            return torch.rand(spec.shape).to(kind)
        return torch.full(spec.shape, 1 if spec.fill is None else spec.fill, dtype=kind)

    return tree_map(made, inputs)


def _grouped(a: Any, b: Any, *args: Any, out_shape: Any, **kwargs: Any) -> int:
    return 2 * math.prod(out_shape) * a[-1]


def _trilinear(*shapes: Any, out_shape: Any, **kwargs: Any) -> int:
    rows, left, right = math.prod(out_shape), shapes[0][-1], shapes[2][-1]
    return 2 * rows * (left * right + right)


# Products that FlopCounterMode takes as free. The others vanish once fused kernels are off.
_BLIND_SPOTS = {
    aten.mv: lambda matrix, vector, **_: 2 * math.prod(matrix),
    aten.addmv: lambda bias, matrix, vector, **_: 2 * math.prod(matrix),
    aten.dot: lambda a, b, **_: 2 * a[0],
    aten.vdot: lambda a, b, **_: 2 * a[0],
    aten.addbmm: lambda bias, a, b, **_: 2 * math.prod(a) * b[-1],
    aten.addmm_: lambda bias, a, b, **_: 2 * math.prod(a) * b[-1],
    aten.baddbmm_: lambda bias, a, b, **_: 2 * math.prod(a) * b[-1],
    # cdist is one product inside the kernel, with two more columns for the norms.
    aten._euclidean_dist: lambda a, b, out_shape: 2 * math.prod(out_shape) * (a[-1] + 2),
    aten._grouped_mm: _grouped,
    aten._trilinear: _trilinear,
}


def _tensors(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, torch.nn.Module | type):
        seen.add(id(value))
        if isinstance(value, Mapping):
            items = list(value.values())
        elif isinstance(value, list | tuple):
            items = list(value)
        elif dataclasses.is_dataclass(value):
            items = [getattr(value, field.name) for field in dataclasses.fields(value)]
        else:
            items = []  # a cache: its layout is the library's own affair
        for item in items:
            yield from _tensors(item, seen)


def real_run(model: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The parameters, the MACs and the output shapes of one call with fused kernels off."""
    floating = (each.dtype for each in model.parameters() if each.is_floating_point())
    args, kwargs = real_inputs((args, kwargs), next(floating, torch.float32))
    model.requires_grad_(False)
    counter = FlopCounterMode(display=False, custom_mapping=_BLIND_SPOTS)
    # Its bookkeeping by module hooks into autograd, and only the total is wanted.
    counter.mod_tracker = mock.MagicMock(parents={"Global"})
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    # mkldnn fuses recurrent layers out of the counter's sight. Its convolutions are only faster.
    is_recurrent = any(isinstance(each, torch.nn.RNNBase) for each in model.modules())
    try:
        with (
            torch.backends.mkldnn.flags(enabled=not is_recurrent, allow_tf32=None),
            sdpa_kernel(SDPBackend.MATH),
            torch.no_grad(),
            counter,
        ):
            result = model(*args, **kwargs)
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
    return {
        "params": sum(each.numel() for each in model.parameters()),
        "macs": counter.get_total_flops() // 2,
        "outputs": [list(each.shape) for each in _tensors(result, set())],
    }
