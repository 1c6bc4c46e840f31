"""The one definition of "the same block": a module call whose operations and wiring repeat.

Two calls have the same `design` if they run the same operations, connected alike. They may still
differ in sizes, as the stages of a ResNet do. If their `sizes` agree too, then so do their
weights, shapes and costs.

Checkpointing, sharding and pipelines need the blocks before anything has run, so `outermost_blocks`
goes by how the modules are built.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from operator import attrgetter, itemgetter

from fxsum.dag.measurements import Measurements
from fxsum.dag.records import ModuleInfo, Weight

# Parameters are left out: a module's second call counts none, yet repeats its first. So are the
# backward pass and the time, which differ where one repeat saves a tensor that all use.
_sizes_of = itemgetter("name", "inputs", "outputs", "macs", "flops", "activation_bytes")
_build_of = attrgetter("shape", "dtype", "trainable")


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def wiring(measurements: Measurements, span: range, *, inner: bool = False) -> Hashable:
    """Return the edges into a span of nodes, as a key that is equal for spans wired alike.

    `inner` leaves out the edges that come from outside the span.
    """
    sources = measurements.graph.pred
    outside: dict[int, int] = {}
    return frozenset(
        (source - span.start if source in span else ~outside.setdefault(source, len(outside)), at)
        for at, node in enumerate(span)
        for source in sources[node]
        if not inner or source in span
    )


class Blocks:
    """Keys that tell whether spans of a report's operations, such as module calls, are alike.

    Each table is made on first use, so comparing sizes alone never reads an edge.
    """

    def __init__(self, measurements: Measurements) -> None:
        self._measurements = measurements

    @cached_property
    def weights(self) -> dict[str, list[Weight]]:
        """Each module's own parameters. A tied parameter is listed under every owner."""
        found = defaultdict(list)
        for weight in self._measurements.weights:
            if not weight.is_buffer:
                found[weight.module].append(weight)
                for alias in weight.aliases:
                    found[alias.rpartition(".")[0]].append(weight)
        return found

    @cached_property
    def _builds(self) -> dict[str, int]:
        """An id for each module, equal for modules with the same type, weights and children."""
        builds: dict[str, int] = {}
        numbers: dict[Hashable, int] = {}
        weights = self.weights
        inside: dict[str | None, list[Hashable]] = defaultdict(list)
        for name, module in reversed(self._measurements.modules.items()):
            own = map(_build_of, weights.get(name, ()))
            key = module.type, module.kernel, *own, *inside.pop(name, ())
            builds[name] = numbers.setdefault(key, len(numbers))
            inside[module.parent].append((name.rpartition(".")[2], builds[name]))
        return builds

    @cached_property
    def _sizes(self) -> list[int]:
        return _numbered(map(_sizes_of, self._measurements.nodes))

    def sizes(self, span: range, module: str | None = None) -> Hashable:
        """Return a key for a span's operations, shapes and costs, and its module's weights."""
        build = None if module is None else self._builds[module]
        return build, *self._sizes[span.start : span.stop]

    def design(self, span: range) -> Hashable:
        """Return a key for a span's operations and their wiring, whatever their sizes."""
        names = (node["name"] for node in self._measurements.nodes[span.start : span.stop])
        return *names, wiring(self._measurements, span, inner=True)

    @cached_property
    def repeated(self) -> dict[int, int]:
        """The module calls that are blocks, each with an id of its design."""
        calls = self._measurements.calls
        designs = _numbered(self.design(range(call.start, call.stop)) for call in calls)
        # A wrapper has the design of the one module that it calls, and is no repeat of it.
        places = {(design, call.start) for design, call in zip(designs, calls, strict=True)}
        uses = Counter(design for design, _ in places)
        return {
            number: design
            for number, (design, call) in enumerate(zip(designs, calls, strict=True))
            if uses[design] > 1 and call.start < call.stop
        }


def outermost_blocks(
    modules: Mapping[str, ModuleInfo], weights: Mapping[str, Iterable[Hashable]]
) -> list[str]:
    """Name the outermost blocks that a container repeats. A stage of blocks is not one itself.

    `modules` has the parents first. `weights` describes each module's own, as by their shapes.
    """
    children: dict[str | None, list[ModuleInfo]] = defaultdict(list)
    for module in modules.values():
        children[module.parent].append(module)
    held: dict[str, tuple[Hashable, ...]] = {}  # with the children's
    for name in reversed(list(modules)):
        inner = (weight for child in children[name] for weight in held[child.name])
        held[name] = *weights.get(name, ()), *inner

    def design(module: ModuleInfo) -> Hashable:
        if module.container:
            return tuple(child.type for child in children[module.name])
        return module.type if children[module.name] else (module.type, held[module.name])

    def blocks_in(parent: ModuleInfo) -> list[str]:
        alike: dict[Hashable, list[str]] = defaultdict(list)
        for child in children[parent.name] if parent.container else ():
            if held[child.name] and child.container != "list":
                alike[design(child)].append(child.name)
        is_uniform: dict[str, bool] = {}  # for each repeat, whether most have its sizes too
        for group in alike.values():
            if len(group) > 1:
                is_uniform |= dict.fromkeys(group, 2 * len(set(map(held.get, group))) <= len(group))
        found = []
        for child in children[parent.name]:
            inner = [] if is_uniform.get(child.name) else blocks_in(child)
            found += inner or ([child.name] if child.name in is_uniform else [])
        return found

    return blocks_in(modules[""])
