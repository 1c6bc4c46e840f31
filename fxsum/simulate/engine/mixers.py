"""Finds what mixes a decoder's tokens, attention or a recurrence, and the cache of each."""

from __future__ import annotations

from collections.abc import Iterator
from math import ceil, prod

from fxsum.dag import kernels
from fxsum.dag.caches import LayerCache, caches_of
from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError
from fxsum.simulate.engine.decoder import Attention, Cache, Indexer, Part, Scan
from fxsum.simulate.engine.flow import Flow, product_of, width_of

_INDEX_SCALE_BYTES = 4  # vLLM keeps an indexer's keys in FP8, with a float32 scale


def no_decoder(name: str, reason: str) -> FxsumError:
    return FxsumError(
        f"{name} cannot be served, as {reason}. Pass a decoder-only language model with its head, "
        "which takes tokens and returns logits and a cache."
    )


class Mixers:
    def __init__(self, measurements: Measurements, flow: Flow, tokens: int) -> None:
        self._name, self._nodes = measurements.name, measurements.nodes
        self._flow, self._tokens, self._caches = flow, tokens, caches_of(measurements)
        self._unread = list(self._caches)
        self._makers = {  # the products that fill each cache
            cache: {maker for output in cache.outputs for maker in flow.sources[output]}
            for cache in self._caches
        }

    def _shapes_of(self, cache: LayerCache) -> list[tuple[int, ...]]:
        return [self._nodes[at]["outputs"][0].shape for at in cache.outputs]

    def _widths_of(self, cache: LayerCache) -> list[int]:
        """Return the elements for a token in each of a cache's tensors."""
        held = cache.nbytes // cache.bytes_per_token  # a window may have dropped some tokens
        return [prod(shape) // held for shape in self._shapes_of(cache)]

    def _heads_of(self, cache: LayerCache) -> int:
        return max(self._widths_of(cache)[0] // self._shapes_of(cache)[0][-1], 1)

    def cached_columns(self) -> dict[int, tuple[int, int]]:
        """For each product that makes keys or values, return the columns and heads of those."""
        return {
            maker: (sum(self._widths_of(cache)) // len(makers), self._heads_of(cache))
            for cache, makers in self._makers.items()
            if cache.kind not in ("recurrent", "latent")
            for maker in makers
        }

    def _sizes_of(self, number: int) -> tuple[int, Attention]:
        """Return an attention's count of keys, and its sizes as the model's code has them."""
        node, first = self._nodes[number], self._nodes[self._flow.attentions[number]]
        for fused in (kernel.detail for kernel in node["kernels"]):
            if isinstance(fused, kernels.Attention):
                widths = fused.key_width, fused.value_width
                return fused.keys, Attention(fused.heads, fused.kv_heads, *widths)
        scores, values = product_of(first), product_of(node)
        if scores is None or values is None:
            raise no_decoder(self._name, f"the attention in {node['module']} has unknown sizes")
        pairs = self._tokens * values.inner
        heads = max(first["macs"] // (pairs * scores.inner), 1)
        return values.inner, Attention(heads, heads, scores.inner, node["macs"] // (pairs * heads))

    def _with_indexer(
        self, module: str, width: int, part: Attention, kept: Cache
    ) -> tuple[Indexer, Attention, Cache]:
        """Limit an attention to the entries that the indexer in `module` selects."""
        own = {at: n for at, n in enumerate(self._nodes) if n["module"].startswith(module)}
        selected = next((width_of(node) for node in own.values() if node["name"] == "topk"), 0)
        macs = max((node["macs"] for node in own.values() if not node["weights"]), default=0)
        if not (selected and macs):
            raise no_decoder(self._name, f"the use of the cache in {module} is unknown")
        self._flow.unsplit.update(own)
        heads = round(macs / (self._tokens * ceil(self._tokens / part.stride) * width))
        return (
            Indexer(heads, width, part.stride),
            part._replace(limit=selected),
            kept._replace(fixed_bytes=width + _INDEX_SCALE_BYTES),
        )

    def _compressed(self, module: str, entries: int, heads: int) -> tuple[Part | Cache, ...]:
        """Describe the `entries` that an attention reads besides its tokens' own keys.

        Each stands for several tokens. The few that wait to be compressed are not counted.
        """
        states = [
            cache
            for cache in self._unread
            if cache.kind == "recurrent" and f"{cache.module}.".startswith(f"{module}.")
        ]
        widths = {
            cache.module: shape[-1]
            for cache in states
            for shape in self._shapes_of(cache)[:1]
            if shape[-2] == entries
        }
        if not widths:
            raise no_decoder(self._name, f"{module} attends to more than the prompt's tokens")
        self._unread = [cache for cache in self._unread if cache not in states]
        width, stride = max(widths.values()), ceil(self._tokens / entries)
        part = Attention(heads, 1, width, width, "latent", None, width, width, stride)
        kept = Cache("latent", width, stride=stride)
        for name in (name for name in widths if widths[name] < width):
            return self._with_indexer(name, widths[name], part, kept)
        return part, kept

    def _attention(self, number: int) -> Iterator[Part | Cache]:
        flow, node, (keys, part) = self._flow, self._nodes[number], self._sizes_of(number)
        if keys != self._tokens:
            yield from self._compressed(node["module"], keys - self._tokens, part.heads)
        behind = flow.sources[number].union(*map(flow.inputs_of, flow.sources[number]))
        read = [
            each for each in self._caches if each.bytes_per_token and self._makers[each] & behind
        ]
        if not read:
            if self._caches or not node["arguments"].get("is_causal"):
                reason = f"it returns no cache for the attention in {node['module']}"
                raise no_decoder(self._name, reason)
            elements = part.kv_heads * (part.key_width + part.value_width)
            yield from (part, Cache("full", elements, part.kv_heads))  # an engine would give it one
            return
        cache = max(read, key=lambda each: each.bytes_per_token)
        widths, heads = self._widths_of(cache), self._heads_of(cache)
        part = part._replace(kv_heads=heads, kind=cache.kind, limit=cache.limit)
        if cache.kind == "latent":
            part = part._replace(latent_width=sum(widths), latent_values=max(widths))
        kept = Cache(cache.kind, sum(widths), heads, cache.limit)
        for index in (each for each in read if each is not cache):
            width = sum(self._widths_of(index))
            indexer, part, kept = self._with_indexer(index.module, width, part, kept)
            if index in self._unread:
                yield indexer
        yield part
        if cache in self._unread:  # later layers may share it
            yield kept
        self._unread = [each for each in self._unread if each not in read]

    def read(self) -> Iterator[tuple[int, Part | Cache]]:
        """Yield the parts and their caches, each after the number of its node."""
        flow = self._flow
        for number in flow.attentions:
            yield from ((number, part) for part in self._attention(number))
        for cache in self._unread:
            if cache.kind != "recurrent":
                raise no_decoder(
                    self._name, f"no known attention reads the cache of {cache.module}"
                )
            first = min(self._makers[cache], default=cache.outputs[0])
            ender = min((at for at in flow.enders if at > first), default=None)
            width = flow.hidden if ender is None else flow.products[ender].inner
            yield first, Scan(cache.nbytes, width)
            yield first, Cache("recurrent", 0, fixed_bytes=cache.nbytes)
