"""Quantised weights that live in a C++ object, and the shapes of the operators that take them."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum.fake.layout import Layout, Layouts
from fxsum.fake.storage import Resident


def _unpacked(handle: Any) -> Iterator[Tensor]:
    if isinstance(handle, Tensor):
        yield handle
    elif isinstance(handle, tuple | list):
        for item in handle:
            yield from _unpacked(item)
    elif isinstance(handle, torch.ScriptObject):
        kind = _torch.script_class_name(handle)
        if "Packed" in kind:
            yield from _unpacked(handle.unpack())  # type: ignore[attr-defined]
        elif "CellParams" in kind:
            # A dynamic cell lists its biases both loose and inside its two linear layers.
            _, loose, _, _, layers = handle.__getstate__()[0]  # type: ignore[index]
            yield from _unpacked(layers or loose)


def holds_packed_weights(handle: torch.ScriptObject) -> bool:
    return any(word in _torch.script_class_name(handle) for word in ("Packed", "CellParams"))


class Packed:
    """The logical tensors in a packed object: weights and biases. Other objects have none."""

    def __init__(self, handle: torch.ScriptObject, layouts: Layouts) -> None:
        self.handle: Any = handle
        self.parts: list[tuple[Layout, Resident]] = []
        with _torch.no_modes():
            for tensor in _unpacked(handle):
                layout = layouts.dense(tuple(tensor.shape), tensor.dtype)
                nbytes = tensor.untyped_storage().nbytes()
                self.parts.append((layout, Resident(nbytes)))

    def copied(self) -> Any:
        """Return a copy for a real kernel. An object with no weights was copied with the model."""
        return deepcopy(self.handle) if self.parts else self.handle

    @property
    def matrices(self) -> list[Layout]:
        return [layout for layout, _ in self.parts if len(layout.shape) > 1]


def _like(tensor: Tensor, *shape: int) -> Tensor:
    return tensor.new_empty(shape)


def _convolution(image: Tensor, packed: Packed) -> Tensor:
    handle, weight = packed.handle, packed.matrices[0].shape
    # A one-dimensional layer packs its weight as a two-dimensional one of height 1.
    rank = image.dim() - 2
    stride, padding, dilation, extra = (
        list(option)[-rank:]
        for option in (
            handle.stride(),
            handle.padding(),
            handle.dilation(),
            handle.output_padding(),
        )
    )
    kernel = _like(image, *weight[:2], *weight[-rank:])
    return torch.convolution(
        image, kernel, None, stride, padding, dilation, handle.transpose(), extra, handle.groups()
    )


def _recurrent(name: str, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
    is_packed_input = isinstance(args[1], Tensor) and not args[1].is_floating_point()
    state = args[1 + is_packed_input]
    states = list(state) if isinstance(state, list | tuple) else [state]
    finals = tuple(torch.empty_like(state) for state in states)
    if "cell" in name:
        return finals
    bidirectional = args[7 + is_packed_input]
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    return (_like(args[0], *args[0].shape[:-1], width), *finals)


def quantized_outputs(name: str, args: tuple[Any, ...]) -> Any:
    """Meta outputs of an operator in `quantized::`, or of `aten::quantized_*`; else None."""
    packed = next((arg for arg in args if isinstance(arg, Packed)), None)
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if name.startswith(("quantized_lstm", "quantized_gru", "quantized_rnn")):
        outputs = _recurrent(name, args)
        return outputs[0] if len(outputs) == 1 else outputs
    if packed is not None and packed.matrices:
        weight = packed.matrices[0].shape
        if name.startswith("linear"):
            return torch.nn.functional.linear(args[0], _like(args[0], *weight))
        if name.startswith("conv") and tensors:
            return _convolution(args[0], packed)
        if name.startswith("embedding_bag"):
            bags = tensors[1].numel() - bool(args[-1] is True and len(args) > 8)
            return torch.empty(bags, weight[1], device="meta")
        if name.startswith("embedding"):
            return torch.empty(*tensors[0].shape, weight[1], device="meta")
    if name.startswith("cat"):
        return torch.cat(args[0], args[1])
    if name == "matmul":
        return tensors[0] @ tensors[1]
    if "max_pool" in name:
        pool = getattr(torch, name.removeprefix("quantized_"))
        return pool(*args)
    if name.startswith(("add", "mul")):
        return torch.empty_like(torch.broadcast_tensors(*tensors)[0])
    if name.endswith(_SAME_SHAPE) or "_norm" in name:
        return torch.empty_like(tensors[0])
    return None


_SAME_SHAPE = (
    "elu", "relu6", "clamp", "dropout", "hardswish", "sigmoid", "softmax", "threshold",
)  # fmt: skip
