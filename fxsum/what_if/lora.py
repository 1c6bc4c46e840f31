"""Low-rank adapters on every linear layer, as peft's "all-linear" adds them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from fxsum import _torch
from fxsum.errors import FxsumError, named
from fxsum.fake.conversion import Converter
from fxsum.fake.tensor import Fake
from fxsum.what_if.layers import (
    expert_weights,
    features_of,
    output_heads,
    own_layers,
    pretrained_models,
)
from fxsum.what_if.weights import new_weight, replace_weights, resident_of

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
    width = rank * (experts[0] if experts else 1)
    adapter = _matrix(converter, inputs, width), _matrix(converter, width, outputs)
    prefix = f"{name}_" if experts else ""
    vars(module)[_torch.CHILDREN].update(
        {f"{prefix}lora_A": adapter[0], f"{prefix}lora_B": adapter[1]}
    )
    vars(module)["forward"] = partial(_with_folded_weight, module, name, module.forward, adapter)


def _weights_that_peft_adapts(model: Any, rank: int) -> Iterator[tuple[nn.Module, str, int]]:
    """Yield the bare weights that "all-linear" covers, such as experts, with their ranks."""
    config = import_module("peft").LoraConfig(r=rank, target_modules="all-linear")
    conversion = import_module("peft.utils.transformers_weight_conversion")
    conversion.convert_peft_config_for_transformers(config, model, None)
    targets = tuple(f".{target}" for target in config.target_parameters or ())
    for layer in own_layers(model):
        for key in () if features_of(layer.module) else vars(layer.module)[_torch.PARAMETERS]:
            if (name := f".{layer.name}.{key}").endswith(targets):
                ranks = (
                    own for text, own in config.rank_pattern.items() if re.fullmatch(text, name)
                )
                yield layer.module, key, next(ranks, rank)


def _is_frozen(module: nn.Module) -> bool:
    return not any(weight.requires_grad for weight in module.parameters())


def _references(root: nn.Module, is_function: bool) -> set[nn.Module]:
    """Return the modules of each frozen model that runs beside one that trains, as in DPO."""
    models = [] if isinstance(root, nn.Sequential) else list(root.children())
    trained = {type(model) for model in models if not _is_frozen(model)}
    frozen = filter(_is_frozen, models) if trained else ()
    beside = (
        model
        for model in frozen
        if is_function or (type(model) in trained and any(model.children()))
    )
    return {module for model in beside for module in model.modules()}


def has_adapters(root: nn.Module) -> bool:
    tables = (vars(module)[_torch.CHILDREN] for module in root.modules())
    return any("lora_A" in children or "base_layer" in children for children in tables)


def prepare_for_qlora(root: nn.Module, converter: Converter) -> None:
    """Cast the weights that are not quantised to float32, as peft's preparation for QLoRA does."""
    wider = {}
    for weight in root.parameters():
        is_half = isinstance(weight, Fake) and weight.dtype in (torch.float16, torch.bfloat16)
        if is_half and not (resident := resident_of(weight)).stored_as:  # type: ignore[arg-type]
            new = new_weight(converter, tuple(weight.shape), torch.float32, weight.requires_grad)
            resident_of(new).shape, wider[id(weight)] = resident.shape, new
    replace_weights(root, wider)
    converter.dtype = torch.float32  # floating inputs follow


def add_adapters(root: nn.Module, rank: int, converter: Converter, is_function: bool) -> bool:
    """Freeze a model, and give each linear layer but the output head an adapter.

    Returns False if the model has stacked experts, and peft is not there to say what they get.
    """
    left_alone = output_heads(root) | _references(root, is_function)
    layers = [
        (module, features)
        for _, module, _ in own_layers(root)
        if module not in left_alone and (features := features_of(module))
    ]
    models = [model for model in pretrained_models(root) if model not in left_alone]
    mixtures = [
        model for model in models if any(list(expert_weights(each)) for each in model.modules())
    ]
    can_ask = not mixtures or find_spec("peft") is not None
    bare = [
        found for model in mixtures if can_ask for found in _weights_that_peft_adapts(model, rank)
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
    for module, name, own_rank in bare:
        _adapt_weight(module, name, own_rank, converter)
    return can_ask
