"""Gives weights the bytes that they take in a quantised checkpoint.

A quantised weight keeps its shape and compute dtype, so every count but its bytes stays.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxsum import _torch
from fxsum.dag.kernels import ComputeFormat
from fxsum.errors import FxsumError, named
from fxsum.fake.storage import Storage, Timeline
from fxsum.fake.tensor import Fake
from fxsum.model.blocks import repeated_blocks
from fxsum.model.subject import Subject
from fxsum.plans.plan import Plan
from fxsum.what_if.layers import (
    Layer,
    expert_weights,
    features_of,
    has_inputs_first,
    output_heads,
    own_layers,
    pretrained_models,
)
from fxsum.what_if.quantisation.names import CheckpointNames, Patterns
from fxsum.what_if.quantisation.recipes import (
    Config,
    Recipe,
    method_of,
    recipe_named,
    recipe_of,
    stated_in,
)

# On a model that was made from a file: each parameter's format and bytes there, by its name.
STORED_AS = "fxsum_stored_as"
_MOST_ROWS_WITHOUT_UNPACKING = 4  # bitsandbytes has a kernel that reads packed weights for so few


class _PackedLinear(torch.autograd.Function):
    """A product that keeps no unpacked weight, and unpacks it again for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, weight: Tensor, about: Any) -> Any:
        ctx.weight, (ctx.timeline, unpacks, ctx.is_transposed) = weight, about
        if unpacks and prod(x.shape[:-1]) > _MOST_ROWS_WITHOUT_UNPACKING:
            _unpacked = _room_for(weight, ctx.timeline)
        return nn.functional.linear(x, weight.t() if ctx.is_transposed else weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (grad,), weight, for_input = grads, ctx.weight, None
        if ctx.needs_input_grad[0]:
            _unpacked = _room_for(weight, ctx.timeline)
            for_input = grad @ (weight.t() if ctx.is_transposed else weight).to(grad.dtype)
        for_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
        return for_input, for_bias, None, None


def _room_for(weight: Any, timeline: Timeline) -> Storage:
    return Storage(weight.fx_layout.info.nbytes, weight.fx_storage.contents, timeline)


def _packed_forward(layer: Any, about: Any, input: Tensor) -> Any:
    weight, bias = layer.weight, layer.bias
    x, bias = input.to(weight.dtype), None if bias is None else bias.to(weight.dtype)
    return _PackedLinear.apply(x, bias, weight, about).to(input.dtype)


def _pack(weight: Fake, label: str, nbytes: int, compute_format: ComputeFormat = "") -> None:
    resident = weight.fx_storage.resident
    assert resident is not None
    resident.nbytes, resident.stored_as = nbytes, label
    resident.compute_format = compute_format
    resident.element_bytes = nbytes / max(weight.fx_layout.numel, 1)
    weight.requires_grad &= label.startswith(("float", "bfloat"))


def _is_dense(weight: Any) -> bool:
    """Whether it is a plain floating weight, and not one that is quantised already."""
    is_float = isinstance(weight, Fake) and weight.is_floating_point() and weight.itemsize > 1
    is_plain = is_float and weight.fx_wrapper is None and "quant_state" not in vars(weight)
    return is_plain and not weight.fx_storage.resident.stored_as


def _skipped_by_transformers(model: Any, skipped: Sequence[str] | None) -> set[nn.Module]:
    """Ask transformers which of a model's modules it would not give to bitsandbytes."""
    quantizer = import_module("transformers.quantizers.base").HfQuantizer
    converts = import_module("transformers.quantizers.quantizers_utils").should_convert_module
    kept = quantizer.get_modules_to_not_convert(model, skipped, model._keep_in_fp32_modules)
    kept = [name.replace(".base_layer", "").replace(".original_module", "") for name in kept]
    layers = [layer for layer in own_layers(model) if features_of(layer.module)]
    return {
        module
        for name, module, _ in layers
        if not converts(name, kept)
        or (isinstance(module, nn.Linear) and type(module) is not nn.Linear)
    }


def _left_alone(root: Any, recipe: Recipe) -> set[nn.Module]:
    """Return the modules that a quantiser does not touch, whatever its rules say."""
    heads, modules = output_heads(root), dict(root.named_modules())
    alone = set() if recipe.has_head else set(heads)
    if recipe.is_bitsandbytes:
        skipped = Patterns(recipe.skipped or ())
        alone |= {module for name, module in modules.items() if skipped.match(name)}
        # bitsandbytes replaces layers, and this one is never called.
        alone |= {it.out_proj for it in modules.values() if isinstance(it, nn.MultiheadAttention)}
        for model in pretrained_models(root):
            alone = alone - set(model.modules()) | _skipped_by_transformers(model, recipe.skipped)
    tables = {id(table.weight) for table in modules.values() if isinstance(table, nn.Embedding)}
    in_float32 = getattr(root, "_keep_in_fp32_modules", None) or ()
    for name, module in modules.items():
        is_tied = id(getattr(module, "weight", None)) in tables and not recipe.has_tables
        if is_tied or not set(name.split(".")).isdisjoint(in_float32):
            alone.add(module)
    if recipe.is_decoder_only:
        has_towers = hasattr(getattr(root, "config", None), "text_config")
        blocks = repeated_blocks(root.get_decoder() if has_towers else root)
        inside = {module for block in blocks for module in block.modules()}
        alone |= set(modules.values()) - inside - heads if blocks else set()
    return alone


def _pack_experts(layer: Layer, key: str, recipe: Recipe, names: CheckpointNames) -> bool:
    """Pack a stacked weight as the layers of single experts are, which a checkpoint has."""
    weight = vars(layer.module)[_torch.PARAMETERS][key]
    count, outputs, inputs = weight.shape
    if has_inputs_first(layer.module):
        outputs, inputs = inputs, outputs
    parts, stems = names.expert_layers(f"{layer.name}.{key}"), names.of(layer.name)
    told_apart = count if recipe.tells_experts_apart else 1
    formats = [
        recipe.format_of([*stems, *(f"{stem}.{expert}.{part}" for stem in stems)])
        for expert in range(told_apart)
        for part in parts
    ]
    if not any(formats):
        return False
    rows = outputs // len(parts)
    sizes = (
        each.stored_bytes(rows, inputs) if each else rows * inputs * weight.itemsize
        for each in formats
    )
    first = next(filter(None, formats))
    _pack(weight, first.name, sum(sizes) * count // told_apart, first.compute_format)
    return True


def _apply(root: nn.Module, recipe: Recipe, timeline: Timeline, plan: Plan) -> int:
    """Pack what the recipe names, and return how many weights that is."""
    alone, names, count = _left_alone(root, recipe), CheckpointNames(root), 0
    layers = [layer for layer in own_layers(root) if layer.module not in alone]
    stacked = [(layer, *found) for layer in layers for found in expert_weights(layer.module)]
    for layer, key, weight in () if recipe.is_bitsandbytes else stacked:
        count += _is_dense(weight) and _pack_experts(layer, key, recipe, names)
    module: Any
    for name, module, _ in () if stacked and recipe.prefers_experts else layers:
        is_table = recipe.has_tables and isinstance(module, nn.Embedding)
        features = module.weight.shape[::-1] if is_table else features_of(module)
        format = recipe.format_of(names.of(name)) if features else None
        if not (features and format and _is_dense(module.weight)):
            continue
        # Autocast overrides bitsandbytes' compute dtype.
        multiplied = "" if format.unpacks and plan.autocast else format.compute_format
        _pack(module.weight, format.name, format.stored_bytes(features[1], features[0]), multiplied)
        count += 1
        is_transposed = not isinstance(module, nn.Linear)
        is_plain = not is_table and (is_transposed or type(module).forward is nn.Linear.forward)
        if is_plain and (plan.is_training or format.unpacks):
            about = timeline, format.unpacks, is_transposed
            vars(module)["forward"] = partial(_packed_forward, module, about)
    return count


def _own_config(subject: Subject) -> tuple[nn.Module, Config] | None:
    """Find the outermost module whose config asks for quantisation that was not yet done."""
    for module in subject.modules.values():
        own = vars(module)
        config = own.get("config") or own.get("_internal_dict")  # transformers', diffusers'
        if config is None or "base_model" in own[_torch.CHILDREN]:  # peft's wrapper borrows it
            continue
        if own.get("hf_quantizer") is not None:
            return None
        if found := stated_in(getattr(config, "__dict__", {})):
            return module, found
    return None


class Quantised(NamedTuple):
    weights: int  # how many were packed
    is_bitsandbytes: bool = False
    unknown_method: str = ""


def quantise(subject: Subject, timeline: Timeline, plan: Plan) -> Quantised:
    """Apply `quantize=`, or else what the model's file or config says."""
    if plan.quantize:
        named_recipe = recipe_named(plan.quantize)
        if count := _apply(subject.root, named_recipe, timeline, plan):
            return Quantised(count, named_recipe.is_bitsandbytes)
        raise FxsumError(
            named("quantize", plan.quantize) + " needs linear layers or experts that are not "
            "quantised already, and this model has none.",
            option="quantize",
        )
    stored_as, count = vars(subject.root).get(STORED_AS, {}), 0
    for name, weight in subject.root.named_parameters() if stored_as else ():
        if name in stored_as and isinstance(weight, Fake):
            _pack(weight, *stored_as[name])
            count += not weight.requires_grad
    if (found := _own_config(subject)) is None:
        return Quantised(count)
    owner, config = found
    if (recipe := recipe_of(config)) is None:
        return Quantised(0, unknown_method=method_of(config))
    return Quantised(_apply(owner, recipe, timeline, plan), recipe.is_bitsandbytes)
