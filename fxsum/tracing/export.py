"""A run's fx graph as a GraphModule that stands alone."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate, map_arg

from fxsum.fake.tensor import Fake
from fxsum.model.inputs import tensors_by_path
from fxsum.shape_prop.effects import rebuilt
from fxsum.tracing.run import Run

_META = torch.device("meta")
_PYTHON_DTYPES: dict[type, torch.dtype] = {int: torch.long, float: torch.double, bool: torch.bool}


def _returned(value: Any) -> Any:
    """The result in plain containers, as fx can write no others."""
    if isinstance(value, Mapping):
        return {key: _returned(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return rebuilt([] if isinstance(value, list) else (), [_returned(item) for item in value])
    if value is None or isinstance(value, Fake | bool | int | float | str):
        return value
    return tuple(tensor for _, tensor in tensors_by_path(value)) or None


def _writable(value: Any) -> Any:
    if isinstance(value, numpy.ndarray | numpy.generic):
        return value.tolist()
    if isinstance(value, torch.device):
        return _META
    if isinstance(value, type):  # as in dtype=int
        return _PYTHON_DTYPES.get(value, value)
    return None if isinstance(value, torch.Generator) else value


def _identifier(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name)


def _module_stack(run: Run, call: int | None) -> dict[str, tuple[str, type]]:
    stack = []
    while call:
        record = run.recorder.scopes.calls[call]
        stack.append((record.module, (record.module, type(run.subject.modules[record.module]))))
        call = record.parent
    return dict(reversed(stack))


def graph_module(run: Run) -> fx.GraphModule:
    """Its weights are meta twins and its tensors are made on meta, so running it takes nothing."""
    propagator = run.recorder.propagator
    propagator.add_output(_returned(run.result))
    operations = {each.fx_node: each for each in run.recorder.operations}
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    attributes: dict[str, Any] = {}

    def attribute(value: Any, name: str | None = None) -> fx.Node:
        name = name or f"constant{len(attributes)}"
        attributes[name] = value
        return graph.get_attr(name)

    def constant(value: Any) -> Any:
        return attribute(value) if isinstance(value, torch.ScriptObject) else _writable(value)

    for node in propagator.graph.nodes:
        if node.op == "get_attr":
            weight = run.inventory.weights.get(propagator.attributes.get(node))  # type: ignore[arg-type]
            about = node.meta["tensor_meta"]
            twin: Tensor = torch.empty_strided(
                about.shape, about.stride, dtype=about.dtype, device=_META
            )
            name = None if weight is None or weight.name in attributes else weight.name
            if weight is not None and not weight.is_buffer:
                twin = nn.Parameter(twin, weight.trainable)
            copy = attribute(twin, name)
        elif node.op == "placeholder":
            copy = graph.placeholder(_identifier(node.target))
            copy.target = copy.name  # two paths may come out alike
        else:
            args, kwargs = map_aggregate(
                map_arg((node.args, node.kwargs), copies.__getitem__), constant
            )
            target, label = node.target, None
            if node in operations:
                function = operations[node].function
                label = function.label
                target, args, kwargs = _on_meta(node, function.name, args, dict(kwargs))
                is_made = any("device" in each.kwargs for each in operations[node].kernels)
                if (
                    node.op == "call_function"
                    and not node.all_input_nodes
                    and (is_made or function.name.endswith("tensor"))
                ):
                    kwargs["device"] = _META
                if function.name == "lift_fresh":
                    label = "constant"
                node.meta["nn_module_stack"] = _module_stack(run, operations[node].call)
            copy = graph.create_node(node.op, target, tuple(args), kwargs, label)
        copy.meta.update(node.meta)
        copies[node] = copy
    return fx.GraphModule(attributes, graph, _identifier(run.subject.name))


def _on_meta(node: fx.Node, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    if "device" in kwargs:
        kwargs["device"] = _META
    if name == "to" and len(args) > 1 and isinstance(args[1], str | int):
        args = (args[0], _META, *args[2:])
    return node.target, args, kwargs
