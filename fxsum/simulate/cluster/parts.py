"""A model as parts that a pipeline can be cut between: its blocks, and what is before and after."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import TypeAlias

from fxsum.dag.blocks import outermost_blocks
from fxsum.dag.events import NO_NODE, Change, Kind
from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError, named
from fxsum.simulate.segments import Segment, block_of, changes_by_span, finder_of, segments_of

# The changes of memory in one pass through a part, by the node that makes them.
Changes: TypeAlias = Sequence[tuple[int, Sequence[Change]]]
_PASSING, _KEPT, _GRADIENTS, _TEMPORARY = range(4)
_COARSE_KINDS: dict[int, Kind] = {
    _PASSING: "activations",
    _KEPT: "activations",
    _GRADIENTS: "gradients",
    _TEMPORARY: "temporaries",
}


@dataclass(frozen=True, eq=False)
class Part:
    """One part's operations, weights and changes of memory, for one micro-batch."""

    block: str  # "" for what comes before the first block or after the last
    nodes: range
    kinds: Mapping[int, Kind]  # of its allocations
    forward: Changes = field(default_factory=list)
    backward: Changes = field(default_factory=list)
    weights: Sequence[int] = field(default_factory=list)  # by their places in the report's
    borrowed: Sequence[int] = field(default_factory=list)  # those that an earlier part has too
    sent_bytes: int = 0  # that later parts take from it
    is_coarse: bool = False

    @cached_property
    def adding(self) -> Changes:
        """Its backward pass if each gradient is added to an earlier one, and is freed at once."""
        found = []
        for node, changes in self.backward:
            own = [change for change in changes if self.kinds[change[0]] == "gradients"]
            found.append((node, [*changes, *((it, -nbytes) for it, nbytes in own if nbytes > 0)]))
        return found

    @cached_property
    def coarse(self) -> Part:
        """The same with a few changes, which reach the same heights and leave as much behind."""
        node, (high, net) = self.nodes.start, _high_and_net(self.forward)
        forward = [(node, [(_PASSING, high), (_PASSING, -high), (_KEPT, 0), (_KEPT, net)])]
        (high, net), (adding_high, freed) = map(_high_and_net, (self.backward, self.adding))

        def backward(high: int, *more: Change) -> Changes:
            return [(node, [(_TEMPORARY, high), (_TEMPORARY, -high), (_KEPT, freed), *more])]

        lasting = backward(high, (_GRADIENTS, net - freed))
        part = replace(self, kinds=_COARSE_KINDS, forward=forward, backward=lasting, is_coarse=True)
        vars(part)["adding"] = backward(adding_high)
        return part


def _high_and_net(passes: Changes) -> tuple[int, int]:
    levels = list(accumulate((size for _, changes in passes for _, size in changes), initial=0))
    return max(levels), levels[-1]


def blocks_of(measurements: Measurements) -> set[str]:
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for weight in measurements.weights:
        if not weight.is_buffer:
            shapes.setdefault(weight.module, []).append(weight.shape)
    return set(outermost_blocks(measurements.modules, shapes))


def _joined(segments: list[Segment]) -> list[Segment]:
    """Join what runs between two blocks to the first of them, and leave out an empty end."""
    joined = segments[:1]
    for segment in segments[1:]:
        if segment.block or (segment is segments[-1] and segment.nodes):
            joined.append(segment)
        else:
            joined[-1] = joined[-1]._replace(
                nodes=range(joined[-1].nodes.start, segment.nodes.stop)
            )
    return joined


def _sent_bytes(measurements: Measurements, segment: Segment) -> int:
    """Count what later parts take. A later stage makes its own masks and tables of positions."""
    graph, nodes, sizes = measurements.graph, measurements.nodes, []
    for node in segment.nodes:
        for taker, edge in graph.succ[node].items():
            if taker >= segment.nodes.stop and nodes[taker]["kind"] == "operation":
                sizes.append(edge["tensor"].nbytes if "float" in edge["tensor"].dtype else 0)
                break
    return sum(sizes) if segment.block else max(sizes, default=0)


def _weights_by_part(
    measurements: Measurements, segments: list[Segment], blocks: Container[str]
) -> Iterator[tuple[int, list[int]]]:
    """Yield each weight's place, and the parts that need it. The first of those is its owner."""
    part_of = finder_of(segments)
    users: dict[str, dict[int, None]] = {}
    for number, node in enumerate(measurements.nodes):
        for name in node["weights"]:
            users.setdefault(name, {})[part_of(number)] = None
    first_of = {segment.block: at for at, segment in reversed(list(enumerate(segments)))}
    for place, weight in enumerate(measurements.weights):
        block = block_of(weight.module, blocks)
        yield place, list(users.get(weight.name, [first_of.get(block, 0) if block else 0]))


def parts_of(measurements: Measurements, blocks: Container[str]) -> list[Part]:
    """Cut a training step of one micro-batch at the calls of its blocks."""
    events, segments = measurements.events, _joined(segments_of(measurements, blocks))
    assert events is not None
    forward, backward = ([list[tuple[int, Sequence[Change]]]() for _ in segments] for _ in range(2))
    part_of, has_turned = finder_of(segments), False
    forward[0].append((segments[0].nodes.start, events.changes[: events.spans[0][0]]))
    for phase, node, changes in changes_by_span(events):
        if has_turned and phase == "forward":
            raise FxsumError(
                f"{named('pipeline_parallel')} and Megatron need a step with one forward and one "
                "backward pass, and this one calls backward() itself. Pass the model instead.",
                option="pipeline_parallel",
            )
        has_turned |= phase == "backward"
        if phase != "optimizer" and node != NO_NODE:
            (backward if has_turned else forward)[part_of(node)].append((node, changes))
    owned, borrowed = ([list[int]() for _ in segments] for _ in range(2))
    for place, (owner, *others) in _weights_by_part(measurements, segments, blocks):
        owned[owner].append(place)
        for other in others:
            borrowed[other].append(place)
    return [
        Part(
            *segment,
            events.kinds,
            forward[at],
            backward[at],
            owned[at],
            borrowed[at],
            _sent_bytes(measurements, segment),
        )
        for at, segment in enumerate(segments)
    ]


def lengthened(parts: Sequence[Part], stand_ins: Sequence[str]) -> list[Part] | None:
    """Return a shortened model's parts as the whole one has them, if its blocks ran once each."""
    by_block = {part.block: part for part in parts}
    if [part.block for part in parts if part.block] != list(dict.fromkeys(stand_ins)):
        return None
    before, after = ([it for it in end if not it.block] for end in (parts[:1], parts[-1:]))
    return [*before, *(by_block[name] for name in stand_ins), *after]
