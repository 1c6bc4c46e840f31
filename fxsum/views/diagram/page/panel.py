"""`Panel`: the layers of one drawing, with the frames around its repeats."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from fxsum._utils.units import format_shape
from fxsum.views.diagram.paper.layers import ENDS, Layer, merged, targets_of


class Repeat(NamedTuple):
    """A frame around the layers of a block that is drawn in place."""

    layers: Sequence[Layer]
    times: int
    title: str


class Panel(NamedTuple):
    layers: Sequence[Layer]
    repeats: Sequence[Repeat] = ()
    has_shapes: bool = True


def opened(layers: Sequence[Layer], runs: Sequence[Layer]) -> Panel:
    """Return the layers with each of some runs of blocks drawn in place, inside a frame."""
    drawn: list[Layer] = []
    repeats = []
    exits: dict[Layer, list[Layer]] = {}
    for original, layer in zip(layers, merged(layers, {}), strict=True):
        given = [exits.get(source, [source]) for source in layer.sources]
        layer.sources = [source for sources in given for source in sources]
        if original not in runs:
            drawn.append(layer)
            continue
        inner = merged(layer.inner, {})
        entries = [each for each in inner if each.kind == "input"]
        # A block with two streams takes both from the one before it.
        outer = dict(zip(entries, layer.sources + layer.sources[-1:] * len(entries), strict=False))
        body = [each for each in inner if each.kind not in ENDS]
        for each in body:
            each.sources = list(dict.fromkeys(outer.get(s, s) for s in each.sources))
        exits[layer] = [each.sources[0] for each in inner if each.kind == "output"]
        drawn += body
        repeats.append(Repeat(body, layer.count, layer.text or ""))
    return Panel(drawn, repeats)


def shape_labels(panel: Panel) -> dict[Layer, str]:
    """Return the shapes to write after layers: only where the resolution or the length changes."""
    labels: dict[Layer, str] = {}
    known: dict[Layer, int] = {}  # the positions that a reader takes each layer's output to have
    targets = targets_of(panel.layers)
    for layer in panel.layers if panel.has_shapes else ():
        before = [known[source] for source in layer.sources]
        size = known[layer] = prod(layer.extent)
        if not layer.extent and before:
            known[layer] = before[0] if layer.kind not in ("pool", "reduction") else 1
        elif size > 1 and before and size not in before and targets[layer]:
            # A sequence's length also seems to change where it is padded or transposed.
            if not (layer.extent[1:] or layer.stride or layer.kind in ("concatenate", "block")):
                continue
            shape = layer.extent if layer.extent[1:] else (*layer.extent, layer.channels)
            labels[layer] = format_shape(shape)
    return labels
