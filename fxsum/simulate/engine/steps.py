"""The kernels of one GPU in an engine's step, each with how often it runs.

A step's work is a sum of terms, which follow its tokens, the tokens that its experts get, the
sequences that it samples for, the caches that it decodes over, and each chunk of a prompt.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import ceil

from fxsum.dag import kernels
from fxsum.dag.kernels import CollectiveKind, Kernel, elementwise
from fxsum.simulate.engine.decoder import (
    ELEMENT_BYTES,
    AllReduce,
    Attention,
    Decoder,
    Indexer,
    Linear,
    Mixture,
    Part,
    Scan,
)
from fxsum.simulate.engine.layout import Layout, Stage, share_of
from fxsum.simulate.engine.settings import Settings

_SCAN_TOKENS = 64  # a recurrent layer's prefill writes its state once for so many tokens
_MOST_ROWS_IN_A_SMALL_TILE = 64
_SAMPLER_PASSES = 5  # over float32 logits: the cast, the temperature, softmax, noise and argmax


def _with_small_tiles(kernel: Kernel) -> Kernel:
    """Time experts that are unpacked as they are read like dense products, if they have few rows.

    Such kernels, as Marlin's, shrink their tiles to the rows, where others pad each expert's.
    """
    detail = kernel.detail
    if not isinstance(detail, kernels.Product) or detail.rows > _MOST_ROWS_IN_A_SMALL_TILE:
        return kernel
    unpacks = detail.weight_format and not detail.compute_format
    return kernel._replace(detail=detail._replace(is_grouped=False)) if unpacks else kernel


class Steps:
    def __init__(
        self, decoder: Decoder, stages: Iterable[Stage], layout: Layout, settings: Settings
    ) -> None:
        self._decoder, self._layout, self._settings = decoder, layout, settings
        self._parts = sum((stage.parts for stage in stages), Counter[Part]())
        self._dtype, self._size = decoder.dtype, ELEMENT_BYTES[decoder.dtype]

    def _of_each_part(self, kernels_of: Callable[[Part], Iterable[Kernel]]) -> Counter[Kernel]:
        found = Counter[Kernel]()
        for part, count in self._parts.items():
            for kernel in kernels_of(part):
                found[kernel] += count
        return found

    def _pass(self, read: int, written: int) -> Kernel:
        return elementwise(read * self._size, written * self._size)

    def _product(self, rows: int, part: Linear) -> Kernel:
        return kernels.product(rows, part.columns, part.inner, self._dtype, packing=part.packing)

    def _among_tensor(self, kind: CollectiveKind, elements: int) -> list[Kernel]:
        devices = self._layout.tensor_parallel
        if devices == 1:
            return []
        return [kernels.collective(kind, elements * self._size, devices, is_direct=True)]

    def _experts(self, tokens: int, part: Part) -> Iterator[Kernel]:
        if not isinstance(part, Mixture):
            return
        spread = self._layout.expert_parallel
        yield elementwise(4 * tokens * part.among, 8 * tokens * part.picks)  # the router's top-k
        layer = kernels.expert_layer(
            tokens, part.hidden, part.ffn, self._dtype,
            experts=part.among, top_k=part.picks, devices=spread, packing=part.packing,
        )  # fmt: skip
        yield from map(_with_small_tiles, layer)
        if self._layout.coupled > 1:  # each replica gets the others' tokens, and sums its own
            nbytes = tokens * part.hidden * self._size
            yield kernels.collective("all_gather", nbytes, self._layout.coupled, spread)
            yield kernels.collective("reduce_scatter", nbytes, self._layout.coupled, spread)

    def for_experts(self, tokens: int) -> Counter[Kernel]:
        """Return the kernels of routed experts, for the tokens of all replicas that share them."""
        return self._of_each_part(partial(self._experts, tokens))

    def _for_tokens(self, tokens: int, part: Part) -> Iterator[Kernel]:
        stream = tokens * self._decoder.hidden
        if isinstance(part, Linear):
            if part.split == "rows":  # the activation before it
                yield self._pass(2 * tokens * part.inner, tokens * part.inner)
            yield self._product(tokens, part)
        elif isinstance(part, AllReduce):
            yield from self._among_tensor("all_reduce", stream)
            yield self._pass(2 * stream, 2 * stream)  # the residual's sum, fused with the norm
        elif isinstance(part, Attention):  # the rotary embedding, and the write to the cache
            rotated = tokens * (part.heads + part.kv_heads) * part.key_width
            yield self._pass(rotated, rotated)
            cached = part.latent_width or part.kv_heads * (part.key_width + part.value_width)
            yield self._pass(tokens * cached, tokens * cached)
        elif isinstance(part, Scan):  # the convolution, and the scan's inputs and outputs
            yield self._pass(2 * tokens * part.width, 2 * tokens * part.width)
            yield self._pass(2 * tokens * part.width, tokens * part.width)

    def for_tokens(self, tokens: int) -> Counter[Kernel]:
        """Return the kernels that a replica's tokens pass through together, less the experts'."""
        found = self._of_each_part(partial(self._for_tokens, tokens))
        stream, layout = tokens * self._decoder.hidden, self._layout
        found.update([self._pass(stream, stream), *self._among_tensor("all_reduce", stream)])
        if layout.pipeline_parallel > 1:  # each GPU sends its share of the output and the residual
            nbytes = 2 * stream * self._size // layout.tensor_parallel
            reach = 2 * layout.tensor_parallel
            found[kernels.collective("send", nbytes, 2, reach)] += layout.pipeline_parallel - 1
        return found

    def for_samples(self, sequences: int) -> Counter[Kernel]:
        """Return the kernels of the head and the sampler."""
        head = self._decoder.head
        logits = sequences * head.columns
        found = Counter({elementwise(4 * logits, 4 * logits): _SAMPLER_PASSES})
        found[self._product(sequences, share_of(head, self._layout.tensor_parallel))] += 1
        found.update(self._among_tensor("all_gather", logits))
        return found

    def _over_entries(self, batch: int, queries: int, keys: int, part: Attention) -> Kernel:
        """Attend to a latent cache as it is stored: the values are a part of the keys."""
        cache_dtype, entries = self._settings.cache_dtype, ceil(keys / part.stride)
        seen = min(ceil((keys - queries // 2) / part.stride), part.limit or keys)  # on average
        kernel = kernels.attention(
            batch, queries, seen, self._dtype, is_causal=False, cache_dtype=cache_dtype,
            heads=part.heads, kv_heads=1,
            key_width=part.latent_width, value_width=part.latent_values,
        )  # fmt: skip
        cached = min(entries, queries * seen) * ELEMENT_BYTES[cache_dtype]
        read = batch * part.latent_width * (cached + part.heads * queries * self._size)
        return kernel._replace(read_bytes=read)

    def _attention(self, batch: int, queries: int, keys: int, part: Attention) -> Iterator[Kernel]:
        attend = partial(
            kernels.attention, batch, queries, keys, self._dtype,
            heads=part.heads, key_width=part.key_width, value_width=part.value_width,
        )  # fmt: skip
        if part.kind != "latent":
            window, cache_dtype = part.limit, self._settings.cache_dtype
            if part.kind == "chunk" and window and self._settings.length > window:
                window = ceil(window / 2)  # what a token sees of its chunk, on average
            yield attend(kv_heads=part.kv_heads, window=window, cache_dtype=cache_dtype)
        elif queries == 1 or part.limit or part.stride > 1:
            yield self._over_entries(batch, queries, keys, part)
        else:  # a prefill expands the cache, that of earlier tokens once more
            yield attend(kv_heads=part.heads)
            if keys > queries:
                rotary = part.latent_width - part.latent_values
                columns = part.heads * (part.key_width - rotary + part.value_width)
                yield kernels.product(keys - queries, columns, part.latent_values, self._dtype)

    def _over_cache(self, batch: int, queries: int, keys: int, part: Part) -> Iterator[Kernel]:
        if isinstance(part, Attention):
            yield from self._attention(batch, queries, keys, part)
        elif isinstance(part, Indexer):
            seen = ceil((keys - queries // 2) / part.stride)
            yield kernels.attention(
                batch, queries, seen, self._dtype, is_causal=False, cache_dtype="fp8",
                heads=part.heads, kv_heads=1, key_width=part.width, value_width=1,
            )  # fmt: skip
            yield elementwise(4 * batch * queries * seen, 0)  # the top-k of the scores
        elif isinstance(part, Scan):
            nbytes = batch * ceil(queries / _SCAN_TOKENS) * part.state_bytes
            yield elementwise(nbytes, nbytes)

    def for_decoding(self, batch: int, context: int) -> Counter[Kernel]:
        """Return the kernels with which `batch` sequences read `context` cached tokens each."""
        return self._of_each_part(partial(self._over_cache, batch, 1, context))

    def for_chunk(self, tokens: int, past: int) -> Counter[Kernel]:
        """Return the kernels with which a chunk of a prompt reads itself and `past` tokens."""
        return self._of_each_part(partial(self._over_cache, 1, tokens, past + tokens))
