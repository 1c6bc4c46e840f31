"""The largest tensors that are alive at a peak, worked out from a report's events."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import nlargest
from itertools import accumulate
from math import prod
from operator import attrgetter, itemgetter

from fxsum.dag.events import NO_NODE, Events
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Node, PeakTensor, TensorInfo, Weight

_LISTED = 8  # of each kind, so that a model's many weights do not hide its activations


def _alive_at_peak(events: Events, is_forward: bool) -> Counter[int]:
    """Return the bytes of each allocation at the high point of the forward pass or the step."""
    changes, spans = events.changes, events.spans
    if is_forward:
        changes = [(key, 0 if events.kinds[key] == "gradients" else size) for key, size in changes]
        spans = [span for span in spans if span[2] == "forward"] or spans
    levels = list(accumulate(map(itemgetter(1), changes), initial=0))
    moments = (moment for start, stop, _, _ in spans for moment in range(start, stop + 1))
    alive = Counter[int]()
    for allocation, nbytes in changes[: max(moments, key=levels.__getitem__)]:
        alive[allocation] += nbytes
    return +alive


def _described(nbytes: int, candidates: list[TensorInfo], half: str) -> TensorInfo:
    """Describe an allocation as one of its operation's tensors, or as a cast or a mask of one."""
    for tensor in candidates:
        if tensor.nbytes == nbytes:
            return tensor
    for tensor in candidates:
        for dtype, size in ("float32", 4), (half, 2), ("bool", 1):
            if dtype and size * prod(tensor.shape) == nbytes:
                return TensorInfo(tensor.shape, dtype, nbytes)
    return TensorInfo((nbytes,), "uint8", nbytes)


def _info(weight: Weight) -> TensorInfo:
    return TensorInfo(weight.shape, weight.dtype, weight.nbytes)


def _first_user(measurements: Measurements, number: int) -> Node:
    return measurements.nodes[min(measurements.graph.succ[number], default=number)]


def _allocated(
    measurements: Measurements, events: Events, is_forward: bool
) -> Iterator[PeakTensor]:
    nodes, weights = measurements.nodes, {weight.name: weight for weight in measurements.weights}
    half = measurements.settings["autocast"] or ""
    by_kind: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for allocation, nbytes in _alive_at_peak(events, is_forward).items():
        by_kind[events.kinds[allocation]].append((allocation, nbytes))
    given = {number: node["outputs"][0] for number, node in enumerate(measurements.inputs)}
    for kind, allocations in by_kind.items():
        for allocation, nbytes in nlargest(_LISTED, allocations, key=itemgetter(1)):
            _, _, phase, number = events.makers[allocation]
            ports = [port for port, tensor in given.items() if tensor.nbytes == nbytes]
            if kind in ("inputs", "cache") and ports:
                candidates, node = [given.pop(ports[0])], _first_user(measurements, ports[0])
            elif number == NO_NODE:
                owners = [weight for weight in weights.values() if weight.nbytes == nbytes]
                shapes = {_info(weight) for weight in owners}
                tensor = _described(nbytes, [*shapes] if len(shapes) == 1 else [], half)
                yield PeakTensor(*tensor, owners[0].module if len(owners) == 1 else "", "", kind)
                continue
            else:
                node = nodes[number]
                own = [_info(weights[name]) for name in node["weights"] if name in weights]
                sides = node["outputs"], node["inputs"]
                first, second = sides if phase == "forward" else sides[::-1]
                is_weights = kind in ("gradients", "weights")
                candidates = [*own, *first] if is_weights else [*first, *second, *own]
            tensor = _described(nbytes, candidates, half)
            yield PeakTensor(*tensor, node["module"], node["source"], kind)


def _resident(measurements: Measurements) -> Iterator[PeakTensor]:
    if any(note.code == "offloaded" for note in measurements.notes):
        return  # those on the device are among the events
    if len(measurements.stages) > 1:
        return  # each stage has only some
    sources = {name: it["source"] for it in reversed(measurements.nodes) for name in it["weights"]}
    for weight in nlargest(_LISTED, measurements.weights, key=attrgetter("nbytes")):
        kind = "buffers" if weight.is_buffer else "weights"
        yield PeakTensor(*_info(weight), weight.module, sources.get(weight.name, ""), kind)


def tensors_at_peak(measurements: Measurements, is_forward: bool) -> tuple[PeakTensor, ...]:
    """List the largest tensors of each kind at the forward pass's peak, or at the whole step's."""
    if measurements.events is None:
        return ()
    found = *_allocated(measurements, measurements.events, is_forward), *_resident(measurements)
    return tuple(sorted(found, key=attrgetter("nbytes"), reverse=True))
