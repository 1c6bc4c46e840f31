"""Receptive fields: how many input pixels along each axis one output of a node can see.

Norms count as elementwise, and padding is not clipped off, so a field may exceed the image.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from math import ceil
from typing import Any, Literal, NamedTuple, TypeAlias

from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Node, Weight

Field: TypeAlias = "tuple[int, ...] | None"


class _Reach(NamedTuple):
    size: Fraction
    jump: Fraction  # between the fields of two neighbours, in input pixels
    axis: int  # the input's, counted from the end


# A reach for each spatial axis, by its dimension counted from the end. It is empty until a window
# has passed over the tensor, and "lost" where fxsum cannot follow the pixels.
_State: TypeAlias = "dict[int, _Reach] | Literal['lost']"
_REDUCTIONS = ("mean", "sum", "amax", "max")
_SHIFTS = ("roll", "flip", "unfold", "fold", "grid_sample", "gather", "index_select", "cumsum")


def _reach(state: dict[int, _Reach], dim: int) -> _Reach:
    return state.get(dim) or _Reach(Fraction(1), Fraction(1), dim)


def _each(value: Any, count: int, default: Sequence[int]) -> Sequence[int]:
    values = [value] if isinstance(value, int) else list(value or default)
    return values * count if len(values) == 1 else values[-count:]


def _windowed(node: Node, state: dict[int, _Reach], kernel: Sequence[int]) -> _State:
    """Pass a convolution's or a pooling's window over the last dimensions."""
    arguments, count = node["arguments"], len(kernel)
    if any(dim < -count for dim in state):
        return "lost"
    strides = _each(arguments.get("stride"), count, kernel)
    dilations = _each(arguments.get("dilation"), count, (1,))
    found = {}
    for dim, taps, stride, dilation in zip(
        range(-count, 0), kernel, strides, dilations, strict=True
    ):
        (size, jump, axis), span = _reach(state, dim), (taps - 1) * dilation
        if arguments.get("transposed"):
            found[dim] = _Reach(size + span // stride * jump, jump / stride, axis)
        else:
            found[dim] = _Reach(size + span * jump, jump * stride, axis)
    return found


def _resampled(node: Node, state: dict[int, _Reach], dims: Sequence[int], taps: int) -> _State:
    """Stretch or shrink some dimensions. With no `taps`, an output sees all of its share."""
    before, after = node["inputs"][0].shape, node["outputs"][0].shape
    found = dict(state)
    for dim in dims:
        (size, jump, axis), old, new = _reach(state, dim), before[dim], after[dim]
        shares = (-(-(at + 1) * old // new) - at * old // new for at in range(new))
        seen = min(taps, old) if taps and old != new else max(shares)
        found[dim] = _Reach(size + (seen - 1) * jump, jump * old / new, axis)
    return found


def _moved(node: Node, state: dict[int, _Reach]) -> _State:
    """Follow the spatial axes through a view, a copy or an elementwise operation."""
    before, after, arguments = node["inputs"][0].shape, node["outputs"][0].shape, node["arguments"]
    order = list(range(-len(before), 0))
    if node["name"] == "permute":
        order = [order[dim] for dim in arguments.get("dims", ())]
    elif "dim1" in arguments and node["name"] != "diagonal":
        first, second = arguments["dim0"], arguments["dim1"]
        order[first], order[second] = order[second], order[first]
    elif node["name"] in _SHIFTS or (node["name"] == "getitem" and before != after):
        kept = len(before) == len(after) and node["family"] == "view"
        is_strided = arguments.get("step", 1) > 1 or any(
            2 * after[d] < before[d] for d in state if kept
        )
        return state if kept and not is_strided else "lost"
    elif node["family"] in ("view", "movement") and node["name"] not in ("pad", "cat", "expand"):
        start = min(state)
        return state if before[start:] == after[start:] else "lost"
    if not set(order).issuperset(state):
        return "lost"
    return {order.index(dim) - len(order): reach for dim, reach in state.items()}


def _after(node: Node, state: dict[int, _Reach], weights: dict[str, Weight]) -> _State:
    name, family, arguments = node["name"], node["family"], node["arguments"]
    before, after = node["inputs"][0].shape, node["outputs"][0].shape
    if 0 in before or 0 in after:
        return "lost"
    if family == "convolution":
        given = [
            *(weights[name].shape for name in node["weights"]),
            *(it.shape for it in node["inputs"][1:]),
        ]
        kernel = max(given, key=len, default=())[2:]
        return _windowed(node, state, kernel) if kernel else "lost"
    if family == "pooling" or "pool" in name or name == "interpolate":
        count = next((count for count in (1, 2, 3) if f"{count}d" in name), len(before) - 2)
        if "kernel_size" in arguments and "adaptive" not in name and "unpool" not in name:
            return _windowed(node, state, _each(arguments["kernel_size"], count, ()))
        kernels = " ".join(kernel.name for kernel in node["kernels"])
        taps = next(
            (n for word, n in (("nearest", 1), ("linear", 2), ("cubic", 4)) if word in kernels), 0
        )
        is_known = "adaptive" in name or name == "interpolate"
        return _resampled(node, state, range(-count, 0), taps) if is_known else "lost"
    if family in ("attention", "recurrent") or (family == "linear" and not node["weights"]):
        return "lost"
    if not state:
        return state
    if family == "linear":
        return "lost" if -1 in state or name != "linear" else state
    if family == "reduction":
        is_pooling = name in _REDUCTIONS and len(before) == len(after)
        return _resampled(node, state, list(state), 0) if is_pooling else "lost"
    if "softmax" in name and arguments.get("dim", -1) % len(before) - len(before) in state:
        return "lost"
    return "lost" if family == "other" else _moved(node, state)


def _joined(states: list[_State]) -> _State:
    joined: dict[int, _Reach] = {}
    for state in states:
        if isinstance(state, str) or (joined and state and joined.keys() != state.keys()):
            return "lost"
        for dim, reach in state.items():
            size, jump, axis = joined.get(dim, reach)
            if axis != reach.axis:
                return "lost"
            joined[dim] = _Reach(max(size, reach.size), min(jump, reach.jump), axis)
    return joined


def receptive_fields(measurements: Measurements) -> list[Field]:
    """Return the receptive field of each node's result, or None where it has none."""
    nodes, sources = measurements.nodes, measurements.graph.pred
    if not any(node["family"] in ("convolution", "pooling") for node in nodes):
        return [None] * len(nodes)
    weights = {weight.name: weight for weight in measurements.weights}
    states: dict[int, _State] = {}  # of the nodes that depend on an image or a signal
    for number, node in enumerate(nodes):
        given = [states[source] for source in sources[number] if source in states]
        if node["kind"] == "input":
            tensor = node["outputs"][0]
            if len(tensor.shape) > 2 or number == 0:
                states[number] = {}
        elif given and node["inputs"] and node["outputs"] and node["family"] != "creation":
            state = given[0] if len(given) == 1 else _joined(given)
            states[number] = state if isinstance(state, str) else _after(node, state, weights)
    return [_field(states.get(number, "lost")) for number in range(len(nodes))]


def _field(state: _State) -> Field:
    reaches = [] if isinstance(state, str) else sorted(state.values(), key=lambda it: it.axis)
    return tuple(ceil(reach.size) for reach in reaches) or None


def fields_of_modules(measurements: Measurements) -> dict[str, Field]:
    """Return the receptive field of each called module's last result."""
    fields = receptive_fields(measurements)
    return {
        call.module: fields[call.stop - 1] for call in measurements.calls if call.stop > call.start
    }
