"""Splits a model's layers over devices by a plan, as transformers and DTensor do."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import nn

from fxsum import _torch
from fxsum.errors import FxsumError, either, named
from fxsum.fake.conversion import Converter
from fxsum.fake.tensor import Fake, alias_of
from fxsum.what_if.collectives import Group
from fxsum.what_if.layers import features_of
from fxsum.what_if.weights import new_weight, replace_weights, resident_of


class Style(NamedTuple):
    splits: str = ""  # a layer's "outputs" or "inputs"; for an embedding its rows are its inputs
    before: str = ""  # its input is "shared" by all devices, or they "split" it
    after: str = ""  # its outputs are to "sum" or to "gather"


_COLUMNS, _ROWS = Style("outputs", "shared"), Style("inputs", "", "sum")
_STYLES = {
    **dict.fromkeys(("colwise", "packed_colwise", "unit_colwise"), _COLUMNS),
    **dict.fromkeys(("rowwise", "packed_rowwise", "embedding_rowwise"), _ROWS),
    **dict.fromkeys(
        ("colwise_gather_output", "colwise_rep", "embedding_colwise"),
        Style("outputs", "shared", "gather"),
    ),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), Style("inputs", "split", "sum")),
    "moe_tp_experts": Style("", "shared", "sum"),
    **dict.fromkeys(
        ("replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params"), Style()
    ),
}
_GIVE_A_PLAN = (
    "Give one as "
    + either(
        'tensor_parallel_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}',
        "--tensor-parallel-plan 'blocks.*.up=colwise,blocks.*.down=rowwise'",
    )
    + "."
)


def _error(problem: str, devices: int) -> FxsumError:
    message = named("tensor_parallel", devices) + f" {problem} " + _GIVE_A_PLAN
    return FxsumError(message, option="tensor_parallel", got=devices)


class _Exchange(torch.autograd.Function):
    """A collective in one direction, with what mirrors it in the other."""

    @staticmethod
    def forward(ctx: Any, x: Any, group: Group, way: str, width: int) -> Any:
        ctx.group, ctx.way, ctx.shape = group, way, x.shape
        if way == "shared":
            return alias_of(x) if isinstance(x, Fake) else x
        if way == "split":
            return x[..., :width].clone()
        kind = "all_reduce" if way == "sum" else "all_gather"
        return group.exchange(kind, x, (*x.shape[:-1], width))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (grad,) = grads
        if ctx.way == "gather":
            grad = grad[..., : ctx.shape[-1]].contiguous()
        elif ctx.way != "sum":
            kind = "all_reduce" if ctx.way == "shared" else "all_gather"
            grad = ctx.group.exchange(kind, grad, ctx.shape)
        return grad, None, None, None


class Split(NamedTuple):
    """A module under a plan, with the widths that its input is split to and its output gathered."""

    module: nn.Module
    style: Style
    inputs: int = 0
    outputs: int = 0


def _communicating(
    split: Split, group: Group, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    module, style = split.module, split.style
    x, *rest = args or (kwargs.pop(next(iter(kwargs))),)
    if isinstance(module, nn.Embedding):
        x = x.clamp(max=len(module.weight) - 1) if style.splits == "inputs" else x
    elif style.before == "split" or (style.before and x.requires_grad):
        x = _Exchange.apply(x, group, style.before, split.inputs)
    y = plain(x, *rest, **kwargs)
    width = split.outputs if style.after == "gather" else y.shape[-1]
    return _Exchange.apply(y, group, style.after, width) if style.after else y


def _own_plan(module: nn.Module, prefix: str = "") -> dict[str, Any]:
    """Return the plans that the outermost modules declare, by qualified names."""
    plan = getattr(module, "_tp_plan", None) if hasattr(type(module), "_tp_plan") else None
    plan = plan or vars(module).get("_tp_plan")
    if plan:
        return {prefix + pattern: style for pattern, style in plan.items()}
    children = (_own_plan(child, f"{prefix}{name}.") for name, child in module.named_children())
    return {pattern: style for plan in children for pattern, style in plan.items()}


def _style(given: Any, devices: int) -> Style:
    name = (
        given if isinstance(given, str) else type(given).__name__.removesuffix("Parallel").lower()
    )
    if name not in _STYLES:
        raise _error(
            f"has a plan with the style {name!r}, and knows {', '.join(_STYLES)}.", devices
        )
    style = _STYLES[name]
    # torch's own styles say where the input and the output lie.
    if style is _COLUMNS and any(at.is_replicate() for at in getattr(given, "output_layouts", ())):
        return style._replace(after="gather")
    if style is _ROWS and any(at.is_replicate() for at in getattr(given, "input_layouts", ())):
        return style._replace(before="split")
    return style


def _dimension(module: nn.Module, weight: Fake, splits: str) -> int | None:
    """Return the dimension of a weight or a bias that is split, if any."""
    is_bias = weight.dim() < 2
    if is_bias or not splits:
        return -1 if splits == "outputs" else None
    is_transposed = not isinstance(module, nn.Linear) and bool(features_of(module))
    is_transposed |= isinstance(module, nn.Embedding) or getattr(module, "is_transposed", False)
    return -1 if (splits == "outputs") == is_transposed else -2


def _planned(
    root: nn.Module, plan: Mapping[str, Any], devices: int
) -> Iterator[tuple[str, nn.Module, list[str], Style]]:
    """Yield each name that a plan matches, with its module, that one's weights and their style."""
    styles = {pattern: _style(style, devices) for pattern, style in plan.items()}
    found: dict[str, Style | None] = {}

    def style_of(name: str) -> Style | None:
        key = (
            name
            if any(re.search(r"\d", pattern) for pattern in styles)
            else re.sub(r"\d+", "0", name)
        )
        if key not in found:
            matches = (pattern for pattern in styles if fnmatchcase(name, pattern))
            found[key] = next(map(styles.get, matches), None)
        return found[key]

    for name, module in root.named_modules():
        own = [key for key, weight in vars(module)[_torch.PARAMETERS].items() if weight is not None]
        if name and (style := style_of(name)):
            yield name, module, own, style
        for key in own:
            if style := style_of(f"{name}.{key}".lstrip(".")):
                yield name, module, [key], Style(style.splits)


def _check_heads(root: nn.Module, name: str, outputs: int, devices: int) -> None:
    head = getattr(root.get_submodule(name.rpartition(".")[0]), "head_dim", None)
    if type(head) is int and outputs % head == 0 and outputs // head % devices:
        heads = outputs // head
        raise _error(
            f"cannot split the {heads} heads of {name} evenly. Pass a number that divides {heads}, "
            "or a plan that leaves them whole.",
            devices,
        )


def split_weights(
    root: nn.Module, converter: Converter, devices: int, plan: Mapping[str, Any] | None
) -> list[Split]:
    """Leave each planned weight the first device's part, and return the modules that changed."""
    splits, parts = list[Split](), dict[int, Fake]()
    for name, module, keys, style in _planned(root, plan or _own_plan(root), devices):
        inputs, outputs = features_of(module) or (0, getattr(module, "embedding_dim", 0))
        if style == _COLUMNS and inputs:
            _check_heads(root, name, outputs, devices)
        for weight in map(vars(module)[_torch.PARAMETERS].get, keys):
            if not isinstance(weight, Fake) or weight.fx_wrapper is not None:
                raise _error(f"cannot split {name}, whose weights are lazy or wrapped.", devices)
            if (dim := _dimension(module, weight, style.splits)) is not None:
                shape = list(weight.shape)
                shape[dim] = ceil(shape[dim] / devices)
                part = new_weight(converter, tuple(shape), weight.dtype, weight.requires_grad)
                resident_of(parts.setdefault(id(weight), part)).shape = tuple(weight.shape)
        if inputs and style.splits:
            width = ceil((outputs if style.splits == "outputs" else inputs) / devices)
            sizes = {"outputs": ("out_features", "nf"), "inputs": ("in_features", "nx")}
            vars(module).update({key: width for key in sizes[style.splits] if key in vars(module)})
        splits.append(Split(module, style, ceil(inputs / devices), outputs))
    if not parts:
        problem = (
            "has a plan that names no layer." if plan else "needs a plan, and the model has none."
        )
        raise _error(problem, devices)
    planned = {split.module for split in splits}
    for module in root.modules():
        if (
            isinstance(module, nn.Embedding)
            and id(module.weight) in parts
            and module not in planned
        ):
            splits.append(Split(module, _ROWS))  # it is tied to a head that is split
    for module, *_ in splits:
        if isinstance(module, nn.Embedding):
            module.padding_idx = None  # which may lie on another device
    replace_weights(root, parts)
    return splits


def add_collectives(splits: list[Split], group: Group) -> None:
    """Make the split modules exchange their inputs and outputs."""
    for split in splits:
        if split.style.before or split.style.after:
            vars(split.module)["forward"] = partial(
                _communicating, split, group, split.module.forward
            )
