"""The memory of one GPU, and the pages that requests take of what is left for the cache.

This follows vLLM 0.19's `v1/core/kv_cache_utils.py` and `v1/kv_cache_interface.py`.
"""

from __future__ import annotations

from collections import Counter
from math import ceil
from statistics import fmean
from typing import NamedTuple

from fxsum.dag.caches import CacheKind
from fxsum.simulate.engine.decoder import (
    ELEMENT_BYTES,
    Attention,
    Cache,
    Decoder,
    Linear,
    Mixture,
    Part,
)
from fxsum.simulate.engine.layout import Layout, Stage
from fxsum.simulate.engine.settings import Settings

_PAGE_TOKENS = 16
_NEARLY_AS_MANY = 1.5  # within this ratio, the fewer layers are padded to the more
_SAMPLER_COPIES = 3  # of the logits in float32: as they are, their softmax, and the noise
_STREAM_COPIES = 4  # alive beside a product: the embeddings, the residual, an input and an output
_LATENT_WORKSPACE_TOKENS = 65_536  # of a latent cache, expanded at once for a prefill
_USUAL_MULTIPROCESSORS = 128
# From vLLM 0.19's logs for Llama 3.1 8B on H100s: the libraries' workspaces inside torch, what
# lies outside torch, and the buffers of tensor parallelism's all-reduces.
_WORKSPACE_BYTES = round(0.05 * 2**30)
_OUTSIDE_BYTES = round(0.25 * 2**30)
_COMMUNICATOR_BYTES = round(1.85 * 2**30)
_AGES = 16  # at which a request's pages are sampled for their mean


class _Group(NamedTuple):
    """A kind of layer. All of its layers take their pages together."""

    kind: CacheKind
    limit: int | None
    page_tokens: int

    def pages(self, length: int, new_tokens: int) -> int:
        """Count the most pages that a sequence holds while a step adds `new_tokens` to it."""
        if self.kind == "recurrent":
            return 1
        if self.limit is None:
            return ceil(length / self.page_tokens)
        if self.kind == "chunk":
            return ceil(min(self.limit + new_tokens, length) / self.page_tokens)
        # A window need not start where a page does.
        return ceil(min(self.limit - 1 + new_tokens, length) / self.page_tokens) + 1


def _paging(caches: tuple[Cache, ...], element_bytes: int) -> dict[_Group, int]:
    """Return each kind of layer, and the bytes of one page for all such layers with any padding."""

    def entry_bytes(cache: Cache) -> int:
        return cache.elements * element_bytes + cache.fixed_bytes

    kinds = {(cache.kind, cache.limit) for cache in caches}
    # vLLM 0.19 has no compressed cache, so how one would be padded is not known.
    if len(kinds) < 2 or any(cache.stride > 1 for cache in caches):
        unpadded = Counter[_Group]()
        for cache in caches:
            entries = 1 if cache.kind == "recurrent" else _PAGE_TOKENS
            group = _Group(cache.kind, cache.limit, entries * cache.stride)
            unpadded[group] += entries * entry_bytes(cache)
        return unpadded
    # Every layer's page has one size, which also holds a recurrent state.
    page = _PAGE_TOKENS * max(entry_bytes(cache) for cache in caches if cache.kind != "recurrent")
    states = (cache.fixed_bytes for cache in caches if cache.kind == "recurrent")
    page *= ceil(max(states, default=page) / page)
    layers = Counter(_Group(each.kind, each.limit, page // entry_bytes(each)) for each in caches)
    # And each kind is padded to whole groups, all of one count of layers.
    fewest, most = min(layers.values()), max(layers.values())
    size = most if most < _NEARLY_AS_MANY * fewest else fewest
    return {group: ceil(count / size) * size * page for group, count in layers.items()}


def _expert_workspace(part: Mixture, tokens: int) -> int:
    """Count the elements of the two buffers that every pick of an expert passes through."""
    return tokens * part.picks * (max(part.ffn, part.hidden) + max(2 * part.ffn, part.hidden))


def _activation_bytes(decoder: Decoder, stage: Stage, layout: Layout, settings: Settings) -> int:
    """Return the peak of the fullest step: that of its widest layer, or that of its sampler."""
    size, tokens = ELEMENT_BYTES[decoder.dtype], settings.max_batched_tokens

    def elements(part: Part) -> int:
        if isinstance(part, Linear):  # with the activation that follows
            return tokens * part.columns * 3 // 2
        if isinstance(part, Mixture) and part.packing.format == "mxfp4":
            return _expert_workspace(part, tokens * layout.coupled)
        if isinstance(part, Attention) and part.kind == "latent" and part.stride == 1:
            expanded = max(8 * settings.length, 4 * _PAGE_TOKENS * settings.max_sequences)
            widths = part.key_width + part.value_width - (part.latent_width - part.latent_values)
            return min(expanded, _LATENT_WORKSPACE_TOKENS) * part.heads * widths
        return 0

    stream = tokens * decoder.hidden * size
    peak = _STREAM_COPIES * stream + size * max(map(elements, stage.parts))
    if stage.is_last:
        rows = min(settings.max_sequences, tokens)
        top_k_rows = min(settings.gpu.multiprocessors or _USUAL_MULTIPROCESSORS, rows)
        sampler = decoder.head.columns * (rows * (size + 4 * _SAMPLER_COPIES) + 4 * top_k_rows)
        peak = max(peak, stream + sampler + _WORKSPACE_BYTES)
    # All layers share one workspace for their experts, and it is never freed. MXFP4's is.
    kept = (
        _expert_workspace(part, tokens * layout.coupled)
        for part in stage.parts
        if isinstance(part, Mixture) and part.packing.format != "mxfp4"
    )
    return peak + size * max(kept, default=0)


class Pool:
    """The memory of one GPU of a stage."""

    def __init__(self, decoder: Decoder, stage: Stage, layout: Layout, settings: Settings) -> None:
        self._settings = settings
        self.weight_bytes = stage.weight_bytes
        self.activation_bytes = _activation_bytes(decoder, stage, layout, settings)
        self.outside_bytes = _OUTSIDE_BYTES
        if layout.tensor_parallel > 1 or layout.expert_parallel > 1:
            self.outside_bytes += _COMMUNICATOR_BYTES
        self.allowed_bytes = int(settings.gpu.memory_bytes * settings.memory_utilization)
        self.taken_bytes = self.weight_bytes + self.activation_bytes + self.outside_bytes
        self.nbytes = max(self.allowed_bytes - self.taken_bytes, 0)
        self._page_bytes = _paging(stage.caches, ELEMENT_BYTES[settings.cache_dtype])
        self.request_bytes = self._held_bytes(settings.length, settings.max_batched_tokens)

    def _held_bytes(self, length: int, new_tokens: int) -> int:
        pages = self._page_bytes.items()
        return sum(nbytes * group.pages(length, new_tokens) for group, nbytes in pages)

    @property
    def max_concurrency(self) -> float:
        """The whole requests that the pool holds, as vLLM logs it."""
        return self.nbytes / max(self.request_bytes, 1)

    @property
    def most_running(self) -> int:
        """The requests that the pool holds at evenly spread ages.

        That is more than `max_concurrency`, as most have not reached their full length, and all
        but the one in prefill hold no more than their windows.
        """
        seq, generate = self._settings.seq, self._settings.generate
        lengths = [seq + ceil(generate * (age + 0.5) / _AGES) for age in range(_AGES)]
        mean = fmean(self._held_bytes(length, 1) for length in lengths)
        return 1 + int((self.nbytes - self.request_bytes) // max(mean, 1))
