"""Gives weights the bytes that they take in a quantised checkpoint.

A quantised weight keeps its shape and compute dtype, so every count but its bytes stays.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from fxsum.fake.storage import Storage, Timeline
from fxsum.fake.tensor import Fake
from fxsum.model.blocks import repeated_blocks
from fxsum.model.subject import Subject
from fxsum.what_if.layers import expert_weights, features_of, output_heads
from fxsum.what_if.recipes import Config, Recipe, method_of, recipe_named, recipe_of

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
    return _PackedLinear.apply(input, layer.bias, layer.weight, about)


def _pack(weight: Fake, label: str, nbytes: int) -> None:
    resident = weight.fx_storage.resident
    assert resident is not None
    resident.nbytes, resident.stored_as = nbytes, label
    resident.element_bytes = nbytes / max(weight.fx_layout.numel, 1)
    weight.requires_grad &= label.startswith(("float", "bfloat"))


def _is_dense(weight: Any) -> bool:
    """Whether it is a plain floating weight, and not one that is quantised already."""
    is_float = isinstance(weight, Fake) and weight.is_floating_point() and weight.itemsize > 1
    return is_float and weight.fx_wrapper is None and "quant_state" not in vars(weight)


def _left_alone(root: Any, recipe: Recipe) -> set[nn.Module]:
    """Return the modules that no quantiser touches, whatever its lists say."""
    heads, modules = output_heads(root), dict(root.named_modules())
    alone = set() if recipe.has_head else heads
    tables = {id(table.weight) for table in modules.values() if isinstance(table, nn.Embedding)}
    in_float32 = getattr(root, "_keep_in_fp32_modules", None) or ()
    for name, module in modules.items():
        is_tied = id(getattr(module, "weight", None)) in tables
        if is_tied or not set(name.split(".")).isdisjoint(in_float32):
            alone.add(module)
    if recipe.is_decoder_only:
        has_towers = hasattr(getattr(root, "config", None), "text_config")
        blocks = repeated_blocks(root.get_decoder() if has_towers else root)
        inside = {module for block in blocks for module in block.modules()}
        alone |= set(modules.values()) - inside - heads if blocks else set()
    return alone


def _matrices(root: nn.Module, recipe: Recipe) -> Iterator[tuple[str, Any, Fake, int, int]]:
    """Yield each weight that may be packed, after its module and before its outputs and inputs."""
    alone = _left_alone(root, recipe)
    modules = [(name, module) for name, module in root.named_modules() if module not in alone]
    experts = [
        (name, module, weight, weight.shape[1], weight.shape[2])
        for name, module in modules
        for _, weight in expert_weights(module)
    ]
    yield from experts
    for name, module in () if experts and recipe.prefers_experts else modules:
        if features := features_of(module):
            yield name, module, module.weight, features[1], features[0]


def _apply(root: nn.Module, recipe: Recipe, timeline: Timeline, is_training: bool) -> int:
    """Pack what the recipe names, and return how many weights that is."""
    count = 0
    for name, module, weight, outputs, inputs in list(_matrices(root, recipe)):
        format = recipe.format_of(name)
        if format is None or not _is_dense(weight):
            continue
        if getattr(module, "is_transposed", False):
            outputs, inputs = inputs, outputs
        _pack(weight, format.name, prod(weight.shape[:-2]) * format.stored_bytes(outputs, inputs))
        count += 1
        is_transposed = weight.dim() == 2 and not isinstance(module, nn.Linear)
        is_plain = is_transposed or type(module).forward is nn.Linear.forward
        if is_plain and (is_training or format.unpacks):
            about = timeline, format.unpacks, is_transposed
            vars(module)["forward"] = partial(_packed_forward, module, about)
    return count


def _own_config(subject: Subject) -> tuple[nn.Module, Config] | None:
    """Find the outermost module whose config asks for quantisation that was not yet done."""
    for module in subject.modules.values():
        own = vars(module)
        config = own.get("config") or own.get("_internal_dict")  # transformers', diffusers'
        if config is None:
            continue
        if own.get("hf_quantizer") is not None:
            return None
        found: Any = getattr(config, "__dict__", {}).get("quantization_config")
        found = found.to_dict() if hasattr(found, "to_dict") else found
        if found is not None and isinstance(found, Mapping) and found:
            return module, found
    return None


def quantise(subject: Subject, timeline: Timeline, options: Mapping[str, Any]) -> tuple[int, str]:
    """Apply `quantize=`, or else what the model's file or config says.

    Returns the number of weights that were packed, and the config's method if it is unknown.
    """
    is_training, count = options["mode"] == "train", 0
    if options["quantize"]:
        return _apply(subject.root, recipe_named(options["quantize"]), timeline, is_training), ""
    stored_as = vars(subject.root).get(STORED_AS, {})
    for name, weight in subject.root.named_parameters() if stored_as else ():
        if name in stored_as and isinstance(weight, Fake):
            _pack(weight, *stored_as[name])
            count += not weight.requires_grad
    if (found := _own_config(subject)) is None:
        return count, ""
    owner, config = found
    recipe = recipe_of(config)
    if recipe is None:
        return 0, method_of(config)
    return _apply(owner, recipe, timeline, is_training), ""
