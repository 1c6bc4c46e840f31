"""Turns an annotated trace into the DAG, and the tables beside it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from math import prod
from operator import attrgetter
from typing import cast

from fxsum._utils.frames import spelt
from fxsum.assembly.arguments import arguments_of
from fxsum.assembly.notes import notes_of
from fxsum.costs.experts import experts_of, inactive_params
from fxsum.costs.kernels import Descriptions
from fxsum.costs.registry import Prices
from fxsum.dag.graph import Edge, graph_of
from fxsum.dag.kernels import Kernel
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import NO_ARGUMENTS, ModuleCall, Node, NodeKind, TensorInfo
from fxsum.dag.roles import is_decoders, role_of
from fxsum.memory.cache import cache_outputs
from fxsum.memory.events import call_events
from fxsum.memory.peak import forward_peak, highs, resident_bytes
from fxsum.memory.training import step_memory
from fxsum.plans.plan import Settings
from fxsum.shape_prop.record import Record
from fxsum.tracing.trace import Step, Trace


class _Defaults:
    """A node's attributes. Copies of a `__dict__` share its keys, and take a third of the room."""

    def __init__(self) -> None:
        self.kind, self.name, self.family = "operation", "", "other"
        self.module, self.call = "", None
        self.inputs = self.outputs = self.weights = ()
        self.function = self.source = ""
        self.arguments, self.is_cache = NO_ARGUMENTS, False
        self.params = self.trainable_params = self.param_bytes = 0
        self.macs = self.flops = self.activation_bytes = 0
        self.backward_macs = self.backward_flops = self.saved_bytes = self.live_bytes = 0
        self.kernels = self.backward_kernels = ()
        self.moved_bytes, self.seconds, self.bound = 0, 0.0, ""
        self.measured_seconds = 0.0


_BLANK = cast(Node, vars(_Defaults()))


def _tensor_node(kind: NodeKind, name: str, tensor: TensorInfo, is_cache: bool = False) -> Node:
    node = _BLANK.copy()
    node["kind"], node["name"], node["is_cache"] = kind, name, is_cache
    node["inputs"], node["outputs"] = (tensor,) if kind == "output" else (), (tensor,)
    return node


def _set_parameters(node: Node, record: Record) -> None:
    node["params"], node["trainable_params"] = record.params, record.trainable_params
    node["param_bytes"] = record.param_bytes


def _operation_nodes(trace: Trace, highs: Sequence[int], resident: int) -> list[Node]:
    weights = trace.weights
    nodes = []
    distinct: dict[tuple[str, ...], tuple[str, ...]] = {}  # a loop uses the same ones each time
    arguments = cache(arguments_of)  # most operations have a twin
    for operation, high in zip(trace.operations, highs, strict=True):
        given, used = [], []
        for operand in operation.operands:
            weight = None if operand.resident is None else weights.get(operand.resident)
            if weight is None:
                given.append(operand.tensor)
            elif not weight.is_buffer:
                used.append(weight.name)
        node = _BLANK.copy()
        node["name"], node["family"] = operation.label, operation.family
        node["module"], node["call"] = operation.module, operation.call
        node["inputs"], node["outputs"] = tuple(given), operation.outputs
        node["macs"], node["flops"] = operation.macs, operation.flops
        node["activation_bytes"], node["live_bytes"] = operation.activation_bytes, resident + high
        node["kernels"], node["arguments"] = operation.kernels, arguments(operation.operators)
        if operation.place is not None:
            node["function"], node["source"] = operation.place.helper, spelt(operation.place)
        if used:
            names = tuple(used)
            node["weights"] = distinct.setdefault(names, names)
            _set_parameters(node, operation)
        if operation.saved_bytes or operation.backward:
            node["saved_bytes"] = operation.saved_bytes
            node["backward_macs"] = operation.backward_macs
            node["backward_flops"] = operation.backward_flops
            node["backward_kernels"] = operation.backward_kernels
        if operation.backward_kernels or operation.family in ("collective", "attention"):
            kernels = operation.kernels + operation.backward_kernels
            node["moved_bytes"] = sum(k.moved_bytes for k in kernels if k.family == "collective")
        nodes.append(node)
    return nodes


def _edges(trace: Trace) -> list[Edge]:
    """List an edge for each tensor that an operation or an output takes from another node."""
    edges = []
    taken: dict[object, int] = {}  # by each tensor's node, its latest taker: `x * x` takes one
    for target, operands in enumerate(trace.takings, len(trace.inputs)):
        for tensor, source, writer, _, _, node in operands:
            if source >= 0 and taken.get(node or source) != target:
                taken[node or source] = target
                edges.append((source, target, tensor))
            if source < writer < target:  # written through another view of its storage
                edges.append((writer, target, tensor))
    return edges


def _add_parameter_nodes(trace: Trace, nodes: list[Node], edges: list[Edge]) -> None:
    """Add a node for each parameter that no operation of its own module uses."""
    for resident, weight in trace.weights.items():
        record = None if weight.is_buffer else trace.weight_records[resident]
        if record is not None and record.counts_its_weight:
            tensor = TensorInfo(weight.shape, weight.dtype, weight.nbytes)
            users = dict.fromkeys(trace.users.get(resident, ()))
            edges += [(len(nodes), user, tensor) for user in users]
            node = _tensor_node("parameter", weight.name.rpartition(".")[2], tensor)
            node["module"] = record.module
            _set_parameters(node, record)
            nodes.append(node)


def _calls_with_implied(trace: Trace, nodes: list[Node]) -> list[ModuleCall]:
    """Add a call for each product that went to an uncalled module, and renumber the calls."""
    calls = list(trace.calls)
    for operation in trace.operations:
        if operation.module != calls[operation.call].module:
            number, node = operation.number, nodes[operation.number]
            result = operation.outputs[0] if operation.outputs else None
            node["call"] = len(calls)
            span = number, number + 1
            calls.append(
                ModuleCall(
                    operation.module, operation.call, *span, node["inputs"], (), result, True
                )
            )
    if len(calls) == len(trace.calls):
        return calls
    # Calls stay in the order that they began; of two that begin together, the outer is first.
    order = sorted(range(len(calls)), key=lambda old: (calls[old].start, calls[old].implied, old))
    renumbered = {old: new for new, old in enumerate(order)}
    for node in nodes:
        if node["call"] is not None:
            node["call"] = renumbered[node["call"]]
    return [
        call if call.parent is None else call._replace(parent=renumbered[call.parent])
        for call in map(calls.__getitem__, order)
    ]


def _tokens(trace: Trace, is_decoding: bool) -> int | None:
    """Count the tokens: the size of the first integer input, in a model that has embeddings."""
    if "embedding" not in map(attrgetter("family"), trace.operations):
        return None
    candidates = [
        port for port in trace.inputs if role_of(port.path, port.operand.tensor.dtype) == "tokens"
    ]
    if is_decoding:
        candidates.sort(key=lambda port: not is_decoders(port.path))
    first = candidates[0].operand.tensor if candidates else None
    return prod(first.shape) if first is not None and len(first.shape) == 2 else None


def _update(step: Step) -> tuple[tuple[Kernel, int], ...]:
    """Count the optimizer's kernels. A fused one reads weights, gradients and state once."""
    kernels = Counter(Descriptions(Prices()).of_all(step.update_operators))
    weights, state = step.fused_bytes
    if weights:
        kernels[Kernel("update", "elementwise", "", 0, 0, 2 * weights + state, weights + state)] = 1
    return tuple(kernels.items())


def _recomputed_macs(trace: Trace) -> int:
    prices = Prices()
    steps = (step for operation in trace.operations for step in operation.backward)
    return sum(
        prices.of_all(step.operators).macs
        for step in steps
        if step.is_counted and step.is_recomputed
    )


def assemble(trace: Trace, settings: Settings) -> Measurements:
    """Measure a trace that `costs.annotation` has been over. The trace stays as it is."""
    settings = {**settings, **trace.settings}
    is_cache, forward_highs, resident = cache_outputs(trace), highs(trace), resident_bytes(trace)
    nodes = [
        _tensor_node("input", path, tensor, role_of(path, tensor.dtype) == "cache")
        for path, (tensor, *_), *_ in trace.inputs
    ]
    nodes += _operation_nodes(trace, forward_highs, sum(resident))
    for port, flag in zip(trace.outputs, is_cache, strict=True):
        nodes.append(_tensor_node("output", port.path, port.operand.tensor, flag))
        nodes[-1]["arguments"] = port.limit
    edges = _edges(trace)
    _add_parameter_nodes(trace, nodes, edges)
    calls = _calls_with_implied(trace, nodes)
    if trace.step:
        training, profile, events = step_memory(trace, trace.step, resident, settings)
    else:
        training, profile, events = None, (), call_events(trace, sum(resident))
    tokens = _tokens(trace, bool(settings["context"]))
    weights, experts = tuple(trace.weights.values()), experts_of(trace)
    return Measurements(
        name=trace.name,
        settings=settings,
        graph=graph_of(nodes, edges),
        modules=dict(trace.modules),
        calls=tuple(calls),
        weights=weights,
        notes=tuple(notes_of(trace, settings)),
        inactive_params=inactive_params(experts, weights),
        experts=experts,
        events=events if trace.calls else None,
        tokens=tokens and tokens // settings["context_parallel"],
        split=trace.split,
        peak=forward_peak(trace, forward_highs, is_cache, resident) if trace.calls else None,
        step=training and replace(training, recomputed_macs=_recomputed_macs(trace)),
        profile=profile,
        update=_update(trace.step) if trace.step else (),
    )
