"""How data flows between a decoder's weights, which decides how an engine joins and splits them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from fxsum.dag.kernels import Product
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Node
from fxsum.simulate.engine.decoder import Split

_MOST_STEPS = 32  # of scaling, masking and casting between a softmax and a product


def product_of(node: Node) -> Product | None:
    """Return the sizes of a node's matrix product, if it has one."""
    return next((k.detail for k in node["kernels"] if isinstance(k.detail, Product)), None)


def width_of(node: Node) -> int:
    """Return the last dimension of a node's first output, or 0."""
    return node["outputs"][0].shape[-1] if node["outputs"] and node["outputs"][0].shape else 0


class Flow:
    """Follows the residual stream, and each product's output up to the next product with weights.

    A product that reads the stream starts a branch, and one that writes to it ends the branch.
    """

    def __init__(self, measurements: Measurements) -> None:
        self._nodes, self._graph = measurements.nodes, measurements.graph
        self.products = {
            number: product
            for number, node in enumerate(self._nodes)
            if node["weights"] and (product := product_of(node))
        }
        sides = Counter[int]()  # the stream's width is the side that most weights have
        for product in self.products.values():
            area = product.inner * product.columns
            sides.update(dict.fromkeys((product.inner, product.columns), area))
        self.hidden = max(sides, key=sides.__getitem__, default=0)
        # Each attention's node, and that of its scores: the same one unless it is written out.
        self.attentions = dict(filter(None, map(self._attention_at, range(len(self._nodes)))))
        self.sources: list[frozenset[int]] = []  # the nearest products behind a node in a branch
        self.depths: list[int] = []  # the most branches that end on a path to a node
        self.enders: set[int] = set()
        self.unsplit: set[int] = set()  # products whose output every device needs whole
        self._stream: set[int] = set()
        self._routers = {layer.router for layer in measurements.experts}
        for number in range(len(self._nodes)):
            self._follow(number)

    def nearest(self, start: int, neighbours: Callable[[int], Iterable[int]]) -> int | None:
        """Return the nearest node with MACs, among a node's predecessors or its successors."""
        pending = [start]
        for at in pending:
            for other in neighbours(at) if len(pending) < _MOST_STEPS else ():
                if self._nodes[other]["macs"]:
                    return other
                if other not in pending:
                    pending.append(other)
        return None

    def _attention_at(self, number: int) -> tuple[int, int] | None:
        node = self._nodes[number]
        if node["family"] == "attention" and node["macs"]:
            return number, number
        if "softmax" not in node["name"]:
            return None
        scores = self.nearest(number, self._graph.predecessors)
        values = self.nearest(number, self._graph.successors)
        if scores is None or values is None or {scores, values} & self.products.keys():
            return None
        return values, scores

    def _follow(self, number: int) -> None:
        node, before, sources = self._nodes[number], self._before(number), self.inputs_of(number)
        depth = max((self.depths[at] for at in before), default=0)
        is_wide = width_of(node) == self.hidden
        if product := self.products.get(number):
            taker = self.nearest(number, self._graph.successors) if sources else None
            feeds_attention = taker in self.attentions or taker in self.attentions.values()
            if sources and product.columns == self.hidden and not feeds_attention:
                self.enders.add(number)
                self._stream.add(number)
                sources, depth = frozenset(), depth + 1
            else:  # what narrows the stream for another product is a low-rank projection
                self.unsplit.update(at for at in sources if self._narrows(at))
                sources = frozenset([number])
        elif is_wide and (node["family"] == "embedding" or not self._stream.isdisjoint(before)):
            self._stream.add(number)
        if number in self._stream or number in self._routers:
            self.unsplit.update(sources)  # such as a gate, which weighs the stream's values
            sources = frozenset()
        self.sources.append(sources)
        self.depths.append(depth)

    def _before(self, number: int) -> list[int]:
        """Return a node's predecessors, less the parameters, which are numbered last."""
        return [at for at in self._graph.predecessors(number) if at < number]

    def _narrows(self, number: int) -> bool:
        return self.products[number].columns < self.products[number].inner

    def split_of(self, number: int) -> Split:
        """Return how tensor parallelism splits a product."""
        if number in self.enders:
            return "rows"
        return "whole" if number in self.unsplit else "columns"

    def inputs_of(self, number: int) -> frozenset[int]:
        """Return the nearest products behind a node's operands; none if it reads the stream."""
        return frozenset[int]().union(*map(self.sources.__getitem__, self._before(number)))
