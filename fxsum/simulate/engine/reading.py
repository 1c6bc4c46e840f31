"""Reads a `Decoder` from the DAG of one prompt."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from fxsum.dag import kernels
from fxsum.dag.blocks import outermost_blocks
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Experts, Weight
from fxsum.errors import FxsumError
from fxsum.simulate.engine.decoder import (
    AllReduce,
    Cache,
    Decoder,
    Layer,
    Linear,
    Mixture,
    Part,
)
from fxsum.simulate.engine.flow import Flow
from fxsum.simulate.engine.mixers import Mixers, no_decoder


def _bytes_of(weights: Iterable[Weight]) -> int:
    return sum(weight.nbytes for weight in weights)


class _Reader:
    def __init__(self, measurements: Measurements, tokens: int) -> None:
        self._measurements, self._nodes = measurements, measurements.nodes
        self._flow = Flow(measurements)
        self._weights = {w.name: w for w in measurements.weights if not w.is_buffer}
        self._mixers = Mixers(measurements, self._flow, tokens)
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
        cached = self._mixers.cached_columns()
        for number in numbers:
            product, module = flow.products[number], self._nodes[number]["module"]
            columns = product.columns * product.matrices
            kv_columns, kv_heads = cached.get(number, (0, 1))
            part = Linear(
                product.inner,
                columns,
                self._packing(number, [self._matrix(number)]),
                flow.split_of(number),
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

    def _dtype(self) -> str:
        """Return the dtype in which most MACs are done."""
        macs = Counter[str]()
        for number in self._flow.products:
            for kernel in self._nodes[number]["kernels"]:
                macs[kernel.dtype] += kernel.macs
        return macs.most_common(1)[0][0]

    def decoder(self) -> Decoder:
        flow, nodes = self._flow, self._nodes
        lookups = (at for at, node in enumerate(nodes) if node["family"] == "embedding")
        tables = {self._matrix(at) for at in lookups if nodes[at]["weights"]}
        last = max(flow.products, default=None)
        if last is None or not tables:
            raise self._refusal("it looks up no tokens" if last else "it has no linear layer")
        logits = flow.products[last]  # whose count may be padded, or lack some special tokens
        has_vocabulary = any(0.5 < logits.columns / table.shape[0] < 2 for table in tables)
        if last in flow.enders or not has_vocabulary:
            raise self._refusal("it has no head that gives logits for the vocabulary")
        self._parts += self._mixers.read()
        if not self._parts:
            raise self._refusal("it has neither attention nor a recurrent state")
        users = defaultdict(list)
        for number in flow.products:
            users[self._matrix(number).name].append(number)
        routed = [self._read_mixture(experts, users) for experts in self._measurements.experts]
        self._read_linears(sorted(flow.products.keys() - set().union(*routed, [last])))
        held = _bytes_of(map(self._weights.__getitem__, self._placed))
        used = sum(part.nbytes for _, part in self._parts if isinstance(part, Linear | Mixture))
        matrix = self._matrix(last)
        head = Linear(logits.inner, logits.columns, self._packing(last, [matrix]), "columns")
        self._placed.update(table.name for table in tables)
        rest = [weight for weight in self._weights.values() if weight.name not in self._placed]
        towers = _bytes_of(weight for weight in rest if len(weight.shape) > 1)
        return Decoder(
            self._measurements.name,
            self._dtype(),
            flow.hidden,
            self._layers(),
            head,
            _bytes_of(tables),
            matrix in tables,
            towers,
            _bytes_of(rest) - towers,
            held / used if used else 1,
        )


def decoder_of(measurements: Measurements, tokens: int) -> Decoder:
    """Describe the model that ran one prompt of `tokens`, or say why an engine cannot serve it."""
    return _Reader(measurements, tokens).decoder()
