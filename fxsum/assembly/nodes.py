"""Turns an annotated trace into the DAG, and the tables beside it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from fxsum._utils.frames import spelt
from fxsum.assembly.notes import notes_of
from fxsum.costs.experts import inactive_params
from fxsum.costs.kernels import Descriptions
from fxsum.costs.registry import Prices
from fxsum.dag.graph import Edge, as_attributes, graph_of
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Kernel, ModuleCall, Node, NodeKind, TensorInfo
from fxsum.memory.cache import cache_outputs
from fxsum.memory.peak import forward_peak, highs, resident_bytes
from fxsum.memory.training import step_memory
from fxsum.model.inputs import is_cache_path
from fxsum.options import Settings
from fxsum.shape_prop.record import Record
from fxsum.tracing.trace import Step, Trace

_FREE = Record("item")


def _node(
    kind: NodeKind,
    name: str,
    record: Record,
    outputs: tuple[TensorInfo, ...],
    inputs: tuple[TensorInfo, ...] = (),
    is_cache: bool = False,
) -> Node:
    return {
        "kind": kind,
        "name": name,
        "family": record.family,
        "module": record.module,
        "call": None,
        "inputs": inputs,
        "outputs": outputs,
        "weights": (),
        "function": record.place.helper if record.place else "",
        "source": spelt(record.place),
        "is_cache": is_cache,
        "params": record.params,
        "trainable_params": record.trainable_params,
        "param_bytes": record.param_bytes,
        "macs": record.macs,
        "flops": record.flops,
        "activation_bytes": record.activation_bytes,
        "backward_macs": record.backward_macs,
        "backward_flops": record.backward_flops,
        "saved_bytes": record.saved_bytes,
        "live_bytes": 0,
        "kernels": record.kernels,
        "backward_kernels": record.backward_kernels,
        "moved_bytes": 0,
        "seconds": 0.0,
        "bound": "",
    }


def _operation_nodes(trace: Trace, highs: Sequence[int]) -> Iterator[Node]:
    weights, resident = trace.weights, sum(resident_bytes(trace))
    distinct: dict[tuple[str, ...], tuple[str, ...]] = {}  # a loop uses the same ones each time
    for operation, high in zip(trace.operations, highs, strict=True):
        given = [
            operand.tensor for operand in operation.operands if operand.resident not in weights
        ]
        node = _node("operation", operation.label, operation, operation.outputs, tuple(given))
        node["call"], node["live_bytes"] = operation.call, resident + high
        if len(given) < len(operation.operands):
            used = (
                weights.get(operand.resident) for operand in operation.operands if operand.resident
            )
            names = tuple([weight.name for weight in used if weight and not weight.is_buffer])
            node["weights"] = distinct.setdefault(names, names)
        if operation.backward_kernels or operation.family == "collective":
            kernels = operation.kernels + operation.backward_kernels
            node["moved_bytes"] = sum(k.moved_bytes for k in kernels if k.family == "collective")
        yield node


def _edges(trace: Trace) -> list[Edge]:
    """List an edge for each tensor that an operation or an output takes from another node."""
    edges = []
    taken: dict[object, int] = {}  # by each tensor's node, its latest taker: `x * x` takes one
    takers = [operation.operands for operation in trace.operations]
    takers += [[port.operand] for port in trace.outputs]
    for target, operands in enumerate(takers, len(trace.inputs)):
        for tensor, source, writer, _, _, node in operands:
            if source >= 0 and taken.get(node or source) != target:
                taken[node or source] = target
                edges.append((source, target, tensor))
            if source < writer < target:  # written through another view of its storage
                edges.append((writer, target, tensor))
    return edges


def _add_parameter_nodes(trace: Trace, nodes: list[Node], edges: list[Edge]) -> None:
    """Add a node for each parameter that no operation of its own module uses."""
    loose = trace.weight_records
    for resident, weight in trace.weights.items():
        users = trace.users.get(resident, ())
        if weight.is_buffer or not loose[resident].counts_its_weight:
            continue
        tensor = TensorInfo(weight.shape, weight.dtype, weight.nbytes)
        edges += [(len(nodes), user, tensor) for user in dict.fromkeys(users)]
        nodes.append(_node("parameter", weight.name.rpartition(".")[2], loose[resident], (tensor,)))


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
    if not any(operation.family == "embedding" for operation in trace.operations):
        return None
    candidates = [
        port
        for port in trace.inputs
        if port.operand.tensor.dtype in ("int64", "int32") and "mask" not in port.path
    ]
    if is_decoding:
        candidates.sort(key=lambda port: not port.path.startswith("decoder_"))
    first = candidates[0].operand.tensor if candidates else None
    return prod(first.shape) if first is not None and len(first.shape) == 2 else None


def _update(step: Step) -> tuple[tuple[Kernel, int], ...]:
    """Count the optimizer's kernels. A fused one reads weights, gradients and state once."""
    kernels = Counter(Descriptions(Prices()).of_all(step.update_operators))
    weights, state = step.fused_bytes
    if weights:
        kernels[Kernel("update", "elementwise", "", 0, 0, 2 * weights + state, weights + state)] = 1
    return tuple(kernels.items())


def assemble(trace: Trace, settings: Settings) -> Measurements:
    """Measure a trace that `costs.annotation` has been over. The trace stays as it is."""
    settings = {**settings, **trace.settings}
    is_cache, forward_highs = cache_outputs(trace), highs(trace)
    nodes = [
        _node("input", path, _FREE, (operand.tensor,), (), is_cache_path(path.partition(".")[0]))
        for path, operand, _, _ in trace.inputs
    ]
    nodes += map(as_attributes, _operation_nodes(trace, forward_highs))
    for (path, operand, _, _), flag in zip(trace.outputs, is_cache, strict=True):
        nodes.append(_node("output", path, _FREE, (operand.tensor,), (operand.tensor,), flag))
    edges = _edges(trace)
    _add_parameter_nodes(trace, nodes, edges)
    calls = _calls_with_implied(trace, nodes)
    training, profile = step_memory(trace, trace.step, settings) if trace.step else (None, ())
    return Measurements(
        name=trace.name,
        settings=settings,
        graph=graph_of(nodes, edges),
        modules=dict(trace.modules),
        calls=tuple(calls),
        weights=tuple(trace.weights.values()),
        notes=tuple(notes_of(trace)),
        inactive_params=inactive_params(trace),
        tokens=_tokens(trace, bool(settings["context"])),
        peak=forward_peak(trace, forward_highs, is_cache) if trace.calls else None,
        step=training,
        profile=profile,
        update=_update(trace.step) if trace.step else (),
    )
