"""Low-rank adapters on every linear layer, as peft's "all-linear" adds them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxsum import _torch
from fxsum.errors import FxsumError, named
from fxsum.fake.conversion import Converter
from fxsum.fake.tensor import Fake
from fxsum.what_if.layers import expert_weights, features_of, is_router, output_heads
from fxsum.what_if.weights import new_weight, resident_of

_ALPHA = 8  # peft's default


def _matrix(
    converter: Converter, inputs: int, outputs: int, whole: tuple[int, int] | None = None
) -> nn.Linear:
    """Make a trainable layer. peft keeps it in float32 whatever the model is in."""
    layer = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(layer)
    weight = new_weight(converter, (outputs, inputs), torch.float32)
    resident_of(weight).shape = whole
    vars(layer).update(in_features=inputs, out_features=outputs)
    vars(layer)[_torch.PARAMETERS].update(weight=weight, bias=None)
    return layer


def _adapted(
    plain: Callable[..., Tensor], down: nn.Linear, up: nn.Linear, *args: Any, **kwargs: Any
) -> Any:
    result = plain(*args, **kwargs)
    dtype, x = result.dtype, (*args, *kwargs.values())[0].to(down.weight.dtype)
    result = result + up(down(x)) * (_ALPHA / down.out_features)
    return result.to(dtype)


def _with_folded_weight(
    module: nn.Module,
    name: str,
    plain: Callable[..., Any],
    adapter: tuple[nn.Linear, nn.Linear],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call a module with the adapter's product added to one of its weights."""
    parameters = vars(module)[_torch.PARAMETERS]
    weight, (down, up) = parameters[name], (layer.weight for layer in adapter)
    if weight.dim() == 2:
        parameters[name] = weight + (up @ down * (_ALPHA / len(down))).to(weight.dtype)
    else:
        rows = up.view(len(up), -1, len(weight)).permute(2, 0, 1).to(weight.dtype)
        columns = down.view(len(weight), -1, down.shape[1]).to(weight.dtype)
        parameters[name] = torch.baddbmm(weight, rows, columns)
    try:
        return plain(*args, **kwargs)
    finally:
        parameters[name] = weight


def _adapt_weight(module: nn.Module, name: str, rank: int, converter: Converter) -> None:
    *experts, outputs, inputs = getattr(module, name).shape
    # Two projections in one tensor share an adapter of twice the rank.
    width = rank * (1 + ("gate_up" in name)) * (experts[0] if experts else 1)
    adapter = _matrix(converter, inputs, width), _matrix(converter, width, outputs)
    prefix = f"{name}_" if experts else ""
    vars(module)[_torch.CHILDREN].update(
        {f"{prefix}lora_A": adapter[0], f"{prefix}lora_B": adapter[1]}
    )
    vars(module)["forward"] = partial(_with_folded_weight, module, name, module.forward, adapter)


def add_adapters(root: nn.Module, rank: int, converter: Converter) -> None:
    """Freeze a model, and give each linear layer but the output head an adapter."""
    heads, modules = output_heads(root), list(root.modules())
    layers = [
        (module, features)
        for module in modules
        if module not in heads and (features := features_of(module))
    ]
    if not layers:
        raise FxsumError(
            named("lora", rank) + " needs nn.Linear layers to adapt, and this model has none.",
            option="lora",
        )
    for parameter in (*converter.parameters.values(), *root.parameters()):
        if isinstance(parameter, Fake):
            parameter.requires_grad = False
    for module, (inputs, outputs) in layers:
        # Under tensor parallelism an adapter is split as its layer is.
        base = module.weight
        whole = resident_of(base).shape if isinstance(base, Fake) else None
        rows, columns = whole or (outputs, inputs)
        if whole and not isinstance(module, nn.Linear):
            rows, columns = columns, rows
        down = _matrix(converter, inputs, rank, (rank, columns))
        up = _matrix(converter, rank, outputs, (rows, rank))
        vars(module)[_torch.CHILDREN].update(lora_A=down, lora_B=up)
        vars(module)["forward"] = partial(_adapted, module.forward, down, up)
    for module in modules:
        for name in ["weight"] if is_router(module) else dict(expert_weights(module)):
            _adapt_weight(module, name, rank, converter)
