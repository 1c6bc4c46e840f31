"""Tells the data that a model works on from its masks, constants and conditioning."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Node

ARITHMETIC = {"add": "+", "sub": "−", "mul": "×", "div": "÷"}
_MODULATING = (*ARITHMETIC, "addcmul")


def name_of(node: Node) -> str:
    """Return an operation's name, the same for its in-place form."""
    return node["name"].rstrip("_")


def is_float(node: Node) -> bool:
    return any("float" in tensor.dtype or "complex" in tensor.dtype for tensor in node["outputs"])


def _buffer_bytes(node: Node) -> int:
    """Return what an elementwise operation reads besides its inputs: its buffers and weights."""
    read = max((kernel.read_bytes for kernel in node["kernels"]), default=0)
    return max(read - sum(tensor.nbytes for tensor in node["inputs"]), 0)


def _roots(nodes: Sequence[Node]) -> list[int]:
    """Return the inputs besides the cache. Failing those, any input, or the first tensor made."""
    inputs = [number for number, node in enumerate(nodes) if node["kind"] == "input"]
    made = [number for number, node in enumerate(nodes) if node["outputs"]]
    return [number for number in inputs if not nodes[number]["is_cache"]] or inputs or made[:1]


class Streams:
    """For each node, the inputs that it depends on and whether it carries their data."""

    def __init__(self, measurements: Measurements) -> None:
        self._nodes = nodes = measurements.nodes
        self._sources = sources = measurements.graph.pred
        has_costs = bool(measurements.totals.params or measurements.totals.macs)
        self.roots = set(_roots(nodes))
        self.origins = [0] * len(nodes)  # bit n stands for root n
        self.is_data = [False] * len(nodes)
        # Data, or something learnt: all but masks, positions and constants.
        self.is_signal = [node["kind"] == "parameter" for node in nodes]
        counts: set[int] = set()
        for number, node in enumerate(nodes):
            # A layer's second call counts no parameters, but still names its weights.
            is_weighted = bool(node["weights"] or node["params"] or node["macs"])
            self.is_signal[number] |= is_weighted
            if node["kind"] == "input":
                self.is_signal[number] = is_float(node) or not has_costs
            if number in self.roots:
                self.origins[number] = 1 << number
                self.is_data[number] = is_float(node) or not has_costs
            for source in sources[number]:
                self.origins[number] |= self.origins[source]
                self.is_data[number] |= self.is_data[source]
                self.is_signal[number] |= self.is_signal[source]
            # Positions may be counted along a mask or the ids, and owe them nothing else.
            is_count = node["name"] == "cumsum" or not counts.isdisjoint(sources[number])
            if is_count and not self.is_data[number]:
                counts.add(number)
                self.origins[number] = 0
            elif self.origins[number] and is_weighted:
                self.is_data[number] = True

    def conditions(self, target: int) -> list[int]:
        """Return the operands that only scale or shift an operation's data, as a timestep does.

        They are broadcast over the data, and lack one of the inputs that it comes from.
        """
        node, edges = self._nodes[target], self._sources[target]
        if len(edges) < 2 or name_of(node) not in _MODULATING:
            return []
        sizes = {
            source: prod(edge["tensor"].shape)
            for source, edge in edges.items()
            if self.is_data[source]
        }
        main = max(sizes, key=sizes.__getitem__, default=target)
        return [
            source
            for source, size in sizes.items()
            if size < sizes[main] and self.origins[main] & ~self.origins[source]
        ]

    def adds_positions(self, number: int) -> bool:
        """Whether an operation adds a table to the data, with a row for each position."""
        node, edges = self._nodes[number], self._sources[number]
        if name_of(node) != "add" or sum(self.is_data[source] for source in edges) != 1:
            return False
        for source, edge in edges.items():
            if not self.is_data[source]:
                # Attention's scores have four dimensions, and what is added to them is a mask.
                shape, result = edge["tensor"].shape, node["outputs"][0].shape
                is_scores = len(result) > 3 and result[-1] == result[-2]
                is_table = sum(size > 1 for size in shape) > 1 and not self.origins[source]
                return is_table and not is_scores
        made = node["outputs"][0]
        row = made.nbytes * max(made.shape, default=1) // max(prod(made.shape), 1)
        return len(made.shape) > 2 and _buffer_bytes(node) > row
