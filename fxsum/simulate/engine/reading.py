"""Reads a `Decoder` from the DAG of one prompt."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from math import prod

from fxsum.dag import kernels
from fxsum.dag.blocks import outermost_blocks
from fxsum.dag.caches import LayerCache, caches_of
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Experts, Weight
from fxsum.errors import FxsumError
from fxsum.simulate.engine.decoder import (
    AllReduce,
    Attention,
    Cache,
    Decoder,
    Indexer,
    Layer,
    Linear,
    Mixture,
    Part,
    Scan,
)
from fxsum.simulate.engine.flow import Flow, product_of, width_of

_INDEX_SCALE_BYTES = 4  # vLLM keeps an indexer's keys in FP8, with a float32 scale


def no_decoder(name: str, reason: str) -> FxsumError:
    return FxsumError(
        f"{name} cannot be served, as {reason}. Pass a decoder-only language model with its head, "
        "which takes tokens and returns logits and a cache."
    )


def _bytes_of(weights: Iterable[Weight]) -> int:
    return sum(weight.nbytes for weight in weights)


class _Reader:
    def __init__(self, measurements: Measurements, tokens: int) -> None:
        self._measurements, self._nodes, self._tokens = measurements, measurements.nodes, tokens
        self._flow = Flow(measurements)
        self._weights = {w.name: w for w in measurements.weights if not w.is_buffer}
        self._caches = caches_of(measurements)
        self._placed: set[str] = set()  # the weights that a part accounts for
        self._parts: list[tuple[int, Part | Cache]] = []  # each with its node

    def _refusal(self, reason: str) -> FxsumError:
        return no_decoder(self._measurements.name, reason)

    def _matrix(self, number: int) -> Weight:
        """Return the largest of a node's weights."""
        held = (self._weights[name] for name in self._nodes[number]["weights"])
        return max(held, key=lambda weight: weight.numel)

    def _packing(self, number: int, weights: list[Weight]) -> kernels.Packing:
        self._placed.update(weight.name for weight in weights)
        product, numel = self._flow.products[number], sum(weight.numel for weight in weights)
        size = _bytes_of(weights) / numel
        return kernels.Packing(product.weight_format, size, product.compute_format)

    def _heads_of(self, cache: LayerCache) -> int:
        return max(self._widths_of(cache)[0] // width_of(self._nodes[cache.outputs[0]]), 1)

    def _widths_of(self, cache: LayerCache) -> list[int]:
        """Return the elements for a token in each of a cache's tensors."""
        held = cache.nbytes // cache.bytes_per_token  # a window may have dropped some tokens
        return [prod(self._nodes[at]["outputs"][0].shape) // held for at in cache.outputs]

    def _makers_of(self, cache: LayerCache) -> set[int]:
        return {maker for output in cache.outputs for maker in self._flow.sources[output]}

    def _sizes_of(self, number: int) -> tuple[int, Attention]:
        """Return an attention's count of keys, and its sizes as the model's code has them."""
        node, first = self._nodes[number], self._nodes[self._flow.attentions[number]]
        for fused in (kernel.detail for kernel in node["kernels"]):
            if isinstance(fused, kernels.Attention):
                widths = fused.key_width, fused.value_width
                return fused.keys, Attention(fused.heads, fused.kv_heads, *widths)
        scores, values = product_of(first), product_of(node)
        if scores is None or values is None:
            raise self._refusal(f"the attention in {node['module']} has unknown sizes")
        pairs = self._tokens * values.inner
        heads = max(first["macs"] // (pairs * scores.inner), 1)
        return values.inner, Attention(heads, heads, scores.inner, node["macs"] // (pairs * heads))

    def _read_attentions(self) -> None:
        flow, unread = self._flow, [each for each in self._caches if each.kind != "recurrent"]
        makers = {cache: self._makers_of(cache) for cache in unread}
        for number in flow.attentions:
            node, (keys, part) = self._nodes[number], self._sizes_of(number)
            if keys != self._tokens:
                raise FxsumError(
                    f"{self._measurements.name} cannot be served: {node['module']} attends to "
                    f"{keys} keys for {self._tokens} tokens, and fxsum models no cache that is "
                    "compressed along the sequence, nor cross-attention."
                )
            behind = flow.sources[number].union(*map(flow.inputs_of, flow.sources[number]))
            read = [cache for cache in makers if makers[cache] & behind]
            if not read and (self._caches or not node["arguments"].get("is_causal")):
                raise self._refusal(f"it returns no cache for the attention in {node['module']}")
            if not read:  # an engine would give it one
                elements = part.kv_heads * (part.key_width + part.value_width)
                self._parts += (number, part), (number, Cache("full", elements, part.kv_heads))
                continue
            cache = max(read, key=lambda each: each.bytes_per_token)
            widths, heads = self._widths_of(cache), self._heads_of(cache)
            part = part._replace(kv_heads=heads, kind=cache.kind, limit=cache.limit)
            if cache.kind == "latent":
                part = part._replace(latent_width=sum(widths), latent_values=max(widths))
            kept = Cache(cache.kind, sum(widths), heads, cache.limit)
            for keys_of_index in (each for each in read if each is not cache):
                indexer, selected = self._indexer(keys_of_index)
                self._parts.append((number, indexer))
                unread.remove(keys_of_index)
                part = part._replace(limit=selected)
                kept = kept._replace(fixed_bytes=indexer.width + _INDEX_SCALE_BYTES)
            self._parts.append((number, part))
            if cache in unread:  # later layers may share it
                unread.remove(cache)
                self._parts.append((number, kept))
        if unread:
            raise self._refusal(f"no attention is found to read the cache of {unread[0].module}")

    def _indexer(self, cache: LayerCache) -> tuple[Indexer, int]:
        """Return the indexer that a cache belongs to, and the count of tokens that it selects."""
        own = [
            (number, node)
            for number, node in enumerate(self._nodes)
            if node["module"].startswith(cache.module)
        ]
        selected = next((width_of(node) for _, node in own if node["name"] == "topk"), 0)
        macs = max((node["macs"] for _, node in own if not node["weights"]), default=0)
        if not (selected and macs):
            raise self._refusal(f"the use of the cache in {cache.module} is unknown")
        self._flow.unsplit.update(number for number, _ in own)
        width = sum(self._widths_of(cache))
        return Indexer(macs // (self._tokens**2 * width), width), selected

    def _read_states(self) -> None:
        flow = self._flow
        for cache in self._caches:
            if cache.kind != "recurrent":
                continue
            makers = self._makers_of(cache)
            first = min(makers, default=min(flow.products))
            ender = min((at for at in flow.enders if at > first), default=None)
            width = flow.hidden if ender is None else flow.products[ender].inner
            kept = Cache("recurrent", 0, fixed_bytes=cache.nbytes)
            self._parts += (first, Scan(cache.nbytes, width)), (first, kept)

    def _read_mixture(self, experts: Experts, users: dict[str, list[int]]) -> set[int]:
        """Add a layer's experts, and return the nodes that run them."""
        weights = [self._measurements.weights[place] for place in experts.weights]
        numbers = sorted({at for weight in weights for at in users[weight.name]})
        if not numbers:
            raise self._refusal(f"the experts in {weights[0].module} run no known product")
        hidden, rank = self._flow.products[numbers[0]].inner, len(self._matrix(numbers[0]).shape)
        matrices = [weight for weight in weights if len(weight.shape) >= rank]
        ffn = round(sum(weight.numel for weight in matrices) / (3 * experts.among * hidden))
        packing = self._packing(numbers[0], matrices)
        self._parts.append(
            (numbers[0], Mixture(experts.among, experts.picks, hidden, ffn, packing))
        )
        return set(numbers)

    def _read_linears(self, numbers: Iterable[int]) -> None:
        flow, joined = self._flow, dict[Hashable, tuple[int, Linear]]()
        cached: dict[int, tuple[int, int]] = {}  # a product's columns that are cached, and heads
        for cache in self._caches:
            if cache.kind not in ("recurrent", "latent") and (makers := self._makers_of(cache)):
                share = sum(self._widths_of(cache)) // len(makers)
                cached |= dict.fromkeys(makers, (share, self._heads_of(cache)))
        for number in numbers:
            product, module = flow.products[number], self._nodes[number]["module"]
            columns = product.columns * product.matrices
            kv_columns, kv_heads = cached.get(number, (0, 1))
            part = Linear(
                product.inner,
                columns,
                self._packing(number, [self._matrix(number)]),
                "rows"
                if number in flow.enders
                else "whole"
                if number in flow.unsplit
                else "columns",
                min(kv_columns, columns),
                kv_heads,
            )
            place = module.rpartition(".")[0], flow.depths[number], flow.inputs_of(number)
            key = place, part.inner, part.split, part.packing.format
            if key in joined:
                number, other = joined[key]
                columns += other.columns
                size = (part.nbytes + other.nbytes) / (columns * part.inner)
                part = part._replace(
                    columns=columns,
                    packing=part.packing._replace(element_bytes=size),
                    kv_columns=part.kv_columns + other.kv_columns,
                    kv_heads=max(part.kv_heads, other.kv_heads),
                )
            joined[key] = number, part
        self._parts += joined.values()
        # Branches that end side by side, as shared and routed experts do, are summed together.
        last = {flow.depths[number]: number for number in sorted(flow.enders)}
        self._parts += [(number, AllReduce()) for number in last.values()]

    def _layers(self) -> tuple[Layer, ...]:
        """Group the parts by block. One outside every block goes with the block before it."""
        shapes = defaultdict(list)
        for weight in self._weights.values():
            shapes[weight.module].append(weight.shape)
        blocks = set(outermost_blocks(self._measurements.modules, shapes))
        starts = [call.start for call in self._measurements.calls if call.module in blocks][1:]
        groups: list[list[Part | Cache]] = [[]]
        for number, part in sorted(self._parts, key=lambda pair: pair[0]):
            while starts and number >= starts[0]:
                del starts[0]
                groups.append([])
            groups[-1].append(part)
        return tuple(
            Layer(
                tuple(part for part in group if not isinstance(part, Cache)),
                tuple(part for part in group if isinstance(part, Cache)),
            )
            for group in groups
            if group
        )

    def decoder(self) -> Decoder:
        flow, nodes = self._flow, self._nodes
        lookups = (at for at, node in enumerate(nodes) if node["family"] == "embedding")
        tables = {self._matrix(at) for at in lookups if nodes[at]["weights"]}
        last = max(flow.products, default=None)
        if last is None or not tables:
            raise self._refusal("it looks up no tokens" if last else "it has no linear layer")
        vocabulary, logits = max(table.shape[0] for table in tables), flow.products[last]
        if 2 * logits.columns < vocabulary or last in flow.enders:
            raise self._refusal("it has no head that gives logits for the vocabulary")
        self._read_attentions()
        self._read_states()
        if not self._parts:
            raise self._refusal("it has neither attention nor a recurrent state")
        users = defaultdict(list)
        for number in flow.products:
            users[self._matrix(number).name].append(number)
        routed = [self._read_mixture(experts, users) for experts in self._measurements.experts]
        self._read_linears(sorted(flow.products.keys() - set().union(*routed, [last])))
        matrix = self._matrix(last)
        head = Linear(logits.inner, logits.columns, self._packing(last, [matrix]), "columns")
        self._placed.update(table.name for table in tables)
        rest = [weight for weight in self._weights.values() if weight.name not in self._placed]
        towers = _bytes_of(weight for weight in rest if len(weight.shape) > 1)
        return Decoder(
            self._measurements.name,
            next(kernel.dtype for kernel in nodes[min(flow.products)]["kernels"] if kernel.macs),
            flow.hidden,
            self._layers(),
            head,
            _bytes_of(tables),
            matrix in tables,
            towers,
            _bytes_of(rest) - towers,
        )


def decoder_of(measurements: Measurements, tokens: int) -> Decoder:
    """Describe the model that ran one prompt of `tokens`, or say why an engine cannot serve it."""
    return _Reader(measurements, tokens).decoder()
