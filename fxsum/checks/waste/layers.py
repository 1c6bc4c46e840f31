"""Weights that add nothing to what a model can learn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from math import prod

from fxsum.checks.waste.registry import Dag, Edit, Waste, waste
from fxsum.dag.kernels import Kernel, Product
from fxsum.dag.records import Node

_LAYERS = ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")


def _has_own_weights(dag: Dag, pairs: list[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    """Yield the groups of nodes whose weights no other operation uses."""
    uses = Counter(name for node in dag.nodes for name in node["weights"]) if pairs else {}
    for group in pairs:
        if all(uses[name] == 1 for number in group for name in dag.nodes[number]["weights"]):
            yield group


@waste("bias-before-norm")
def bias_before_norm(dag: Dag) -> Iterator[Waste]:
    """Find a layer's bias that goes only into a norm which subtracts each channel's mean."""
    found: list[tuple[int, ...]] = []
    for norm in dag.named("batch_norm", "instance_norm"):
        for number in dag.sources[norm]:
            layer = dag.nodes[number]
            if len(layer["weights"]) == 2 and dag.only_taker(number) == norm:
                rank = len(layer["outputs"][0].shape)
                if layer["name"] in _LAYERS or (layer["name"], rank) == ("linear", 2):
                    found.append((number,))
    message = "the norm after this layer subtracts its bias again. Pass bias=False."
    for (number,) in _has_own_weights(dag, found):
        yield Waste(number, message, partial(_without_bias, dag.nodes[number], number))


def _without_bias(layer: Node, number: int, edit: Edit) -> None:
    edit.kernels[number] = (
        [kernel for kernel in layer["kernels"] if kernel.name != "add_"],
        [kernel for kernel in layer["backward_kernels"] if kernel.name != "sum"],
    )
    share = layer["outputs"][0].shape[1] / max(layer["params"], 1)
    edit.dropped_param_bytes += round(share * layer["param_bytes"])


def _widths(first: Node, second: Node) -> tuple[int, int, int]:
    inputs, middle = first["inputs"][0], first["outputs"][0]
    return inputs.shape[-1], middle.shape[-1], second["outputs"][0].shape[-1]


def _is_a_layer(node: Node) -> bool:
    return node["name"] == "linear" and bool(node["weights"]) and len(node["inputs"]) == 1


@waste("linear-chain")
def linear_chain(dag: Dag) -> Iterator[Waste]:
    """Find two linear layers with nothing between them. A pair of low rank is no waste."""
    found: list[tuple[int, ...]] = []
    for number in dag.named("linear"):
        taker = dag.only_taker(number)
        if taker is not None and _is_a_layer(dag.nodes[taker]) and _is_a_layer(dag.nodes[number]):
            inputs, middle, outputs = _widths(dag.nodes[number], dag.nodes[taker])
            if middle >= min(inputs, outputs) > 0:
                found.append((number, taker))
    for first, second in _has_own_weights(dag, found):
        message = (
            "this linear layer goes straight into another, so one layer could do the work of "
            "both. Put an activation between them, or merge them."
        )
        yield Waste(first, message, partial(_merge, dag, first, second))


def _merge(dag: Dag, first: int, second: int, edit: Edit) -> None:
    """Drop one of the layers, and give the other the width of the input or of the output."""
    inputs, middle, outputs = _widths(dag.nodes[first], dag.nodes[second])
    kept, dropped = dag.nodes[second], dag.nodes[first]

    def resized(kernel: Kernel) -> Kernel:
        sizes = kernel.detail
        if not isinstance(sizes, Product):
            return kernel
        size = kernel.written_bytes // max(sizes.rows * sizes.columns, 1)
        side = next((it for it in ("inner", "columns", "rows") if getattr(sizes, it) == middle), "")
        sizes = sizes._replace(**{side: inputs}) if side else sizes  # type: ignore[arg-type]
        return kernel._replace(
            macs=prod(sizes[:4]),
            read_bytes=size * sizes.inner * (sizes.rows + sizes.columns),
            written_bytes=size * sizes.rows * sizes.columns,
            detail=sizes,
        )

    edit.kernels[first] = (), ()
    edit.kernels[second] = (
        [*map(resized, kept["kernels"])],
        [*map(resized, kept["backward_kernels"])],
    )
    edit.sizes[first] = lambda nbytes, phase: 0 if phase == "forward" else nbytes
    gradient = dropped["outputs"][0].nbytes, "backward"
    edit.sizes[second] = lambda nbytes, phase: 0 if (nbytes, phase) == gradient else nbytes
    share = 1 - inputs * outputs / (middle * (inputs + outputs))
    edit.dropped_param_bytes += round(share * (kept["param_bytes"] + dropped["param_bytes"]))
