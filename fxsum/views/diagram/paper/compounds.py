"""Finds the groups of layers that papers draw as one box, such as a feed-forward network."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import prod
from typing import TypeAlias

from fxsum.dag.records import Experts
from fxsum.views.diagram.paper.attention import with_attention
from fxsum.views.diagram.paper.layers import (
    JOINS,
    Layer,
    Targets,
    grown,
    merged,
    sources_of,
    targets_of,
    whole,
)
from fxsum.views.diagram.paper.reading import Reader
from fxsum.views.diagram.streams import name_of

Found: TypeAlias = "tuple[Layer, Sequence[Layer]] | None"

_GATES = {"SiLU": "SwiGLU", "GELU": "GEGLU", "ReLU": "ReGLU"}
_SQUASHING = ("Sigmoid", "Hard sigmoid", "Tanh", "Erf")
_WEIGHTLESS = (
    *JOINS,
    "product",
    "reduction",
    "activation",
    "softmax",
    "other",
    "modulation",
    "pool",
)
_LEAST_TANGLE = 12


def _applied(layers: Sequence[Layer], rule: Callable[[Layer, Targets], Found]) -> list[Layer]:
    """Merge the groups that a rule finds. It is given the last layer of each, the latest first."""
    targets = targets_of(layers)
    groups: dict[Layer, Sequence[Layer]] = {}
    taken: set[Layer] = set()
    for layer in reversed(layers):
        found = None if layer in taken else rule(layer, targets)
        if found and taken.isdisjoint(found[1]):
            groups[found[0]] = found[1]
            taken.update(found[1])
    return merged(layers, groups)


def _written_out(reader: Reader, last: Layer, targets: Targets) -> Found:
    """Find a norm or an activation that is written as arithmetic on one tensor."""
    if last.kind != "multiply":
        return None

    def accepts(layer: Layer) -> bool:
        is_centring = layer.name == "−" and any(s.name == "average pool" for s in layer.sources)
        return is_centring or layer.kind == "reduction" or layer.name in _SQUASHING

    group = grown([last], targets, accepts)
    if len(group) < 2 or len(sources_of(group)) > 1:
        return None
    reductions = [layer.name for layer in group if layer.kind == "reduction"]
    if reductions:
        name = "RMS norm" if reductions == ["average pool"] else "L2 norm"
        if reductions[1:]:
            name = "layer norm" if any(layer.name == "−" for layer in group) else "normalization"
        layer, source = whole(group, "norm", name), sources_of(group)[0]
        return replace(layer, channels=source.channels, extent=source.extent), group
    # x·sigmoid(1.702x) and the forms with tanh or erf all approximate GELU.
    before = reader.nodes[group[0].nodes[0] - 1]
    name = "SiLU" if group[0].name == "Sigmoid" and name_of(before) != "mul" else "GELU"
    return whole(group, "activation", "Hardswish" if "Hard" in group[0].name else name), group


def _adapter(reader: Reader, last: Layer, targets: Targets) -> Found:
    """Find a linear layer with two narrow ones beside it, as LoRA adds them."""
    if last.name != "+" or [source.kind for source in last.sources] != ["linear", "linear"]:
        return None
    for base, up in last.sources, last.sources[::-1]:
        down = up.sources[0]
        is_beside = down.kind == "linear" and down.sources == base.sources
        group = sorted([base, down, up, last], key=lambda layer: layer.nodes[-1])
        if (
            is_beside
            and down.channels < base.channels
            and not any(targets[each][1:] for each in group[:-1])
        ):
            layer = whole(group, "linear", "linear")
            return replace(layer, width=base.width, detail=f"LoRA {down.channels}"), group
    return None


def _feed_forward(reader: Reader, last: Layer, targets: Targets) -> Found:
    """Find two linear layers around an activation or a gate, on a branch that is added back."""
    if last.kind != "linear":
        return None
    inner = grown([last], targets, lambda layer: layer.kind in ("activation", "multiply", "norm"))
    firsts = sources_of(inner)
    activations = [layer.name for layer in inner if layer.kind == "activation"]
    if not activations or any(f.kind != "linear" or set(targets[f]) - set(inner) for f in firsts):
        return None
    group = sorted([*firsts, *inner], key=lambda layer: layer.nodes[-1])
    sources, later = sources_of(group), last
    while len(targets[later]) == 1 and (later is last or later.kind in ("norm", "modulation")):
        later = targets[later][0]
    if len(sources) > 1 or later.kind != "add" or later.aside:
        return None
    layer, (source,) = whole(group, "feed forward", "feed forward"), sources
    layer.channels, layer.extent = source.channels, source.extent
    if last.channels == prod(source.extent) != source.channels:
        layer.name = "token mixing"
    layer.width = str(reader.nodes[last.nodes[0]]["inputs"][0].shape[-1])
    is_gated = any(member.kind == "multiply" for member in inner)
    layer.after = (_GATES.get(activations[0], "GLU") if is_gated else activations[0],)
    return layer, group


def _excitation(reader: Reader, last: Layer, targets: Targets) -> Found:
    """Find a gate on the channels that is computed from their means."""
    if last.kind != "multiply":
        return None
    steps = ("activation", "linear", "convolution", "norm")
    gate = grown([last], targets, lambda layer: layer.kind in steps and prod(layer.extent) == 1)
    group = grown(gate, targets, lambda layer: layer.name == "average pool")
    if len(group) == len(gate) or len(gate) < 3 or len(sources_of(group)) > 1:
        return None
    return whole(group, "other", "squeeze and excite"), group


def _patch_merging(reader: Reader, last: Layer, targets: Targets) -> Found:
    """Find a linear layer over neighbouring patches that were stacked along the channels."""
    if last.kind != "linear" or len(last.extent) != 2:
        return None
    group = grown([last], targets, lambda layer: layer.kind == "norm")
    source, given = sources_of(group)[0], reader.nodes[last.nodes[0]]["inputs"][0].shape
    if prod(source.extent) != 4 * prod(last.extent) or given[-1] != 4 * source.channels:
        return None
    return replace(whole(group, "linear", "patch merging"), width=last.width, stride="/2"), group


def _positions(reader: Reader, last: Layer, targets: Targets) -> Found:
    """Find the positions that an attention adds to its queries and keys, but not to its values."""
    if last.kind != "attention":
        return None
    group = grown([last], targets, lambda layer: layer.aside == "positions")
    if not any(layer.sources[0] in last.sources for layer in group[:-1]):
        return None
    return replace(last, aside=last.aside or "positions"), group


def _modulation(reader: Reader, last: Layer, targets: Targets) -> Found:
    if last.kind != "modulation" or last.name != "shift":
        return None
    group = grown(
        [last], targets, lambda layer: layer.name == "scale" and layer.aside == last.aside
    )
    if group[1:]:
        return replace(whole(group, "modulation", "scale and shift"), aside=last.aside), group
    return replace(last, kind="add", name="+"), group


def _add_and_norm(reader: Reader, last: Layer, targets: Targets) -> Found:
    """Find the norm of a residual sum, in the module that makes the sum."""
    if last.kind != "norm" or "batch" in last.name or "group" in last.name:
        return None
    add = last.sources[0]
    is_sum = add.name == "+" and add.sources[1:] and not add.aside and targets[add] == [last]
    if not (is_sum and add.path in (last.path, last.path[:-1])):
        return None
    if any(source.kind == "embedding" for source in add.sources):
        return None
    return replace(whole([add, last], "norm", "Add & Norm"), is_residual=True), [add, last]


def _host(reader: Reader, experts: Experts) -> int | None:
    """Return the innermost call that runs both a router and a product after it."""
    nodes, calls = reader.nodes, reader.measurements.calls
    at = nodes[experts.router]["call"]
    while at and not any(nodes[n]["macs"] for n in range(experts.router, calls[at].stop)):
        at = calls[at].parent
    return at or None


def _with_experts(layers: Sequence[Layer], reader: Reader) -> list[Layer]:
    """Replace each router and its experts with one layer."""
    choices = {_host(reader, experts): experts for experts in reader.measurements.experts}
    groups: dict[Layer, Sequence[Layer]] = {}
    for host, inside in groupby(
        layers, lambda each: next((c for c in each.path if c in choices), None)
    ):
        group = list(inside)
        if host is None or any(layer.kind == "attention" for layer in group):
            continue
        choice, picks, among, _ = choices[host]
        chosen, sources = {choice}, reader.measurements.graph.pred
        for number in range(choice, reader.measurements.calls[host].stop):
            if not chosen.isdisjoint(sources[number]):
                chosen.add(number)
        products = [n for member in group for n in member.nodes if reader.nodes[n]["macs"]]
        layer = whole(group, "feed forward", f"{picks} of {among} experts")
        source = sources_of(group)[0]
        layer.channels, layer.extent = source.channels, source.extent
        if routed := [reader.nodes[n] for n in products if n in chosen]:
            layer.width = str(routed[-1]["inputs"][0].shape[-1])
            # Two products besides the router's are an expert that every token visits.
            layer.name += " + shared" if len(products) - len(routed) > 2 else ""
        groups[layer] = group
    return merged(layers, groups)


def _with_tangles_closed(layers: Sequence[Layer], reader: Reader) -> list[Layer]:
    """Put each long stretch of a module's weightless operations, such as a scan, in one box."""
    groups: dict[Layer, Sequence[Layer]] = {}
    for is_weightless, inside in groupby(
        layers, lambda layer: layer.kind in _WEIGHTLESS and not layer.stride
    ):
        stretch = list(inside)
        # The stretch may begin or end with a few layers of other modules.
        paths = Counter(layer.path for layer in stretch)
        path, most = paths.most_common(1)[0]
        own = [at for at, layer in enumerate(stretch) if layer.path == path]
        group = stretch[own[0] : own[-1] + 1]
        if is_weightless and most >= _LEAST_TANGLE:
            functions = Counter(reader.nodes[layer.nodes[0]]["function"] for layer in group)
            name = functions.most_common(1)[0][0].replace("_", " ").strip()
            layer = whole(group, "other", name or f"{len(group)} operations")
            groups[replace(layer, extent=group[0].sources[0].extent)] = group
    return merged(layers, groups)


def with_compounds(layers: Sequence[Layer], reader: Reader) -> list[Layer]:
    """Replace each well-known group of layers with one."""
    for early in _written_out, _adapter:
        layers = _applied(layers, partial(early, reader))
    layers = _with_experts(with_attention(layers, reader), reader)
    for rule in _positions, _excitation, _feed_forward, _patch_merging, _modulation, _add_and_norm:
        layers = _applied(layers, partial(rule, reader))
    return _with_tangles_closed(layers, reader)
