"""Turns a run into measurements: prices each operation and links them into the DAG."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from math import prod

from torch import nn

from fxsum.assembly.notes import notes_of
from fxsum.costs.composites import price_of
from fxsum.costs.experts import inactive_params
from fxsum.costs.registry import Prices
from fxsum.dag.measurements import Edge, Measurements
from fxsum.dag.records import (
    Family,
    ModuleCall,
    Node,
    NodeKind,
    Settings,
    TensorInfo,
    Training,
    Weight,
)
from fxsum.fake.tensor import Storage
from fxsum.memory.cache import cache_outputs
from fxsum.memory.peak import forward_peak
from fxsum.memory.training import OptimizerFactory, step_memory
from fxsum.model.inputs import is_cache_path
from fxsum.tracing.recorder import Operand
from fxsum.tracing.run import Run


def _node(
    kind: NodeKind,
    name: str,
    module: str = "",
    outputs: tuple[TensorInfo, ...] = (),
    family: Family = "other",
) -> Node:
    return {
        "kind": kind,
        "name": name,
        "family": family,
        "module": module,
        "call": None,
        "inputs": (),
        "outputs": outputs,
        "is_cache": False,
        "params": 0,
        "trainable_params": 0,
        "param_bytes": 0,
        "macs": 0,
        "flops": 0,
        "activation_bytes": 0,
        "backward_macs": 0,
        "backward_flops": 0,
        "saved_bytes": 0,
        "live_bytes": 0,
    }


def _is_within(name: str, ancestor: str) -> bool:
    return name != ancestor and (not ancestor or name.startswith(f"{ancestor}."))


class _Assembly:
    def __init__(self, run: Run, prices: Prices) -> None:
        self.run, self.prices = run, prices
        self.operations = run.recorder.operations
        self.priced = [price_of(operation, prices) for operation in self.operations]
        self.calls = list(run.recorder.scopes.calls)
        self.weights = dict(run.inventory.weights)
        self.users: dict[Storage, list[int]] = {}  # of each weight and constant
        self.nodes = [_node("input", port.path, "", (port.operand.tensor,)) for port in run.inputs]
        for node in self.nodes:
            node["is_cache"] = is_cache_path(node["name"].partition(".")[0])
        self.edges: list[Edge] = []
        self.uncounted: Counter[tuple[str, str]] = Counter()  # by operator and module
        self.unregistered: list[Weight] = []

    def link(self, operand: Operand, number: int) -> None:
        tensor, source, writer, _, resident = operand
        if source >= 0:
            self.edges.append((source, number, tensor))
        if source < writer < number:  # written through another view of its storage
            self.edges.append((writer, number, tensor))
        if resident is not None:
            self.users.setdefault(resident, []).append(number)

    def add_operations(self) -> None:
        nodes, calls, weights, link = self.nodes, self.calls, self.weights, self.link
        blank = _node("operation", "")
        steps = zip(self.operations, self.priced, strict=True)
        for number, (operation, price) in enumerate(steps, len(nodes)):
            node, inputs = blank.copy(), []
            node["name"], node["outputs"] = operation.function.label, operation.outputs
            node["family"], node["macs"], node["flops"], uncounted = price
            node["call"] = operation.call
            node["module"] = module = calls[operation.call].module
            node["activation_bytes"] = operation.new_bytes
            node["live_bytes"] = operation.live
            for operand in operation.operands:
                link(operand, number)
                if operand.resident not in weights:
                    inputs.append(operand.tensor)
            node["inputs"] = tuple(inputs)
            nodes.append(node)
            for name in uncounted:
                self.uncounted[name, module] += 1

    def add_outputs(self, is_cache: list[bool]) -> None:
        for port, flag in zip(self.run.outputs, is_cache, strict=True):
            node = _node("output", port.path, "", (port.operand.tensor,))
            node["inputs"], node["is_cache"] = node["outputs"], flag
            self.link(port.operand, len(self.nodes))
            self.nodes.append(node)

    def add_backward(self) -> None:
        first, last = len(self.run.inputs), len(self.run.inputs) + len(self.operations) - 1
        for number, kernels, _ in self.run.recorder.backward or ():
            price, node = self.prices.of_all(kernels), self.nodes[number]
            node["backward_macs"] += price.macs
            node["backward_flops"] += price.flops
            for name in price.uncounted:
                self.uncounted[name, node["module"]] += 1
        for number, nbytes in self.run.saved:
            self.nodes[min(max(number, first), last)]["saved_bytes"] += nbytes

    def imply_calls(self) -> None:
        """Give a product to the submodule whose weight it uses, if Python never called that."""
        called = {call.module for call in self.calls}
        implied: dict[int, list[str]] = {}
        for storage, users in self.users.items():
            weight = self.weights.get(storage)
            if weight is not None and weight.module not in called and len(weight.shape) > 1:
                for number in users:
                    node = self.nodes[number]
                    if node["macs"] and _is_within(weight.module, node["module"]):
                        implied.setdefault(number, []).append(weight.module)
        implied = {number: owners for number, owners in implied.items() if len(set(owners)) == 1}
        if not implied:
            return
        count = len(self.calls)
        for number, owners in implied.items():
            node = self.nodes[number]
            result = node["outputs"][0] if node["outputs"] else None
            self.calls.append(
                ModuleCall(
                    owners[0], node["call"], number, number + 1, node["inputs"], (), result, True
                )
            )
            node["module"], node["call"] = owners[0], len(self.calls) - 1
        # Calls stay in the order that they began; of two that begin together, the outer is first.
        order = sorted(range(len(self.calls)), key=lambda n: (self.calls[n].start, n >= count, n))
        renumbered = {old: new for new, old in enumerate(order)}
        self.calls = [
            call if call.parent is None else call._replace(parent=renumbered[call.parent])
            for call in map(self.calls.__getitem__, order)
        ]
        for node in self.nodes:
            if node["call"] is not None:
                node["call"] = renumbered[node["call"]]

    def find_unregistered(self) -> None:
        """Parameters that the call uses and that no module lists, as those in a plain list."""
        for storage, users in self.users.items():
            original = self.run.twins.originals.get(storage)
            if storage not in self.weights and isinstance(original, nn.Parameter):
                module, twin = self.nodes[users[0]]["module"], self.run.twins.resident(original)
                shape, dtype, _ = twin.fx_layout.info
                name = f"{module}.<unregistered>".lstrip(".")
                self.weights[storage] = weight = Weight(
                    name,
                    module,
                    shape,
                    dtype,
                    prod(shape),
                    storage.nbytes,
                    twin.requires_grad,
                    False,
                )
                self.unregistered.append(weight)
                self.run.inventory.parameters.append(twin)

    def _own_user(self, module: str, users: Iterable[int]) -> Node | None:
        """The module's first operation among them that is no view, or else its first."""
        view = None
        for number in users:
            node = self.nodes[number]
            if node["module"] == module and node["kind"] == "operation":
                if node["family"] != "view":
                    return node
                view = view or node
        return view

    def place_parameters(self) -> Iterator[Weight]:
        """Put each on one node of its owner's. Yields those that nothing uses."""
        for storage, weight in self.weights.items():
            if weight.is_buffer:
                continue
            users = self.users.get(storage, ())
            node = self._own_user(weight.module, users)
            if node is None:
                tensor = TensorInfo(weight.shape, weight.dtype, weight.nbytes)
                node = _node("parameter", weight.name.rpartition(".")[2], weight.module, (tensor,))
                self.edges += [(len(self.nodes), user, tensor) for user in users]
                self.nodes.append(node)
            node["params"] += weight.numel
            node["trainable_params"] += weight.numel * weight.trainable
            node["param_bytes"] += weight.nbytes
            if not users:
                yield weight

    def tokens(self, is_decoding: bool) -> int | None:
        """The size of the first integer input, in a model that looks up embeddings."""
        if not any(price.family == "embedding" for price in self.priced):
            return None
        candidates = [
            port
            for port in self.run.inputs
            if port.operand.tensor.dtype in ("int64", "int32") and "mask" not in port.path
        ]
        if is_decoding:
            candidates.sort(key=lambda port: not port.path.startswith("decoder_"))
        first = candidates[0].operand.tensor if candidates else None
        return prod(first.shape) if first is not None and len(first.shape) == 2 else None


def assemble(
    run: Run, prices: Prices, settings: Settings, optimizer: str | OptimizerFactory | None = None
) -> Measurements:
    parts = _Assembly(run, prices)
    is_cache = cache_outputs(run, parts.priced)
    parts.add_operations()
    parts.add_outputs(is_cache)
    parts.add_backward()
    parts.imply_calls()
    parts.find_unregistered()
    unused = list(parts.place_parameters())
    parameters = [weight for weight in parts.weights.values() if not weight.is_buffer]
    param_bytes = sum(weight.nbytes for weight in parameters)
    resident = sum(storage.nbytes for storage in parts.weights.keys() | parts.users.keys())
    for node in parts.nodes[len(run.inputs) : len(run.inputs) + len(parts.operations)]:
        node["live_bytes"] += resident
    peak = training = None
    if parts.calls:
        peak = forward_peak(run, param_bytes, resident - param_bytes, is_cache)
    if run.recorder.backward is not None and run.error is None:
        memory = step_memory(run, parameters, resident - param_bytes, optimizer, settings)
        names = ("backward_macs", "backward_flops", "saved_bytes")
        sums = {name: sum(node[name] for node in parts.nodes) for name in names}  # type: ignore[literal-required]
        training = Training(**sums, **memory._asdict())
    modules = run.subject.infos()
    used = {weight.module for storage, weight in parts.weights.items() if storage in parts.users}
    return Measurements(
        name=run.subject.name,
        settings=settings,
        nodes=parts.nodes,
        edges=parts.edges,
        modules=modules,
        calls=tuple(parts.calls),
        weights=tuple(parts.weights.values()),
        notes=tuple(notes_of(run, modules, used, unused, parts.unregistered, parts.uncounted)),
        inactive_params=inactive_params(run, modules, parts.weights, parts.users, parts.nodes),
        tokens=parts.tokens(bool(settings.context)),
        peak=peak,
        training=training,
    )
