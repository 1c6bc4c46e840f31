"""Leaves each layer that tensor parallelism splits with the first device's part of its weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from math import ceil, prod
from typing import Any

import torch
from torch import nn

from fxsum import _torch
from fxsum.errors import FxsumError, either, named
from fxsum.fake.conversion import Converter
from fxsum.fake.tensor import Fake
from fxsum.plans.plan import Plan
from fxsum.what_if.layers import (
    Layer,
    expert_weights,
    features_of,
    has_inputs_first,
    output_heads,
    own_layers,
)
from fxsum.what_if.parallel.attention import attend_with_own_heads
from fxsum.what_if.parallel.exchanges import Split
from fxsum.what_if.parallel.plans import Pair, Styles, own_plan, without_numbers
from fxsum.what_if.parallel.styles import COLUMNS, COLUMNS_ALONE, ROWS, ROWS_ALONE, SUMMED, Style
from fxsum.what_if.weights import new_weight, replace_weights, resident_of

_LEAST_TO_PAIR = 0.02  # of the weights, in linear layers that the model's own plan leaves out
_MOST_LEFT_WHOLE = 0.1
_HEAD_COUNT = re.compile(r"(^|_)(n_?)?heads?$")
_HEAD_WIDTHS = ("head_dim", "attention_head_size", "head_size", "key_value_proj_dim")
_NAMES_LISTED = 4


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _first_names(sizes: Counter[str]) -> str:
    names = [name for name, _ in sizes.most_common()]
    return ", ".join(names[:_NAMES_LISTED]) + (" and more" if names[_NAMES_LISTED:] else "")


class Splitter:
    """Splits one copy of a model over some devices.

    `pairs` come from the graph of an earlier run. If they are None, `unplanned` names the layers to
    look for pairs among. With no graph to look in, any style gives the same bytes. `spread` has the
    experts of expert parallelism, each with the module that routes to them. They are left whole.
    """

    def __init__(
        self,
        root: nn.Module,
        converter: Converter,
        whole_plan: Plan,
        pairs: Sequence[Pair] | None,
        spread: Mapping[nn.Module, nn.Module],
    ) -> None:
        devices, plan = whole_plan.mesh.tensor, whole_plan.tensor_parallel_plan
        self.splits: list[Split] = []
        self.unplanned: dict[nn.Module, str] = {}  # what the model calls, and its layer's name
        self._converter, self._devices = converter, devices
        whole = {module for experts in spread for module in experts.modules()}
        # So are routers and latent projections, which take the same tokens as the experts do.
        whole |= {it for holder in spread.values() for it in holder.children() if features_of(it)}
        self._layers = {it.name: it for it in own_layers(root) if it.module not in whole}
        self._parts: dict[int, Fake] = {}
        self._styles: dict[str, Style] = {}
        self._query_heads: dict[nn.Module, int] = {}  # of each attention module, before the split
        declared = plan or own_plan(root)
        self._follow(Styles(declared), splits_experts=plan is None)
        rest = [name for name, layer in self._layers.items() if self._is_open(name, layer)]
        numel = sum(prod(features_of(self._layers[name].module) or ()) for name in rest)
        if plan is None and numel > _LEAST_TO_PAIR * sum(w.numel() for w in root.parameters()):
            if pairs is None:
                self.unplanned = {self._layers[name].outer: name for name in rest}
            else:
                self._pair(pairs, rest, has_own_plan=bool(declared), heads=output_heads(root))
        if whole_plan.framework.splits_vocabulary:
            self._split_vocabulary(output_heads(root))
        for name, style in self._styles.items():
            self._split_layer(self._layers[name], style)
        if not (self._parts or self.unplanned):
            problem = "has a plan that names no layer." if plan else "finds no layer to split."
            raise self._error(f"{problem} It needs a plan.")
        self._split_tied_tables()
        self.description, self.left_whole = self._account()
        replace_weights(root, self._parts)

    def _error(self, problem: str) -> FxsumError:
        example = either(
            'tensor_parallel_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}',
            "--tensor-parallel-plan 'blocks.*.up=colwise,blocks.*.down=rowwise'",
        )
        message = f"{named('tensor_parallel', self._devices)} {problem} Give one as {example}."
        return FxsumError(message, option="tensor_parallel", got=self._devices)

    def _is_open(self, name: str, layer: Layer) -> bool:
        """Whether it is a linear layer that nothing has split so far."""
        is_layer = features_of(layer.module) is not None and name not in self._styles
        return (
            is_layer
            and isinstance(layer.module.weight, Fake)
            and id(layer.module.weight) not in self._parts
        )

    def _cut(self, name: str, weight: Any, dim: int, size: int | None = None) -> None:
        """Make the first device's part of a weight."""
        if not isinstance(weight, Fake) or weight.fx_wrapper is not None:
            raise self._error(f"cannot split {name}, whose weights are lazy or wrapped.")
        shape = list(weight.shape)
        shape[dim] = size or ceil(shape[dim] / self._devices)
        part = new_weight(self._converter, tuple(shape), weight.dtype, weight.requires_grad)
        resident_of(self._parts.setdefault(id(weight), part)).shape = tuple(weight.shape)

    def _follow(self, styles: Styles, splits_experts: bool) -> None:
        for name, layer in self._layers.items():
            module, style = layer.module, styles.of(name) if name else None
            weights = vars(module)[_torch.PARAMETERS]
            own = {key: styles.of(f"{name}.{key}".lstrip(".")) for key in weights}
            if list(expert_weights(module)):
                if module is layer.outer and (splits_experts or style or any(own.values())):
                    self._split_experts(name, module, is_summed=not self._is_summed_above(name))
            elif type(module) is nn.MultiheadAttention and splits_experts:
                self._split_attention(name, module)
            elif style is not None:
                self._styles[name] = style
            else:
                for key, each in own.items():
                    if each and each.splits and weights[key] is not None:
                        is_last = each.splits == "inputs" or weights[key].dim() < 2
                        self._cut(name, weights[key], -1 if is_last else -2)

    def _is_summed_above(self, name: str) -> bool:
        while name := _parent(name):
            if self._styles.get(name, Style()).after == "sum":
                return True
        return False

    def _split_experts(self, name: str, module: nn.Module, is_summed: bool) -> None:
        """Give each device a part of every expert's hidden width."""
        *ups, (_, down) = expert_weights(module)
        if not ups:  # one layer, whose partner is not known
            return
        outputs, inputs = (-1, -2) if has_inputs_first(module) else (-2, -1)
        width = down.shape[inputs]
        part = ceil(width / self._devices)
        self._cut(name, down, inputs)
        for key, weight in ups:
            size = weight.shape[outputs] // width * part
            self._cut(name, weight, outputs, size)
            if (bias := vars(module)[_torch.PARAMETERS].get(f"{key}_bias")) is not None:
                self._cut(name, bias, -1, size)
        for key, value in vars(module).items():
            if type(value) is int and value == width and re.search("inter|expert_dim|ffn", key):
                vars(module)[key] = part
        if is_summed:
            self.splits.append(Split(module, SUMMED))

    def _split_attention(self, name: str, layer: nn.MultiheadAttention) -> None:
        if (
            layer.in_proj_weight is None
            or layer.bias_k is not None
            or layer.num_heads % self._devices
        ):
            return
        for weight in filter(torch.is_tensor, (layer.in_proj_weight, layer.in_proj_bias)):
            self._cut(name, weight, 0)
        self._styles[f"{name}.out_proj".lstrip(".")] = ROWS
        vars(layer)["forward"] = partial(attend_with_own_heads, layer)
        self.splits.append(Split(layer, Style(before="shared")))

    def _pair(
        self, pairs: Sequence[Pair], rest: list[str], has_own_plan: bool, heads: set[nn.Module]
    ) -> None:
        """Give styles to the layers that the model's own plan leaves out."""
        for pair in pairs:
            is_whole = pair.is_loose or not self._narrow_between(pair)
            self._styles |= dict.fromkeys(pair.columns, COLUMNS_ALONE if is_whole else COLUMNS)
            self._styles[pair.row] = ROWS_ALONE if is_whole else ROWS
        # An expert that no token visited is split as the others are.
        alike = {without_numbers(name): style for name, style in self._styles.items()}
        for name in rest:
            style = alike.get(without_numbers(name)) if "expert" in name else None
            if style or not has_own_plan or not pairs or self._layers[name].module in heads:
                self._styles.setdefault(name, style or COLUMNS_ALONE)
        if not has_own_plan:
            self._split_vocabulary(heads)

    def _split_vocabulary(self, heads: set[nn.Module]) -> None:
        """Split the output heads, and the tables that have their shape, by their tokens."""
        shapes = {features[::-1] for head in heads if (features := features_of(head))}
        for name, (_, module, _) in self._layers.items():
            if module in heads and features_of(module):
                self._styles.setdefault(name, COLUMNS_ALONE)
            elif isinstance(module, nn.Embedding) and tuple(module.weight.shape) in shapes:
                self._styles[name] = ROWS

    def _narrow_between(self, pair: Pair) -> bool:
        """Divide the counts of heads and the widths that a pair's modules state, if they divide."""
        names = dict.fromkeys([pair.owner, *map(_parent, pair.columns)])
        owners = [self._layers[name].module for name in names]
        sizes = [
            (vars(owner), key, value) for owner in owners for key, value in vars(owner).items()
        ]
        sizes = [size for size in sizes if type(size[2]) is int]
        heads = [size for size in sizes if _HEAD_COUNT.search(size[1])]
        width = (features_of(self._layers[pair.row].module) or (0,))[0]
        head = next((value for _, key, value in sizes if key in _HEAD_WIDTHS), 0)
        count = max((value for *_, value in heads), default=width // head if head else width)
        if count % self._devices or width % self._devices:
            return False
        if len(pair.columns) < 3 and not (heads and head) and count == width:
            return True  # no attention
        widths = [size for size in sizes if size[2] == width and size[1] not in _HEAD_WIDTHS]
        for attributes, key, value in heads + widths:
            attributes[key] = max(value // self._devices, 1)
        for owner in owners:
            for weight in vars(owner)[_torch.PARAMETERS].values():
                if weight is not None and count in weight.shape:  # one for each head
                    self._cut(pair.owner, weight, weight.shape.index(count))
        return True

    def _own_outputs(self, name: str, outputs: int) -> int:
        """Return a column layer's share. Key and value heads are repeated if there are too few."""
        parent = self._layers[_parent(name)].module
        head = getattr(parent, "head_dim", None)
        if type(head) is not int or outputs % head or outputs // head % self._devices == 0:
            return ceil(outputs / self._devices)
        heads, groups = outputs // head, vars(parent).get("num_key_value_groups", 1)
        queries = self._query_heads.setdefault(parent, heads * groups)
        if self._devices % heads or queries % self._devices or queries == heads:
            raise self._error(
                f"cannot split the {heads} heads of {name} evenly. Pass a number that divides "
                f"{heads}, or a plan that leaves them whole."
            )
        vars(parent)["num_key_value_groups"] = queries // self._devices
        return head

    def _split_layer(self, layer: Layer, style: Style) -> None:
        name, module, outer = layer
        is_table = isinstance(module, nn.Embedding)
        inputs, outputs = features_of(module) or (0, getattr(module, "embedding_dim", 0))
        is_by_columns = style.splits == "outputs"
        width = ceil((outputs if is_by_columns else inputs) / self._devices)
        if is_by_columns and inputs and style.after != "gather":
            width = self._own_outputs(name, outputs)
        is_transposed = is_table or (bool(inputs) and not isinstance(module, nn.Linear))
        for weight in vars(module)[_torch.PARAMETERS].values() if style.splits else ():
            if weight is not None and (weight.dim() > 1 or is_by_columns):
                is_last = weight.dim() < 2 or is_by_columns == is_transposed
                self._cut(name, weight, -1 if is_last else -2, width or None)
        if inputs and style.splits:
            sizes = ("out_features", "nf") if is_by_columns else ("in_features", "nx")
            vars(module).update({key: width for key in sizes if key in vars(module)})
        if outer is not module and style.splits:
            self._split_adapter(layer, is_by_columns, outputs if is_by_columns else inputs, width)
        rows = ceil(module.num_embeddings / self._devices) if is_table and not is_by_columns else 0  # type: ignore[operator]
        if is_table:
            vars(module)["padding_idx"] = None  # which may lie on another device
        self.splits.append(Split(outer, style, ceil(inputs / self._devices), outputs, rows))

    def _split_adapter(self, layer: Layer, is_by_columns: bool, whole: int, width: int) -> None:
        """Split the side of an adapter's weights that meets the split side of its layer."""
        dim, other_side = (0, "lora_A") if is_by_columns else (-1, "lora_B")
        for key, weight in layer.outer.named_parameters():
            is_side = weight.dim() > (not is_by_columns) and weight.shape[dim] == whole
            if is_side and other_side not in key and not key.startswith("base_layer"):
                self._cut(layer.name, weight, dim, width)

    def _split_tied_tables(self) -> None:
        """Split the lookup of each table that is tied to a head which is split."""
        for name, layer in self._layers.items():
            module = layer.module
            is_tied = isinstance(module, nn.Embedding) and id(module.weight) in self._parts
            if is_tied and name not in self._styles:
                self._split_layer(layer, ROWS)

    def _account(self) -> tuple[str, str]:
        """Say what was split, and name what was not if that is much of the model."""
        split, whole, seen = Counter[str](), Counter[str](), set()
        for name, layer in self._layers.items():
            is_inner = features_of(layer.module) and re.search(r"\d+\.\w+\.", name)
            label = (_parent(name) if is_inner else name).rpartition(".")[2]
            label = type(layer.module).__name__ if label.isdigit() or not label else label
            for weight in vars(layer.module)[_torch.PARAMETERS].values():
                if isinstance(weight, Fake) and id(weight) not in seen:
                    seen.add(id(weight))
                    if id(weight) in self._parts:
                        split[label] += weight.numel()
                    else:
                        whole[re.sub(r"\b\d+\b", "*", name) or label] += weight.numel()
        share = whole.total() / ((split.total() + whole.total()) or 1)
        left = (
            f"{share:.0%} of the weights: {_first_names(whole)}" if share > _MOST_LEFT_WHOLE else ""
        )
        return _first_names(split), left
