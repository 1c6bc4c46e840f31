"""Finds each attention with its projections, whether it is fused or written out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from math import isqrt

from fxsum.dag.kernels import Attention
from fxsum.views.diagram.paper.layers import (
    Layer,
    Targets,
    grown,
    merged,
    pruned,
    sources_of,
    targets_of,
    whole,
)
from fxsum.views.diagram.paper.reading import Reader
from fxsum.views.diagram.streams import name_of

_PROJECTIONS = ("linear", "convolution")
_ORDERING = ("le", "ge", "lt", "gt")
_WINDOW_RANK = 6  # batch, windows and their size along two axes, and channels
_STEPS_TO_SCORES = 5


def _core(layer: Layer, targets: Targets) -> list[Layer]:
    """Return a fused attention, or a softmax of products with the product that it weighs."""
    if layer.kind == "attention":
        return [layer]
    if layer.kind != "softmax" or [later.kind for later in targets[layer]] != ["product"]:
        return []
    before = [layer]
    for _ in range(_STEPS_TO_SCORES):
        before = sources_of(before)
        if any(source.kind == "product" for source in before):
            return [layer, targets[layer][0]]
    return []


def _with_projections(core: Sequence[Layer], targets: Targets, taken: set[Layer]) -> list[Layer]:
    """Extend a core by what only feeds it, in the innermost module that has a projection."""

    def is_free_inside(host: tuple[int, ...], layer: Layer) -> bool:
        return layer.path[: len(host)] == host and layer not in taken

    if [later.kind for later in targets[core[-1]]] == ["multiply"]:  # a gate on the heads
        core = [*core, *targets[core[-1]]]
    path, group = core[0].path, list(core)
    while path and not any(layer.kind in _PROJECTIONS for layer in group):
        host, path = path, path[:-1]
        group = grown(core, targets, partial(is_free_inside, host))
    # What comes before the projections, such as a norm, is not part of the attention.
    kept: list[Layer] = []
    for layer in group:
        is_own = layer.kind in (*_PROJECTIONS, "product") or layer in core
        if is_own or any(source in kept for source in layer.sources):
            kept.append(layer)
    following = targets[core[-1]]
    if len(following) == 1 and following[0].kind in _PROJECTIONS:
        kept.append(following[0])
    return kept


class _Constants:
    """What the masks and tables that enter some operations were made from."""

    def __init__(self, reader: Reader) -> None:
        nodes, sources = reader.nodes, reader.measurements.graph.pred
        self._sources, is_data = sources, reader.streams.is_data
        self._traits: dict[int, set[str]] = {}
        for number, node in enumerate(nodes):
            # A learnt bias may compare positions too, to choose its rows.
            if node["kind"] == "operation" and not is_data[number] and not node["weights"]:
                traits = self._traits[number] = self.of([number])
                name = name_of(node)
                is_pair = len(node["inputs"]) == 2
                is_table = name == "eq" and not reader.streams.origins[number] and not is_pair
                if name in ("triu", "tril") or (name in _ORDERING and is_pair):
                    traits.add("causal")
                elif is_table and len(set(node["outputs"][0].shape) - {1}) == 1:
                    traits.update(["causal"] if node["outputs"][0].shape[-2:-1] > (1,) else [])
                elif name in ("cos", "polar"):
                    traits.add("rotary")

    def of(self, numbers: Iterable[int]) -> set[str]:
        sources = (source for number in numbers for source in self._sources[number])
        return {trait for source in sources for trait in self._traits.get(source, ())}


def _has_own_queries(group: Sequence[Layer], core: Layer, reader: Reader) -> bool:
    """Whether the queries are parameters, as in attention pooling."""
    scores = next((layer for layer in group if layer.kind == "product"), core).nodes[0]
    node, edges = reader.nodes[scores], reader.measurements.graph.pred[scores]
    constants = [
        edge["tensor"] for source, edge in edges.items() if not reader.streams.origins[source]
    ]
    return node["name"] != "baddbmm" and node["inputs"][0] in constants


def _window(numbers: Iterable[int], reader: Reader) -> int:
    """Return the sliding window of the cache that some operations write, or 0 if it has none."""
    graph = reader.measurements.graph
    cached = (reader.nodes[n] for number in numbers for n in graph[number])
    return max(
        (node["arguments"].get("window", 0) for node in cached if node["is_cache"]), default=0
    )


def _described(group: Sequence[Layer], core: Layer, reader: Reader, constants: _Constants) -> Layer:
    sources = sources_of(group)
    node = reader.nodes[core.nodes[0]]
    layer = whole(group, "attention", "self-attention")
    if sources:
        layer.extent = sources[0].extent
    start = max((source.nodes[-1] for source in sources), default=layer.nodes[0] - 1)
    numbers = [n for n in range(start + 1, core.nodes[0] + 1) if reader.streams.is_data[n]]
    nodes = [reader.nodes[number] for number in numbers]
    traits, query = constants.of(numbers), node["inputs"][0].shape
    heads = query[-3] if len(query) > 3 else 1
    if len(query) == 3:  # the heads were folded into the batch
        heads = max(query[0] // (reader.measurements.batch or 1), 1)
    layer.detail = f"{heads} heads" if heads > 1 else ""
    shared = node["inputs"][1].shape[-3] if core.kind == "attention" and query[3:] else heads
    for each in nodes:  # shared keys may have been repeated for each head of their group
        shape = each["outputs"][0].shape if each["name"] == "expand" else ()
        if len(shape) == 5 and shape[1] * shape[2] == heads:
            shared = shape[1]
    if shared < heads:
        layer.detail += f", {shared} KV head{'s' * (shared > 1)}"
    is_windowed = any(len(t.shape) == _WINDOW_RANK for each in nodes for t in each["outputs"])
    # The queries may be the values with positions added, which is still self-attention.
    is_crossed = any(
        s not in sources[0].sources or sources[0].aside != "positions" for s in sources[1:]
    )
    has_own_queries = _has_own_queries(group, core, reader)
    layer.aside = "learnt queries" if has_own_queries else "RoPE" if "rotary" in traits else ""
    if is_crossed and any(member.kind == "concatenate" for member in group):
        layer.name = "joint attention"
    elif is_crossed or has_own_queries:
        layer.name = "cross-attention"
    elif is_windowed and isqrt(query[-2]) ** 2 == query[-2]:
        is_shifted = any(each["name"] == "roll" for each in nodes)
        layer.name = "shifted window attention" if is_shifted else "window attention"
        layer.kernel = f"{isqrt(query[-2])}×{isqrt(query[-2])}"
    else:
        # A projection that feeds another, through a norm, compresses the keys and the values.
        is_latent = any(
            member.kind == "linear"
            and source.kind == "norm"
            and source in group
            and source.sources[0].kind == "linear"
            for member in group[:-1]
            for source in member.sources
        )
        layer.name = "latent attention" if is_latent else layer.name
        details = [kernel.detail for kernel in node["kernels"]]
        is_causal = any(isinstance(each, Attention) and each.is_causal for each in details)
        if is_causal or "causal" in traits or core.detail == "masked":
            layer.name = f"masked {layer.name}"
        if window := _window(numbers, reader):
            layer.name += f", window {window}"
    return layer


def _drop_masks(group: Sequence[Layer], core: Layer) -> None:
    """Cut off the inputs that reach the scores through no projection, as a float mask does."""
    if not any(layer.kind in _PROJECTIONS for layer in group[:-1]):
        return
    for layer in group:
        data = [source for source in layer.sources if source.kind != "input"]
        if data and layer.kind not in _PROJECTIONS and layer.kind != "product":
            for mask in set(layer.sources) - set(data):
                core.detail = "masked" if mask.extent[-1:] in ((), (mask.channels,)) else ""
            layer.sources = data


def with_attention(layers: Sequence[Layer], reader: Reader) -> list[Layer]:
    """Replace each attention's operations with one layer."""
    targets, constants = targets_of(layers), _Constants(reader)
    groups: dict[Layer, Sequence[Layer]] = {}
    taken: set[Layer] = set()
    for layer in layers:
        core = _core(layer, targets)
        if core and taken.isdisjoint(core):
            group = _with_projections(core, targets, taken)
            _drop_masks(group, core[0])
            groups[_described(group, core[0], reader, constants)] = group
            taken.update(group)
    layers = merged(layers, groups)
    for layer in layers:
        # A context that is a bare input needs no tower.
        given = [source for source in layer.sources[1:] if source.kind == "input"]
        if layer.kind == "attention" and given:
            layer.aside = given[0].name
            layer.sources = [source for source in layer.sources if source not in given]
    return pruned(layers)
