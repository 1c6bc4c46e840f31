"""Running the JSON graph of a .pt2 archive, inside the modules that it was exported from."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

import torch
from torch import nn

from fxsum.loaders.files.checkpoint import module_at
from fxsum.loaders.libraries import require

Json: TypeAlias = dict[str, Any]

# The format's numbers for torch's enumerations.
DTYPES = dict(
    enumerate(
        [
            *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
            *(torch.float16, torch.float32, torch.float64),
            *(torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.bfloat16),
        ],
        start=1,
    )
) | dict(
    enumerate(
        [
            *(torch.uint16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz),
            *(torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.uint32, torch.uint64),
        ],
        start=28,
    )
)
_MEMORY_FORMATS = dict(
    enumerate(
        [
            torch.contiguous_format,
            torch.channels_last,
            torch.channels_last_3d,
            torch.preserve_format,
        ],
        start=1,
    )
)
_STRIDED = 7
_PLAIN = re.compile(r"as_(int|bool|string)s?|as_int_lists")

# What sizes are computed with. A file may call these and tensor operators, and nothing else.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module, names in (
        ("_operator", operator, "add sub mul truediv floordiv mod pow neg pos abs getitem"),
        ("_operator", operator, "eq ne lt le gt ge and_ or_ xor lshift rshift"),
        ("math", math, "trunc floor ceil sqrt"),
        ("torch", torch, "sym_int sym_float sym_not sym_ite sym_max sym_min sym_sqrt sym_sum"),
    )
    for name in names.split()
}
_OPERATOR = re.compile(r"torch\.ops\.(aten|prims|torchvision)\.(\w+)\.(\w+)")
_TOUCHES_THE_SYSTEM = ("save", "from_file", "_print", "warn", "manual_seed", "set_grad_enabled")
_CHECKS = ("_assert", "sym_constrain_range")


class UnsupportedError(Exception):
    """The archive has something that only torch's own loader reads. The message says what."""


class Replayed(nn.Module):
    """Stands for a submodule, so that its operations are reported under its name."""

    def forward(self, *inputs: Any, run: Callable[[], Any]) -> Any:
        return run()


@dataclass(frozen=True)
class _Name:
    """A reference to a value that the graph computes."""

    name: str


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    outputs: list[Any]
    stack: list[tuple[str, str]]  # each enclosing call's key, and its module's qualified name

    @property
    def reads(self) -> list[str]:
        return list(_names_in([self.args, list(self.kwargs.values())]))


def only_item(union: Json) -> tuple[str, Any]:
    """The format writes a choice as an object with one key."""
    [item] = union.items()
    return item


def module_stack(node: Json) -> Iterator[tuple[str, str, str]]:
    """The calls around a node, outermost first: a key, a qualified name and a class for each."""
    for entry in node["metadata"].get("nn_module_stack", "").split(";"):
        parts = entry.split(",")
        if len(parts) == 3 and not entry.startswith("_empty_nn_module_stack"):
            yield parts[0], parts[1], parts[2]


def _names_in(value: Any) -> Iterator[str]:
    if isinstance(value, _Name):
        yield value.name
    elif isinstance(value, list):
        for item in value:
            yield from _names_in(item)


def _decoded(argument: Json) -> Any:
    kind, value = only_item(argument)
    if _PLAIN.fullmatch(kind):
        return value
    match kind:
        case "as_none":
            return None
        case "name" | "as_name":
            return _Name(value)
        case "as_tensor" | "as_optional_tensor" | "as_sym_int" | "as_sym_bool" | "as_sym_float":
            return _decoded(value)
        case (
            "as_tensors" | "as_optional_tensors" | "as_sym_ints" | "as_sym_bools" | "as_sym_floats"
        ):
            return [_decoded(item) for item in value]
        case "as_float":
            return float(value)  # infinity is written as a string
        case "as_floats":
            return [float(item) for item in value]
        case "as_complex":
            return complex(float(value["real"]), float(value["imag"]))
        case "as_scalar_type" if value in DTYPES:
            return DTYPES[value]
        case "as_memory_format":
            return _MEMORY_FORMATS[value]
        case "as_layout" if value == _STRIDED:
            return torch.strided
        case "as_device":
            return torch.device("cpu")  # no number depends on the device
        case "as_graph":
            return Graph(value["graph"])
    raise UnsupportedError(f"has an argument of the kind {kind}")


def _with_grad(enabled: bool, body: Callable[..., Any], *operands: Any) -> Any:
    with torch.set_grad_enabled(enabled):
        return body(*operands)


def _with_autocast(
    device: str, dtype: Any, enabled: bool, cache: Any, body: Callable[..., Any], *operands: Any
) -> Any:
    with torch.autocast(device, dtype, enabled, cache):
        return body(*operands)


def _branch(test: Any, yes: Callable[..., Any], no: Callable[..., Any], operands: Any) -> Any:
    return (yes if test else no)(*operands)


_WITH_SUBGRAPHS: dict[str, Callable[..., Any]] = {
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _with_grad,
    "torch.ops.higher_order.wrap_with_autocast": _with_autocast,
    "torch.ops.higher_order.cond": _branch,
}


def _function(target: str) -> Callable[..., Any] | None:
    """None for a check, which computes nothing and would refuse another dtype."""
    if found := _ARITHMETIC.get(target) or _WITH_SUBGRAPHS.get(target):
        return found
    named = _OPERATOR.fullmatch(target)
    if named and named[2].startswith(_CHECKS):
        return None
    if named and named[1] == "torchvision":
        require("torchvision", target)  # importing it registers its operators
    if named and named[2] not in _TOUCHES_THE_SYSTEM:
        overloads = getattr(getattr(torch.ops, named[1]), named[2], None)
        if hasattr(overloads, "overloads") and named[3] in overloads.overloads():  # type: ignore[union-attr]
            return getattr(overloads, named[3])  # type: ignore[no-any-return]
    raise UnsupportedError(f"calls {target!r}")


def _step(node: Json) -> _Step | None:
    function = _function(node["target"])
    if function is None:
        return None
    is_positional = [entry.get("kind") == 1 or not entry["name"] for entry in node["inputs"]]
    given = [(entry["name"], _decoded(entry["arg"])) for entry in node["inputs"]]
    outputs = [_decoded(entry) for entry in node["outputs"]]
    if node["target"] in _WITH_SUBGRAPHS and len(outputs) == 1 and isinstance(outputs[0], _Name):
        outputs = [outputs]  # a subgraph always returns a list
    return _Step(
        function,
        [value for (_, value), placed in zip(given, is_positional, strict=True) if placed],
        {
            name: value
            for (name, value), placed in zip(given, is_positional, strict=True)
            if not placed
        },
        outputs,
        [(key, path) for key, path, _ in module_stack(node) if path],
    )


class Graph:
    """A checked graph. Nothing in it is evaluated as Python."""

    def __init__(self, graph: Json) -> None:
        self.inputs = [getattr(_decoded(entry), "name", "") for entry in graph["inputs"]]
        self.outputs = [_decoded(entry) for entry in graph["outputs"]]
        self.steps = [step for node in graph["nodes"] if (step := _step(node))]
        self.last_use = {
            name: index for index, step in enumerate(self.steps) for name in step.reads
        } | dict.fromkeys(_names_in(self.outputs), len(self.steps))

    def run(self, root: nn.Module, values: Json, depth: int = 0) -> list[Any]:
        """`depth` is how many module calls the graph is already inside."""
        run = _Run(self, root, values)
        run.steps(list(range(len(self.steps))), depth)
        return run.resolved(self.outputs, depth)  # type: ignore[no-any-return]


@dataclass
class _Run:
    graph: Graph
    root: nn.Module
    values: Json

    def resolved(self, value: Any, depth: int) -> Any:
        if isinstance(value, _Name):
            return self.values[value.name]
        if isinstance(value, list):
            return [self.resolved(item, depth) for item in value]
        if isinstance(value, Graph):
            return lambda *operands: value.run(
                self.root, dict(zip(value.inputs, operands, strict=True)), depth
            )
        return value

    def steps(self, indices: list[int], depth: int) -> Any:
        """Run consecutive steps. Returns those of their results that are used later."""
        steps = self.graph.steps
        for call, group in groupby(indices, lambda index: steps[index].stack[depth : depth + 1]):
            inner = list(group)
            if not call:
                for index in inner:
                    self._step(index, depth)
                continue
            module = module_at(self.root, call[0][1], lambda _: Replayed())
            read = dict.fromkeys(name for index in inner for name in steps[index].reads)
            module(*self._activations(read), run=partial(self.steps, inner, depth + 1))
        made = [name for index in indices for name in _names_in(steps[index].outputs)]
        results = self._activations(made)
        return results[0] if len(results) == 1 else tuple(results)

    def _activations(self, names: Any) -> list[torch.Tensor]:
        # The exporter gives parameters, buffers and constants these prefixes.
        found = (self.values.get(name) for name in names if not name.startswith(("p_", "b_", "c_")))
        return [value for value in found if isinstance(value, torch.Tensor)]

    def _step(self, index: int, depth: int) -> None:
        step = self.graph.steps[index]
        kwargs = {name: self.resolved(value, depth) for name, value in step.kwargs.items()}
        result = step.function(*self.resolved(step.args, depth), **kwargs)
        self._keep(step.outputs[0] if len(step.outputs) == 1 else step.outputs, result)
        # As in torch.fx, a value is freed after its last use.
        for name in (*step.reads, *_names_in(step.outputs)):
            if self.graph.last_use.get(name, index) == index:
                self.values.pop(name, None)

    def _keep(self, target: Any, result: Any) -> None:
        if isinstance(target, _Name):
            self.values[target.name] = result
        elif isinstance(target, list) and target:
            for part, item in zip(target, result, strict=True):
                self._keep(part, item)
