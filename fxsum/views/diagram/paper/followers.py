"""Folds norms and activations into the layers that they follow, and into a line of caption."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from fxsum.views.diagram.paper.layers import Kind, Layer, capitalised, merged, targets_of, whole
from fxsum.views.diagram.paper.naming import ACTIVATIONS

_FOLLOWERS = {
    "convolution": ("norm", "activation"),
    "linear": ("norm", "activation"),
    "resize": ("norm", "activation"),
    "norm": ("activation",),
}
_NOUNS: dict[Kind, str] = {"convolution": "convolution", "linear": "linear layer"}
_LEAST_FOR_A_CAPTION = 3


def with_followers_folded(layers: Sequence[Layer], kept: Callable[[Layer], bool]) -> list[Layer]:
    """Move each norm and activation into the `after` of the layer that feeds nothing else."""
    targets = targets_of(layers)
    groups: dict[Layer, Sequence[Layer]] = {}
    taken: set[Layer] = set()
    for layer in layers:
        group = [layer]
        for kind in () if layer in taken or layer.is_residual else _FOLLOWERS.get(layer.kind, ()):
            later, *others = targets[group[-1]]
            # One that begins another module belongs to what comes next.
            is_near = any(each.path[: len(later.path) - 1] == later.path[:-1] for each in group)
            is_plain = later.kind == kind and not (later.is_residual or kept(later))
            is_apart = layer.kind == "linear" and kind == "norm" and "batch" not in later.name
            if is_plain and is_near and not (others or is_apart):
                group.append(later)
        if group[1:]:
            joined = whole(group, layer.kind, layer.name)
            after = tuple(follower.name for follower in group[1:])
            groups[replace(layer, nodes=joined.nodes, after=after)] = group
            taken.update(group)
    return merged(layers, groups)


def _is_activation(name: str) -> bool:
    return name in ACTIVATIONS.values() or "GLU" in name


def _rule(alike: Sequence[Layer], noun: str, exceptions: Mapping[str, set[Layer]]) -> str:
    """Say which followers all of some layers have, and take those off the layers."""
    rules: dict[str, list[str]] = {}
    for is_activation in (False, True):
        found = {
            layer: name
            for layer in alike
            for name in layer.after
            if _is_activation(name) == is_activation
        }
        bare = set(alike) - set(found)
        fitting = [words for words, those in exceptions.items() if those & set(alike) == bare]
        if fitting and min(Counter(found.values()).values(), default=0) >= _LEAST_FOR_A_CAPTION:
            rules.setdefault(fitting[0], []).append(" or ".join(dict.fromkeys(found.values())))
            for layer, name in found.items():
                layer.after = tuple(each for each in layer.after if each != name)
    if not rules:
        return ""
    (but, names), *others = rules.items()
    sentence = f"{' and '.join(names)} {'follow' if names[1:] else 'follows'} each {noun}{but}"
    sentence += "".join(f", and {names[0]} all{but}" for but, names in others)
    return f"{sentence}."


def captioned(layers: Sequence[Layer], blocks: Collection[Sequence[Layer]]) -> dict[Kind, str]:
    """Take the followers that a rule covers off their layers, and return each kind's rule."""
    targets = targets_of(layers)
    in_blocks = {layer for block in blocks for layer in block}
    last_in_blocks = {block[-1] for block in blocks}
    final: set[Layer] = set()  # the layers with no weights after them
    for layer in reversed(layers):
        if all(later in final and not later.width for later in targets[layer]):
            final.add(layer)
    summed = {layer for layer in layers if {later.kind for later in targets[layer]} == {"add"}}
    exceptions = {
        "": set[Layer](),
        " but the last": final,
        " but the last of a branch": summed,
        " but the last of a block": summed | last_in_blocks,
        " but the last of a branch or a head": summed | final,
        " but the last of a block or a head": summed | last_in_blocks | final,
    }
    rules: dict[Kind, str] = {}
    for kind, noun in _NOUNS.items():
        alike = [layer for layer in layers if layer.kind == kind]
        rules[kind] = capitalised(_rule(alike, noun, exceptions))
        if rule := _rule([layer for layer in alike if layer in in_blocks], noun, exceptions):
            rules[kind] = f"{rules[kind]} In the blocks, {rule}".lstrip()
    transposed = [layer for layer in layers if layer.kind == "resize" and layer.width]
    rules["resize"] = capitalised(_rule(transposed, "transposed convolution", exceptions))
    networks = [layer for layer in layers if layer.kind == "feed forward" and layer.after]
    if len({layer.after for layer in networks}) == 1:
        rules["feed forward"] = f"Feed-forward layers use {networks[0].after[0]}."
        for layer in networks:
            layer.after = ()
    return rules


def without_leading_norms(layers: Sequence[Layer]) -> tuple[list[Layer], str]:
    """Drop the norm before each attention and feed-forward layer, if all have one. Say so."""
    targets = targets_of(layers)
    mixers = [layer for layer in layers if layer.kind in ("attention", "feed forward")]
    norms = [layer.sources[0] for layer in mixers]
    is_plain = all(n.kind == "norm" and not (n.is_residual or targets[n][1:]) for n in norms)
    if not (is_plain and norms[1:] and len({norm.label for norm in norms}) == 1):
        return list(layers), ""
    groups = {layer: [norm, layer] for layer, norm in zip(mixers, norms, strict=True)}
    return merged(layers, groups), f"{norms[0].label} precedes attention and feed-forward layers."
