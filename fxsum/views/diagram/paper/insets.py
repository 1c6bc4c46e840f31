"""Chooses the insets of a figure, and writes their sizes in terms of each block's own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from fractions import Fraction
from itertools import zip_longest
from typing import NamedTuple

from fxsum.views.diagram.paper.grouping import wiring_of
from fxsum.views.diagram.paper.layers import ENDS, Layer, merged

_MOST_VARIANTS = 3


class Inset(NamedTuple):
    title: str
    layers: Sequence[Layer]


def _role(layer: Layer) -> Hashable:
    """Return what a layer is, whatever its sizes."""
    is_pointwise = set(layer.kernel.split("×")) == {"1"}
    return layer.kind, layer.name, layer.text, layer.aside, is_pointwise


def _matched(block: Layer, model: Layer) -> dict[Layer, Layer]:
    """Map the layers of `model` to those of a block that has all or some of them."""
    mine, theirs = (list(map(_role, each.inner)) for each in (block, model))
    return {
        model.inner[match.b + at]: block.inner[match.a + at]
        for match in SequenceMatcher(None, mine, theirs, autojunk=False).get_matching_blocks()
        for at in range(match.size)
    }


def _multiple(widths: Sequence[int], units: Sequence[int], symbol: str) -> str:
    """Write widths as one multiple of their units, such as "4c", if they are that."""
    ratios = {Fraction(width, unit or 1) for width, unit in zip(widths, units, strict=True)}
    ratio = ratios.pop()
    if ratios or min(ratio.numerator, ratio.denominator) != 1:
        return ""
    if ratio < 1:
        return f"{symbol}/{ratio.denominator}"
    return symbol if ratio == 1 else f"{ratio}{symbol}"


def _units(blocks: Sequence[Layer]) -> dict[Layer, int]:
    """Return each block's `c`: its first layer's width if the rest are multiples, else its own."""
    widths = {b: [int(layer.width) for layer in b.inner if layer.width.isdigit()] for b in blocks}
    firsts = {block: (found or [block.channels])[0] for block, found in widths.items()}
    is_narrowest = all(firsts[b] == min([*found, b.channels]) for b, found in widths.items())
    if is_narrowest and _multiple([b.channels for b in blocks], list(firsts.values()), "c"):
        return firsts
    return {block: block.channels for block in blocks}


def _general(model: Layer, blocks: Sequence[Layer], units: dict[Layer, int]) -> list[Layer]:
    """Return copies of a block's layers, with symbols for the sizes that its instances vary."""
    layers = merged(model.inner, {})
    matches = {block: _matched(block, model) for block in blocks}
    for layer, original in zip(layers, model.inner, strict=True):
        twins = {block: found[original] for block, found in matches.items() if original in found}
        layer.is_optional = len(twins) < len(blocks) and layer.kind not in ENDS
        layer.nodes = [node for twin in twins.values() for node in twin.nodes]
        varies = {
            size
            for size in ("width", "stride", "kernel", "detail", "after")
            if len({getattr(twin, size) for twin in twins.values()}) > 1
        }
        if "width" in varies:
            widths = [int(twin.width or 0) for twin in twins.values()]
            given = [block.inner[0].channels for block in twins]
            layer.width = _multiple(widths, [units[block] for block in twins], "c")
            layer.width = layer.width or _multiple(widths, given, "d")
        if "stride" in varies:
            layer.stride = "/s"
        if "kernel" in varies:
            layer.kernel = "k×k"
            for block, twin in twins.items():
                block.kernel = twin.kernel
        if "detail" in varies:
            layer.detail = ""
            for block, twin in twins.items():
                block.detail = twin.detail
        if "after" in varies:
            places = zip_longest(*(twin.after for twin in twins.values()), fillvalue="")
            layer.after = tuple(_either(n) if all(n) else f"optional {_either(n)}" for n in places)
    return layers


def _either(sizes: Iterable[str]) -> str:
    return " or ".join(filter(None, dict.fromkeys(sizes)))


def _when(variant: Sequence[Layer], places: dict[Layer, int]) -> str:
    """Say which of a class's blocks a variant is."""
    if any(places.values()) and {block for block in places if not places[block]} == set(variant):
        return "first of each stage"
    for period, word in (2, "second"), (3, "third"), (4, "fourth"), (6, "sixth"):
        due = [block for block in places if places[block] % period == period - 1]
        if due[: len(variant)] == list(variant) and 2 * len(variant) > len(due):
            return f"every {word} block"
    if all(block.inner[0].channels != block.channels for block in variant):
        return "where the width changes"
    if {block for block in places if block.inner[0].channels == block.channels} == set(variant):
        return "where the width stays"
    return f"{len(variant)} of the {len(places)} blocks"


def insets_of(runs: Sequence[Layer], *, most: int) -> tuple[list[Inset], list[str]]:
    """Return the insets of the runs' blocks and a caption for them, and label the runs to match.

    A class with more than `most` variants gets one inset, if one variant has the layers of all.
    With a `most` of 0, any other class shows only its commonest variant.
    """
    classes: dict[str, list[Layer]] = defaultdict(list)
    for run in runs:
        if run.inner:
            run.members = [replace(block) for block in run.members or [run]]
            classes[run.name if run.text is None else run.text].append(run)
    insets, sentences = [], []
    for name, stages in classes.items():
        places = {block: at for run in stages for at, block in enumerate(run.members)}
        units = _units(list(places))
        designs = defaultdict(list)
        for block in places:
            designs[wiring_of(block.inner, _role)].append(block)
        variants = sorted(designs.values(), key=len, reverse=True)
        fullest = max(places, key=lambda block: len(block.inner))
        is_covered = all(len(_matched(v[0], fullest)) == len(v[0].inner) for v in variants)
        if len(variants) > most and is_covered:
            variants = [[fullest, *(block for block in places if block is not fullest)]]
        room = _MOST_VARIANTS if most else 1
        if len(variants) > room:
            sentences.append(f"{name} has {len(variants)} variants; the rarer are not drawn.")
        drawings = [_general(variant[0], variant, units) for variant in variants]
        is_general = any("c" in layer.width for layers in drawings for layer in layers)
        title = f"{name}, c" if is_general else name
        for at, variant in enumerate(variants[:room]):
            insets.append(Inset(_when(variant, places) if at else title, drawings[at]))
        for run in stages:
            run.name, run.text = name, None
            run.width = str(units[run.members[-1]])
            run.kernel = _either(block.kernel for block in run.members)
            run.detail = _either(block.detail for block in run.members)
    shown = [layer for inset in insets for layer in inset.layers]
    if any("d" in layer.width for layer in shown):
        sentences.append("d is the width that enters a block.")
    if any(run.count > 1 and run.stride for stages in classes.values() for run in stages):
        sentences.append("Only the first block of a stage has a stride.")
    if any(layer.is_optional for layer in shown):
        sentences.append("Dashed: only in some blocks.")
    return insets, sentences
