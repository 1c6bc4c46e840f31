"""Reads torch's profile of a run, and gives its times to the nodes of the DAG."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

import torch

from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Node
from fxsum.measure.running import MODULE_MARK, UPDATE_MARK

# A module's name, and the name of an operator that it called.
Place: TypeAlias = tuple[str, str]
_UPDATE: Place = ("", UPDATE_MARK)
_BACKWARD = "autograd::engine::evaluate_function"
_LABELS = {"scaled_dot_product_attention": "attention"}


def peak_in(profiler: Any, device: torch.device) -> int:
    """Return the most bytes that a run allocated on a device and had not freed."""
    events = profiler.profiler.kineto_results.events()
    changes = sorted(
        (event.start_ns(), at, event.nbytes())
        for at, event in enumerate(events)
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    )
    return max(accumulate((nbytes for _, _, nbytes in changes), initial=0))


def _outermost(event: Any, module: str) -> Iterator[tuple[Place, Any]]:
    """Yield the operators that a module called, and the steps of the backward pass."""
    if event.name.startswith(MODULE_MARK):
        module = event.name.removeprefix(MODULE_MARK)
        for child in event.cpu_children:
            yield from _outermost(child, module)
    elif not event.name.startswith("["):
        name = event.name.removeprefix("aten::").strip("_")
        yield (module, _LABELS.get(name, name)), event


def _sequence_numbers(event: Any) -> Iterator[int]:
    yield event.sequence_nr
    for child in event.cpu_children:
        yield from _sequence_numbers(child)


def times_in(profiler: Any, device: torch.device) -> dict[Place, float]:
    """Return the microseconds of each module's operators, with those of their gradients."""
    roots = [it for it in profiler.events() if not it.cpu_parent and it.device_type.name == "CPU"]
    times: dict[Place, float] = defaultdict(float)
    makers: dict[int, Place] = {}  # by autograd's number; the last operator to show it made it
    for root in sorted(roots, key=lambda event: event.time_range.start):
        for place, event in _outermost(root, ""):
            if event.name.startswith(_BACKWARD):
                place = makers.get(event.sequence_nr, _UPDATE)
            else:
                makers |= {number: place for number in _sequence_numbers(event) if number >= 0}
            times[place] += (
                event.device_time_total if device.type == "cuda" else event.cpu_time_total
            )
    return times


def _spread(amount: float, weights: Mapping[int, float], shares: list[float]) -> None:
    total = sum(weights.values())
    for number, weight in weights.items():
        shares[number] += amount * (weight / total if total else 1 / len(weights))


def _work(node: Node) -> float:
    """Guess at a node's cost, to divide a time that the profile does not divide."""
    moved = sum(kernel.read_bytes + kernel.written_bytes for kernel in node["kernels"])
    return node["flops"] / 16 + moved


def _within(measurements: Measurements, module: str) -> Sequence[int]:
    """List the operations of a module and of those that it calls; failing that, of its parent."""
    name: str | None = module
    while name is not None:
        calls = (call for call in measurements.calls if call.module == name)
        if numbers := [number for call in calls for number in range(call.start, call.stop)]:
            return numbers
        name = measurements.modules[name].parent if name in measurements.modules else ""
    return []


def shares_of(measurements: Measurements, times: Mapping[Place, float]) -> list[float]:
    """Give each time to the operations of its name in its module, or else to the module's rest."""
    nodes, calls = measurements.nodes, measurements.calls
    at_place: dict[Place, list[int]] = defaultdict(list)
    unmatched: dict[str, list[int]] = defaultdict(list)
    timed = {module for module, _ in times}
    for number, node in enumerate(nodes):
        if node["call"] is not None:
            call = calls[node["call"]]
            module = calls[call.parent or 0].module if call.implied else call.module
            at_place[module, node["name"]].append(number)
            if (module, node["name"]) not in times:
                # One kernel may have done the work of a module's children, which then never ran.
                while call.module not in timed and call.parent is not None:
                    call = calls[call.parent]
                unmatched[call.module].append(number)
    shares = [0.0] * len(nodes)
    for place, time in times.items():
        if place == _UPDATE and measurements.totals.trainable_params:
            _spread(time, dict(enumerate(node["trainable_params"] for node in nodes)), shares)
        else:
            numbers = at_place.get(place) or unmatched[place[0]] or _within(measurements, place[0])
            _spread(time, {number: _work(nodes[number]) for number in numbers}, shares)
    return shares
