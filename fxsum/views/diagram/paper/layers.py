"""`Layer`: one box of a paper figure, and the ways to rewrite a list of them.

In every list of layers, sources come before their targets.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal[
    "input",
    "output",
    "convolution",
    "linear",
    "product",  # of two tensors, with no weights
    "attention",
    "feed forward",
    "recurrent",
    "embedding",
    "norm",
    "activation",
    "softmax",
    "pool",
    "resize",
    "reduction",
    "add",
    "multiply",
    "concatenate",
    "modulation",
    "block",
    "other",
]
JOINS = ("add", "multiply", "concatenate")
ENDS: tuple[Kind, ...] = ("input", "output")
Targets: TypeAlias = "dict[Layer, list[Layer]]"


@dataclass(slots=True, eq=False)
class Layer:
    """A layer as a paper would name it, or a block of them."""

    kind: Kind
    name: str
    nodes: Sequence[int] = ()
    path: tuple[int, ...] = ()  # the module calls around it, the outermost first
    # An attention's or a block's first source is its data, and the others are its context.
    sources: list[Layer] = field(default_factory=list)
    aside: str = ""  # what else enters, such as "positions" or "timestep"
    channels: int = 0  # of its output
    extent: tuple[int, ...] = ()  # its output's shape, less the batch and the channels
    kernel: str = ""
    width: str = ""  # the size that its label gives, as a number or as "4c"
    stride: str = ""  # as "/2"
    detail: str = ""  # as "8 heads"
    after: tuple[str, ...] = ()  # the norm and the activation that follow it
    text: str | None = None  # the user's label
    count: int = 1
    is_optional: bool = False  # only some instances of its block have it
    is_residual: bool = False  # it adds its sources, whatever else it does
    inner: Sequence[Layer] = ()  # a block's layers, between inputs and outputs of their own
    members: Sequence[Layer] = ()  # the repeats that it stands for

    @property
    def label(self) -> str:
        if self.text is not None:
            return self.text
        if self.kind == "block":
            parts = [self.name, self.kernel, self.width, self.stride, self.detail]
        else:
            name = f"{self.kernel} {self.name}" if self.kernel else capitalised(self.name)
            parts = [name, self.width, self.stride, self.detail, *self.after]
        return ", ".join(filter(None, parts))

    @property
    def is_join(self) -> bool:
        return self.kind in JOINS or self.is_residual


def capitalised(words: str) -> str:
    return words[:1].upper() + words[1:]


def stride_between(before: Sequence[int], after: Sequence[int]) -> str:
    """Return "/2" or "↑2" for a change of resolution, and nothing for what padding explains."""
    if len(before) != len(after) or not (before and all(before) and all(after)):
        return ""
    ratio = max(map(Fraction, before, after), key=lambda each: max(each, 1 / each))
    factor = round(max(ratio, 1 / ratio))
    return "" if factor == 1 else f"/{factor}" if ratio > 1 else f"↑{factor}"


def targets_of(layers: Sequence[Layer]) -> Targets:
    targets: Targets = {layer: [] for layer in layers}
    for layer in layers:
        for source in layer.sources:
            targets[source].append(layer)
    return targets


def sources_of(group: Iterable[Layer]) -> list[Layer]:
    """Return the layers outside a group that feed it, in the order of their first use."""
    inside = dict.fromkeys(group)
    feeding = (source for layer in inside for source in layer.sources)
    return [source for source in dict.fromkeys(feeding) if source not in inside]


def whole(group: Sequence[Layer], kind: Kind, name: str) -> Layer:
    """Return a layer to stand for a group, with the output of the group's last."""
    last, path = group[-1], group[-1].path
    for layer in group:
        while layer.path[: len(path)] != path:
            path = path[:-1]
    nodes = sorted(node for layer in group for node in layer.nodes)
    return Layer(kind, name, nodes, path, channels=last.channels, extent=last.extent)


def merged(layers: Sequence[Layer], groups: Mapping[Layer, Sequence[Layer]]) -> list[Layer]:
    """Return copies of the layers, with each key of `groups` in the place of its members."""
    heads = {member: head for head, members in groups.items() for member in members}
    copies = {layer: replace(layer, sources=[]) for layer in layers if layer not in heads}
    wholes = {head: replace(head, sources=[]) for head in groups}
    copies |= {member: wholes[head] for member, head in heads.items()}
    for layer in layers:
        copy = copies[layer]
        for source in map(copies.__getitem__, layer.sources):
            if source is not copy and source not in copy.sources:
                copy.sources.append(source)
    return list(dict.fromkeys(copies[layer] for layer in reversed(layers)))[::-1]


def pruned(layers: Sequence[Layer]) -> list[Layer]:
    """Drop the layers that lead to no output."""
    needed = {layer for layer in layers if layer.kind == "output"}
    for layer in reversed(layers):
        if layer in needed:
            needed.update(layer.sources)
    return [layer for layer in layers if layer in needed]


def grown(
    group: Collection[Layer], targets: Targets, accepts: Callable[[Layer], bool]
) -> list[Layer]:
    """Extend a group backwards by the layers that feed nothing else. Return it in order."""
    found = dict.fromkeys(group)
    while more := [
        layer
        for layer in sources_of(found)
        if layer.kind != "input" and accepts(layer) and found.keys() >= set(targets[layer])
    ]:
        found |= dict.fromkeys(more)
    return sorted(found, key=lambda layer: layer.nodes[-1])
