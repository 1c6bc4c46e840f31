"""Names an operation as a paper would, from its sizes and arguments, and a block by its type."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from math import prod

from fxsum._utils.units import format_shape
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Node, Weight
from fxsum.views.diagram.paper.layers import Kind, Layer, stride_between
from fxsum.views.diagram.streams import name_of
from fxsum.views.diagram.words import CONTAINERS, shared_prefix

UNNAMED = "Block"
_AXES = re.compile(r"(?<=[a-z])[123][dD](Model)?$")
# Shorter words are left alone, as in "ResNet" and "ConvNeXt".
_LATER_WORD = re.compile(r"(?:(?<=[a-z0-9])|(?<=[A-Z]{3}))[A-Z][a-z]{3,}")
_SPELLINGS = "ReLU ReLU6 GELU SiLU ELU SELU CELU PReLU RReLU GLU Mish Tanh Sigmoid Softplus Erf"
ACTIVATIONS = {name.lower(): name for name in _SPELLINGS.split()} | {
    "leaky_relu": "Leaky ReLU",
    "hardswish": "Hardswish",
    "hardsigmoid": "Hard sigmoid",
    "hardtanh": "Hardtanh",
    "softsign": "Softsign",
    "log_sigmoid": "Log sigmoid",
}
_JOINS: dict[str, Kind] = {
    **dict.fromkeys(("add", "sub", "rsub", "addcmul", "lerp", "index_add"), "add"),
    **dict.fromkeys(("mul", "div"), "multiply"),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), "concatenate"),
}
_SIGNS = {"add": "+", "multiply": "×", "concatenate": "‖"}
_RESIZING = ("interpolate", "upsample", "pixel_shuffle", "pixel_unshuffle")
_SCORING = {"softmax": "softmax", "log_softmax": "log softmax"}
_REDUCTIONS = {"mean": "average pool", "amax": "max pool", "topk": "top-k"}
_SILENT = ("view", "movement", "creation", "elementwise", "collective")


def _in_words(kind: str, prefix: str) -> str:
    """Write a type as words, such as "Inverted residual". It keeps a prefix before a lone word."""
    if kind in CONTAINERS:
        return UNNAMED
    kind = _AXES.sub("", kind.lstrip("_"))
    if _LATER_WORD.search(kind.removeprefix(prefix)):
        kind = kind.removeprefix(prefix)
    return " ".join(_LATER_WORD.sub(lambda word: f" {word[0].lower()} ", kind).split())


def call_names(measurements: Measurements) -> list[str]:
    """Return the name that each module call would have as a block."""
    modules, prefix = measurements.modules, shared_prefix(measurements)
    kinds = [modules[call.module].type for call in measurements.calls]
    names = {kind: _in_words(kind, prefix) for kind in set(kinds)}
    return [names[kind] for kind in kinds]


def _spaced(name: str) -> str:
    return name.replace("_", " ").strip()


def _stride(node: Node, before: Sequence[int], after: Sequence[int]) -> str:
    """Return an operation's stride, or if it was given none, the ratio of its sizes."""
    stride = node["arguments"].get("stride")
    if not (stride and isinstance(stride, tuple)):
        return stride_between(before, after)
    sizes = [max(stride)], [1]
    return stride_between(*(sizes[::-1] if node["arguments"].get("transposed") else sizes))


def _convolution(node: Node, weight: Sequence[int]) -> Layer:
    given, made = node["inputs"][0].shape, node["outputs"][0].shape
    axes = max(len(weight) - 2, 1)
    before, after, channels = given[-axes:], made[-axes:], made[-axes - 1]
    layer = Layer("convolution", "conv", channels=channels, extent=after, width=str(channels))
    layer.kernel = format_shape(weight[2:]) if axes > 1 else ""
    if axes == 1 and weight:
        layer.name = f"conv, kernel {weight[2]}"
    layer.stride = _stride(node, before, after)
    if "transpose" in node["name"]:
        layer.kind, layer.name = "resize", f"transposed {layer.name}"
    elif weight and weight[1] < given[-axes - 1]:
        if weight[1] == 1:
            layer.name, layer.width = f"depthwise {layer.name}", ""
        else:
            layer.detail = f"{given[-axes - 1] // weight[1]} groups"
    if (dilation := max(node["arguments"].get("dilation", [1]))) > 1:
        layer.detail = ", ".join(filter(None, [layer.detail, f"dilation {dilation}"]))
    return layer


def _pool(node: Node) -> Layer | None:
    given, made, name = node["inputs"][0].shape, node["outputs"][0].shape, name_of(node)
    stride = _stride(node, given[2:], made[2:])
    if name.startswith(_RESIZING):
        verb = "downsample" if stride.startswith("/") else "upsample" if stride else "resize"
        return Layer("resize", verb, stride=stride, channels=made[1], extent=made[2:])
    if "adaptive" in name and given == made:
        return None
    if "pool" not in name:
        return Layer("other", _spaced(name))
    layer = Layer("pool", "max pool" if "max" in name else "average pool")
    if prod(made[2:]) > 1:
        window = node["arguments"].get("kernel_size", ())
        layer.stride, layer.kernel = stride, format_shape(window) if window[1:] else ""
    return layer


def layer_of(node: Node, weights: Mapping[str, Weight], operands: int) -> Layer | None:
    """Name an operation on `operands` streams of data. Reshapes and scalings get no layer."""
    name, family = name_of(node), node["family"]
    if not node["outputs"]:
        return None
    made = node["outputs"][0].shape
    shapes = [weights[used].shape for used in node["weights"] if used in weights]
    weight = max(shapes, key=len, default=())
    if family == "convolution" and node["inputs"] and len(made) > max(len(weight) - 2, 1):
        # A weight that is computed, as under weight norm, is an input.
        computed = node["inputs"][1].shape if node["inputs"][1:] else ()
        return _convolution(node, max(weight, computed, key=len))
    if family == "linear" and node["macs"]:
        if operands > 1 or not (weight or node["params"] or name == "linear"):
            return Layer("product", "matrix product")
        width = made[-1] if made else 1
        is_weight_first = weight and made[-2:-1] == weight[:1] and width not in weight
        if is_weight_first and name != "linear":  # as in `weight @ x`
            return Layer("linear", "linear", width=str(made[-2]))
        return Layer("linear", "linear", channels=width, extent=made[1:-1], width=str(width))
    if family in ("embedding", "recurrent") and made:
        kind: Kind = "embedding" if family == "embedding" else "recurrent"
        layer = Layer(kind, "embedding", channels=made[-1], extent=made[1:-1], width=str(made[-1]))
        if family == "recurrent":
            layer.name = name.partition("_")[0].upper()
            state = node["outputs"][-1].shape
            if len(state) == 3 and state[-1]:
                ways = 2 if made[-1] == 2 * state[-1] else 1
                layer.name = f"bidirectional {layer.name}" if ways == 2 else layer.name
                layer.width, layer.count = str(state[-1]), max(state[0] // ways, 1)
        return layer
    if family == "attention":
        return Layer("attention", "attention")
    if name in _SCORING:
        return Layer("softmax", _SCORING[name])
    if family == "normalization":
        return Layer("norm", _spaced(name).removeprefix("native ").replace("rms", "RMS"))
    if family == "pooling" and len(made) > 1 and node["inputs"]:
        return _pool(node)
    if name == "hardtanh" and node["arguments"] == {"min_val": 0, "max_val": 6}:
        return Layer("activation", "ReLU6")
    if name in ACTIVATIONS:
        return Layer("activation", ACTIVATIONS[name])
    if operands > 1 and name in _JOINS:
        sign = {"sub": "−", "rsub": "−", "div": "÷"}.get(name, _SIGNS[_JOINS[name]])
        return Layer(_JOINS[name], sign)
    if family == "reduction":
        return Layer("reduction", _REDUCTIONS.get(name, _spaced(name)))
    if operands > 1 or family not in _SILENT:
        return Layer("other", "merge" if family == "movement" else _spaced(name))
    return None
