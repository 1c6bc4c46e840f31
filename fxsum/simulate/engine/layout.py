"""How an engine spreads a decoder over GPUs, and the part of it that one GPU holds."""

from __future__ import annotations

from collections import Counter
from itertools import accumulate, pairwise
from math import ceil
from typing import NamedTuple

from fxsum.errors import FxsumError, named
from fxsum.simulate.engine.decoder import (
    Attention,
    Cache,
    Decoder,
    Linear,
    Mixture,
    Part,
    Scan,
)

_MXFP4_TILE = 256, 64  # the kernels for such experts pad the hidden size and the ffn to these


class Layout(NamedTuple):
    tensor_parallel: int = 1
    expert_parallel: int = 1  # the GPUs of a stage over which whole experts are spread
    pipeline_parallel: int = 1
    devices: int = 1  # replicas, each with its own requests

    @property
    def gpus(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.devices

    @property
    def coupled(self) -> int:
        """The replicas that share their experts, and so step together."""
        return max(self.expert_parallel // self.tensor_parallel, 1)


class Stage(NamedTuple):
    """One GPU's share of a pipeline stage. Parts and caches have that GPU's sizes."""

    layers: int
    parts: Counter[Part]
    caches: tuple[Cache, ...]
    weight_bytes: int
    is_last: bool


def fault_of(decoder: Decoder, layout: Layout) -> FxsumError | None:
    """Return the error that says why an engine would refuse a layout, if it would."""

    def fault(option: str, problem: str) -> FxsumError:
        value = getattr(layout, option)
        return FxsumError(f"{named(option, value)} {problem}.", option=option, got=value)

    tensor, expert, layers = layout.tensor_parallel, layout.expert_parallel, len(decoder.layers)
    for part in decoder.parts:
        if not isinstance(part, Attention):
            continue
        if part.heads % tensor or (part.kv_heads % tensor and tensor % part.kv_heads):
            heads = f"{part.heads} heads, with {part.kv_heads} for keys and values"
            return fault(
                "tensor_parallel", f"cannot split {heads}. Pass a number that divides them"
            )
    if layout.pipeline_parallel > layers:
        return fault("pipeline_parallel", f"is more than the {layers} layers. Pass fewer stages")
    if expert > max(decoder.experts, 1):
        has = f"has {decoder.experts or 'no'} experts to spread"
        return fault("expert_parallel", f"is too many: {decoder.name} {has}. Pass fewer")
    if (tensor * layout.devices) % expert or (tensor % expert and expert % tensor):
        product = f"{named('tensor_parallel', tensor)} times {named('devices', layout.devices)}"
        return fault("expert_parallel", f"does not fit {product}. Pass that product, or 1")
    return None


def _padded(size: int, tile: int) -> int:
    return ceil(size / tile) * tile


def share_of(part: Linear, tensor: int) -> Linear:
    """Split a product. Key and value heads are repeated if there are fewer than devices."""
    if part.split == "rows":
        return part._replace(inner=ceil(part.inner / tensor))
    if part.split == "whole":
        return part
    own = part.kv_columns // min(tensor, part.kv_heads)
    return part._replace(columns=ceil((part.columns - part.kv_columns) / tensor) + own)


def _own_part(part: Part, layout: Layout) -> Part:
    tensor = layout.tensor_parallel
    if isinstance(part, Linear):
        return share_of(part, tensor)
    if isinstance(part, Attention):
        return part._replace(heads=part.heads // tensor, kv_heads=ceil(part.kv_heads / tensor))
    if isinstance(part, Scan):
        return Scan(ceil(part.state_bytes / tensor), ceil(part.width / tensor))
    if isinstance(part, Mixture):  # `among` stays whole, as the router sees them all
        hidden, ffn = part.hidden, ceil(part.ffn / max(tensor // layout.expert_parallel, 1))
        if part.packing.format == "mxfp4":
            hidden, ffn = map(_padded, (hidden, ffn), _MXFP4_TILE)
        return part._replace(hidden=hidden, ffn=ffn)
    return part


def _own_cache(cache: Cache, tensor: int) -> Cache:
    if cache.kind == "recurrent":
        return cache._replace(fixed_bytes=ceil(cache.fixed_bytes / tensor))
    heads = ceil(cache.heads / tensor)
    return cache._replace(elements=cache.elements * heads // cache.heads, heads=heads)


def _bytes_of(part: Part, layout: Layout) -> int:
    if isinstance(part, Mixture):
        return part._replace(among=ceil(part.among / layout.expert_parallel)).nbytes
    return part.nbytes if isinstance(part, Linear) else 0


def _layer_counts(layers: int, stages: int) -> list[int]:
    """Deal out the layers. Those left over go to the stages before the last, which has the head."""
    each, rest = divmod(layers, stages)
    return [each + (stages - 1 - rest <= stage < stages - 1) for stage in range(stages)]


def stages_of(decoder: Decoder, layout: Layout) -> list[Stage]:
    tensor, total = layout.tensor_parallel, len(decoder.layers)
    stages = []
    for start, stop in pairwise(
        accumulate(_layer_counts(total, layout.pipeline_parallel), initial=0)
    ):
        layers = decoder.layers[start:stop]
        parts = Counter(_own_part(part, layout) for layer in layers for part in layer.parts)
        nbytes = sum(count * _bytes_of(part, layout) for part, count in parts.items())
        nbytes = round(nbytes * decoder.distinct_share)
        nbytes += decoder.other_bytes * len(layers) // total
        if start == 0:
            nbytes += (decoder.table_bytes + decoder.tower_bytes) // tensor
        if stop == total and not (decoder.is_tied and start == 0):
            nbytes += share_of(decoder.head, tensor).nbytes
        caches = tuple(_own_cache(cache, tensor) for layer in layers for cache in layer.caches)
        stages.append(Stage(len(layers), parts, caches, nbytes, stop == total))
    return stages
