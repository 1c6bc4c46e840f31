"""Folds norms and activations into the layers that they follow, and into a line of caption."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fxsum.views.diagram.paper.layers import Layer, capitalised, merged, targets_of, whole
from fxsum.views.diagram.paper.naming import ACTIVATIONS

_FOLLOWERS = {
    "convolution": ("norm", "activation"),
    "linear": ("norm", "activation"),
    "resize": ("norm", "activation"),
    "norm": ("activation",),
}
_NOUNS = {"convolution": "convolution", "linear": "linear layer"}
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
            is_near = layer.path[: len(later.path) - 1] == later.path[:-1]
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


def captioned(layers: Sequence[Layer], last_in_blocks: set[Layer]) -> list[str]:
    """Take the followers that a rule covers off their layers, and return the rules as sentences."""
    targets = targets_of(layers)
    sentences = []
    for kind, noun in _NOUNS.items():
        alike = [layer for layer in layers if layer.kind == kind]
        final = {layer for layer in alike if targets[layer][0].kind in ("output", "softmax")}
        summed = {layer for layer in alike if targets[layer][0].kind == "add"}
        exceptions = {
            "": set[Layer](),
            " but the last": final,
            " but the last of a branch": final | summed,
            " but the last of a block": final | summed | last_in_blocks.intersection(alike),
        }
        rules: dict[str, list[str]] = {}
        for is_activation in (False, True):
            found = {
                layer: name
                for layer in alike
                for name in layer.after
                if _is_activation(name) == is_activation
            }
            bare = set(alike) - set(found)
            but = next((words for words, those in exceptions.items() if those == bare), None)
            if but is not None and len(found) >= _LEAST_FOR_A_CAPTION:
                rules.setdefault(but, []).append(" or ".join(dict.fromkeys(found.values())))
                for layer, name in found.items():
                    layer.after = tuple(each for each in layer.after if each != name)
        for but, names in rules.items():
            verb = "follow" if names[1:] else "follows"
            sentences.append(f"{capitalised(' and '.join(names))} {verb} each {noun}{but}.")
    networks = [layer for layer in layers if layer.kind == "feed forward" and layer.after]
    if len({layer.after for layer in networks}) == 1:
        sentences.append(f"Feed-forward layers use {networks[0].after[0]}.")
        for layer in networks:
            layer.after = ()
    return sentences
