"""A trace's fx graph as a GraphModule that stands alone."""

from __future__ import annotations

import re
import unicodedata
from functools import cached_property
from keyword import iskeyword
from typing import Any

import numpy
import torch
from torch import Tensor, fx, nn
from torch.fx.node import has_side_effect, map_aggregate, map_arg

from fxsum import _torch
from fxsum.dag.graph import identifiers
from fxsum.dag.records import Weight
from fxsum.fake.history import Source
from fxsum.fake.operators import traits_of
from fxsum.shape_prop.record import Record, record_of
from fxsum.tracing.trace import Trace

_UNWRITABLE = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')
_OWN_ATTRIBUTES = ("meta", "training")  # of a GraphModule, beside those of its class
_PYTHON_DTYPES: dict[type, torch.dtype] = {int: torch.long, float: torch.double, bool: torch.bool}


@has_side_effect
def keep_write(result: object) -> None:
    """Take the result of a write into other memory, so that `eliminate_dead_code` leaves it."""


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


def _attribute_path(name: str) -> str:
    """Return a weight's name, changed only where fx could not write it or would hide it."""
    parts = [
        f"{_identifier(part)}_"
        if iskeyword(part)
        or _UNWRITABLE.search(part)
        or hasattr(fx.GraphModule, part)
        or _is_changed_by_python(part)
        else part
        for part in name.split(".")
    ]
    return ".".join([f"{parts[0]}_" if parts[0] in _OWN_ATTRIBUTES else parts[0], *parts[1:]])


def _is_changed_by_python(name: str) -> bool:
    """Whether Python's parser would read another identifier, as it does for a ligature."""
    return name.isidentifier() and unicodedata.normalize("NFKC", name) != name


def _module_stack(trace: Trace, call: int | None) -> dict[str, tuple[str, type]]:
    stack = []
    while call:
        module = trace.calls[call].module
        stack.append((module, (module, trace.classes[module])))
        call = trace.calls[call].parent
    return dict(reversed(stack))


def _names(trace: Trace) -> dict[Record, str]:
    """Name the nodes as the DAG names its own, and then the others."""
    inputs = (record for record in trace.records if record.kind == "input")
    stems = {record: port.path for record, port in zip(inputs, trace.inputs, strict=True)}
    stems |= {record: record.label for record in trace.operations}
    for resident, weight in trace.weights.items():
        if not weight.is_buffer and trace.weight_records[resident].counts_its_weight:
            stems[trace.weight_records[resident]] = weight.name
    for record in trace.records:
        known = trace.weights.get(record.resident) if record.resident else None
        if record.kind != "output":
            other = "getitem" if record.kind == "item" else "constant"
            stems.setdefault(record, known.name if known else other)
    return dict(zip(stems, identifiers(stems.values()), strict=True))


def _stored(trace: Trace, node: fx.Node, weight: Weight | None) -> Tensor:
    """Return a parameter on meta, or a copy of a buffer or a constant whose values are known."""
    about, source = node.meta["tensor_meta"], trace.trails.get(node)
    dtype = torch.float32 if about.is_quantized else about.dtype
    blank = torch.empty_strided(about.shape, about.stride, dtype=dtype, device="meta")
    if weight is not None and not weight.is_buffer:
        return nn.Parameter(blank, weight.trainable)
    if isinstance(source, Source) and source.fetch and source.layout.size == about.shape:
        return blank if about.is_quantized else source.fetch()
    return blank


def _writes_elsewhere(trace: Trace, node: fx.Node) -> bool:
    """Whether an operation writes to memory that may be read without going through its node."""
    record = record_of(node)
    known = (call.op for call in record.operators if isinstance(call.op, _torch.OpOverload))
    if record.activation_bytes or not any(traits_of(op).written for op in known):
        return False
    maker = trace.operation(record.operands[0].source) if record.operands else None
    return not node.users or maker is None or maker.family == "view"


class _Exporter:
    """Copies a trace's graph node for node, and adds what it needs to run on any device."""

    def __init__(self, trace: Trace) -> None:
        self.graph, self.attributes = fx.Graph(), dict[str, Any]()
        self._trace, self._names = trace, _names(trace)
        self._taken = set(self._names.values())
        self._copies: dict[fx.Node, fx.Node] = {}
        # Inputs come first, so that the device is known from then on.
        for node in sorted(trace.graph.nodes, key=lambda node: node.op != "placeholder"):
            self._copy(node)

    def _added(self, stem: str, op: str, target: Any, *args: Any) -> fx.Node:
        """Append a node that stands for no call of the model's, and costs nothing."""
        name = f"{stem}_" if stem in self._taken else stem
        node = self.graph.create_node(op, target, args, name=name)
        node.meta["fxsum"] = Record("weight" if op == "get_attr" else "item")
        return node

    @cached_property
    def _device(self) -> fx.Node | torch.device:
        """The device of the first input, on which all new tensors are made."""
        first = next(iter(self.graph.find_nodes(op="placeholder")), None)
        if first is None:
            return torch.device("meta")
        return self._added("input_device", "call_function", getattr, first, "device")

    def _held(self, value: Any, name: str = "") -> str:
        """Make a value an attribute of the module, and return its path."""
        path = _attribute_path(name) if name and "<unregistered>" not in name else ""
        if not path or path in self.attributes:
            path = f"constant{len(self.attributes)}"
        self.attributes[path] = value
        return path

    def _writable(self, value: Any) -> Any:
        if isinstance(value, torch.ScriptObject):
            return self._added("packed_weights", "get_attr", self._held(value))
        if isinstance(value, numpy.ndarray | numpy.generic):
            return value.tolist()
        if isinstance(value, torch.device):
            return self._device
        if isinstance(value, type):  # as in dtype=int
            return _PYTHON_DTYPES.get(value, value)
        return None if isinstance(value, torch.Generator) else value

    def _arguments(self, node: fx.Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return a node's arguments, with no device written into them."""
        record = record_of(node)
        arguments = map_arg((node.args, node.kwargs), self._copies.__getitem__)
        given: Any = map_aggregate(arguments, self._writable)
        args, kwargs = tuple(given[0]), dict(given[1])
        takes_device = any("device" in operator.kwargs for operator in record.operators)
        is_factory = node.op == "call_function" and not node.all_input_nodes
        is_made = is_factory and (takes_device or record.function.endswith("tensor"))
        if "device" in kwargs or is_made:
            kwargs["device"] = self._device
        if record.function == "to" and len(args) > 1 and isinstance(args[1], str | int):
            args = (args[0], self._device, *args[2:])
        return args, kwargs

    def _copy(self, node: fx.Node) -> None:
        trace, record, stored = self._trace, record_of(node), None
        name = self._names.get(record)
        if record.kind == "weight":
            weight = trace.weights.get(record.resident) if record.resident else None
            stored = _stored(trace, node, weight)
            path = self._held(stored, weight.name if weight else "")
            copy = self.graph.create_node("get_attr", path, name=name)
        elif record.kind == "input":
            copy = self.graph.create_node("placeholder", str(name), name=name)
        else:
            copy = self.graph.create_node(node.op, node.target, *self._arguments(node), name)
        copy.meta.update(node.meta)
        if record.kind == "operation":
            copy.meta["nn_module_stack"] = _module_stack(trace, record.call)
            if _writes_elsewhere(trace, node):
                self._added("kept_write", "call_function", keep_write, copy)
        if stored is not None and not stored.is_meta:  # so that meta inputs run too
            copy = self._added(f"{name}_there", "call_method", "to", copy, self._device)
            copy.meta["tensor_meta"] = node.meta["tensor_meta"]
        self._copies[node] = copy


def _holder(root: nn.Module, path: str) -> tuple[nn.Module, str]:
    """Return the module that holds a path's last name, made if it is not there, and that name."""
    *parents, leaf = path.split(".")
    for name in parents:
        if not hasattr(root, name):
            root.add_module(name, nn.Module())
        root = getattr(root, name)
    return root, leaf


def _match_state(module: fx.GraphModule, trace: Trace, attributes: dict[str, Any]) -> None:
    """Give the module the keys of the model's `state_dict`, so that it can load that."""
    paths: dict[str, Tensor] = {}
    for weight in trace.weights.values():
        first = attributes.get(_attribute_path(weight.name))
        if first is None:  # a buffer that the call never used
            first = torch.empty(weight.shape, dtype=getattr(torch, weight.dtype), device="meta")
        names = dict.fromkeys((weight.name, *weight.aliases), first)
        paths |= {name: it for name, it in names.items() if "<unregistered>" not in name}
    for name, value in paths.items():
        holder, leaf = _holder(module, _attribute_path(name))
        if isinstance(value, nn.Parameter):
            holder.register_parameter(leaf, value)
        else:
            holder.register_buffer(leaf, value, persistent=name not in trace.unsaved_buffers)
    for path in attributes.keys() - set(map(_attribute_path, paths)):
        if isinstance(attributes[path], Tensor) and not isinstance(attributes[path], nn.Parameter):
            module.register_buffer(path, attributes[path], persistent=False)


def graph_module(trace: Trace) -> fx.GraphModule:
    """Wrap a trace's graph, with the same records, so that it can be run.

    Parameters are on meta until the user loads them. New tensors go where the first input is.
    """
    exporter = _Exporter(trace)
    module = fx.GraphModule(exporter.attributes, exporter.graph, _identifier(trace.name))
    _match_state(module, trace, exporter.attributes)
    return module
