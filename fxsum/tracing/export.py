"""A trace's fx graph as a GraphModule that stands alone."""

from __future__ import annotations

import re
import unicodedata
from keyword import iskeyword
from typing import Any

import numpy
import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate, map_arg

from fxsum.dag.records import Weight
from fxsum.shape_prop.record import Record, record_of
from fxsum.tracing.trace import Trace

_META = torch.device("meta")
_UNWRITABLE = re.compile(r'["\\\x00-\x1f\ud800-\udfff]')
_OWN_ATTRIBUTES = ("meta", "training")  # of a GraphModule, beside those of its class
_PYTHON_DTYPES: dict[type, torch.dtype] = {int: torch.long, float: torch.double, bool: torch.bool}


def _writable(value: Any) -> Any:
    if isinstance(value, numpy.ndarray | numpy.generic):
        return value.tolist()
    if isinstance(value, torch.device):
        return _META
    if isinstance(value, type):  # as in dtype=int
        return _PYTHON_DTYPES.get(value, value)
    return None if isinstance(value, torch.Generator) else value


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


def _meta_weight(node: fx.Node, weight: Weight | None) -> Tensor:
    about = node.meta["tensor_meta"]
    dtype = torch.float32 if about.is_quantized else about.dtype
    tensor = torch.empty_strided(about.shape, about.stride, dtype=dtype, device=_META)
    return tensor if weight is None or weight.is_buffer else nn.Parameter(tensor, weight.trainable)


def _on_meta(node: fx.Node, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return an operation's arguments, changed so that it makes its tensors on the meta device."""
    record = record_of(node)
    takes_device = any("device" in operator.kwargs for operator in record.operators)
    is_factory = node.op == "call_function" and not node.all_input_nodes
    if "device" in kwargs or (is_factory and (takes_device or record.function.endswith("tensor"))):
        kwargs["device"] = _META
    if record.function == "to" and len(args) > 1 and isinstance(args[1], str | int):
        args = (args[0], _META, *args[2:])
    return args, kwargs


def graph_module(trace: Trace) -> fx.GraphModule:
    """Wrap a trace's graph, node for node and with the same records, so that it can be run.

    The nodes get readable names. Weights and new tensors are on meta, so a run takes no memory.
    """
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    attributes: dict[str, Any] = {}

    def attribute(value: Any, name: str = "") -> fx.Node:
        name = _attribute_path(name) if name and "<unregistered>" not in name else ""
        if not name or name in attributes:
            name = f"constant{len(attributes)}"
        attributes[name] = value
        node = graph.get_attr(name)
        node.meta["fxsum"] = Record("weight")
        return node

    def constant(value: Any) -> Any:
        return attribute(value) if isinstance(value, torch.ScriptObject) else _writable(value)

    for node in trace.graph.nodes:
        record = record_of(node)
        if record.kind == "weight":
            weight = trace.weights.get(record.resident) if record.resident else None
            copy = attribute(_meta_weight(node, weight), weight.name if weight else "")
        elif record.kind == "input":
            copy = graph.placeholder(_identifier(node.target))
            copy.target = copy.name  # two paths may come out alike
        else:
            arguments = map_arg((node.args, node.kwargs), copies.__getitem__)
            args, kwargs = map_aggregate(arguments, constant)
            if record.kind == "operation":
                args, kwargs = _on_meta(node, args, dict(kwargs))
            name = "constant" if record.function == "lift_fresh" else record.label or None
            copy = graph.create_node(node.op, node.target, tuple(args), kwargs, name)
            if record.kind == "operation":
                copy.meta["nn_module_stack"] = _module_stack(trace, record.call)
        copy.meta.update(node.meta)
        copies[node] = copy
    return fx.GraphModule(attributes, graph, _identifier(trace.name))
