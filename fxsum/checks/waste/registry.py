"""The rules for waste. Finding it is quick, and its price is worked out only on demand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from fxsum.dag.kernels import Kernel
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Phase
from fxsum.hardware.gpus import Gpu, gpu_named


@dataclass
class Edit:
    """A change to the DAG."""

    # New forward and backward kernels, by node.
    kernels: dict[int, tuple[Sequence[Kernel], Sequence[Kernel]]] = field(default_factory=dict)
    # By node, a function from an allocation's bytes and phase to its new bytes.
    sizes: dict[int, Callable[[int, Phase], int]] = field(default_factory=dict)
    dropped_param_bytes: int = 0


class Waste(NamedTuple):
    """One occurrence. Those with the same source line and message make one piece of advice."""

    node: int
    message: str
    apply: Callable[[Edit], None]


def gpu_of(measurements: Measurements) -> Gpu | None:
    """Return the GPU of a report's estimate, if it is one that has a known name."""
    return gpu_named(measurements.estimate.gpu) if measurements.estimate else None


class Dag:
    """A report's nodes, with the indices that let a rule skip most of them."""

    def __init__(self, measurements: Measurements, gpu: Gpu | None) -> None:
        self.gpu = gpu or gpu_of(measurements)
        self.measurements, self.nodes = measurements, measurements.nodes
        self.sources, self.takers = measurements.graph.pred, measurements.graph.succ
        self._by_name: dict[str, list[int]] = defaultdict(list)
        for number, node in enumerate(self.nodes):
            if node["kind"] == "operation":
                self._by_name[node["name"]].append(number)

    def named(self, *names: str) -> list[int]:
        return [number for name in names for number in self._by_name.get(name, ())]

    def only_taker(self, number: int) -> int | None:
        takers = self.takers[number]
        return next(iter(takers)) if len(takers) == 1 else None

    def back_through(self, number: int, names: Collection[str]) -> list[int]:
        """List a node and those before it, through views and `names`, up to the first other."""
        path = [number]
        while sources := self.sources[path[-1]]:
            # A mask may be as large as the data, which is the first operand.
            path.append(max(sources, key=lambda source: sources[source]["tensor"].nbytes))
            node = self.nodes[path[-1]]
            if node["family"] != "view" and node["name"] not in names:
                break
        return path


Rule: TypeAlias = Callable[[Dag], Iterable[Waste]]
_RULES: dict[str, Rule] = {}


def waste(code: str) -> Callable[[Rule], Rule]:
    """Register the rule that gives the advice of a code."""

    def register(rule: Rule) -> Rule:
        _RULES[code] = rule
        return rule

    return register


def waste_in(measurements: Measurements, gpu: Gpu | None = None) -> dict[str, Iterator[Waste]]:
    """Return each code's occurrences. A rule runs only as far as its iterator is read."""
    dag = Dag(measurements, gpu)
    return {code: iter(rule(dag)) for code, rule in _RULES.items()}
