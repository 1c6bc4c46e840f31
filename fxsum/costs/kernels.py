"""Describes operators as the kernels of a GPU: their work, their traffic and their shapes."""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd, prod
from typing import Any

import torch

from fxsum import _torch
from fxsum._utils.trees import gather
from fxsum.costs.attention_kernels import attention_kernel
from fxsum.costs.collectives import collective_kernel
from fxsum.costs.registry import Price, Prices
from fxsum.dag.kernels import (
    ALIGNED,
    HOST_SYNC,
    ComputeFormat,
    Convolution,
    Kernel,
    KernelLayout,
    Packing,
    Product,
    Recurrence,
    Rows,
    visited_experts,
)
from fxsum.fake.history import Call
from fxsum.fake.layout import Layout
from fxsum.fake.operators import traits_of

_GATHERING = frozenset(
    "embedding index index_select gather take _unsafe_index nll_loss_forward".split()
)
_SCATTERING = ("index_", "_index_put", "scatter", "put")
# The size of their result depends on values, so the host waits for the GPU.
_SYNCING = frozenset("nonzero masked_select _unique _unique2 unique_dim unique_consecutive".split())
# With channels first, CUDA gives each output pixel one thread, which walks all images and channels.
_RESAMPLING_BY_PIXEL = ("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d")
_CUDNN: Any = torch.backends.cudnn  # whose stubs lack the switches
_UNPACKED_FIRST, _MOST_ROWS_PACKED = ("nf4", "fp4"), 4  # as bitsandbytes does


def _bytes(tensor: Layout) -> int:
    """Count a tensor's distinct elements, which for an expanded one are fewer than it shows."""
    if tensor.stored is not None:
        return tensor.stored * tensor.dtype.itemsize
    if tensor.is_contiguous:
        return tensor.info.nbytes
    return min(tensor.info.nbytes, tensor.span - tensor.offset * tensor.dtype.itemsize)


def _layout(tensors: list[Layout]) -> KernelLayout:
    """Tell whether they can be walked as one flat array, or at least along the same dimension."""
    large = [tensor for tensor in tensors if tensor.numel > 1]
    dense: KernelLayout = "casting" if len({tensor.dtype for tensor in large}) > 1 else "flat"
    if all(tensor.is_contiguous for tensor in large):
        return "strided" if len({tensor.shape for tensor in large}) > 1 else dense
    walks, fastest = set(), set()
    for tensor in large:
        steps = [(step, dim) for dim, step in enumerate(tensor.strides) if tensor.shape[dim] > 1]
        has_gaps = tensor.span - tensor.offset * tensor.dtype.itemsize != tensor.info.nbytes
        walks.add((tensor.shape, tuple(steps), has_gaps))
        if tensor.shape == large[-1].shape and min(steps)[0]:
            fastest.add(min(steps)[1])
    if len(fastest) > 1:
        return "transposed"
    return "strided" if len(walks) > 1 or any(walk[2] for walk in walks) else dense


def _normalised_rows(name: str, call: Call, data: Layout) -> Rows | None:
    """Return how many groups a norm or a softmax works on, and the size of each."""
    if "layer_norm" in name:
        size = prod(call.argument("normalized_shape"))
    elif "softmax" in name and data.shape:
        size = data.shape[call.argument("dim")]
    elif "rms_norm" in name:
        size = data.shape[-1]
    else:
        return None
    return Rows(data.numel // max(size, 1), size)


def _plain(call: Call, price: Price, operands: list[Layout]) -> Kernel:
    name = call.name.rpartition("::")[2]
    traits = traits_of(call.op) if isinstance(call.op, _torch.OpOverload) else None
    skipped = bool(traits and (traits.ignores_first or traits.overwrites_first))
    read, written = sum(map(_bytes, operands[skipped:])), sum(map(_bytes, call.outputs))
    if name in _GATHERING and operands:
        read += min(written - _bytes(operands[0]), 0)
    elif name == "nll_loss_backward":  # it takes the log-probabilities only for their shape
        read -= _bytes(operands[1])
    elif name.startswith(_SCATTERING) and name.endswith("_") and operands:
        read = written = read - _bytes(operands[0])
    elif name.startswith("_foreach") and not call.outputs:
        written = sum(map(_bytes, call.args[0]))
    first = (*operands, *call.outputs, None)[0]
    layout = _layout([*operands, *call.outputs[:1]])
    rows = None
    if first and price.family in ("normalization", "pooling"):
        is_channels_last = len(first.shape) > 2 and first.strides[1] == 1 < first.shape[1]
        layout = "flat" if is_channels_last else "channels first"
        if call.name.startswith(("aten::", "fxsum::")) and (
            rows := _normalised_rows(name, call, first)
        ):
            layout = "flat" if first.strides[-1] == 1 else "transposed"
        elif name in _RESAMPLING_BY_PIXEL and not is_channels_last:
            rows = Rows(prod(call.output.shape[2:]), prod(call.output.shape[:2]))
    return Kernel(
        name,
        price.family,
        first.info.dtype if first else "",
        price.macs,
        price.flops - 2 * price.macs,
        read,
        written,
        layout,
        rows,
    )


def _tf32_if_allowed(dtype: str, switches: Any) -> ComputeFormat:
    """Return "tf32" for float32 work if torch's switch for its kind of kernel is on."""
    return "tf32" if dtype == "float32" and switches.fp32_precision == "tf32" else ""


def _alignment(matrices: list[Layout]) -> int:
    """Return the bytes that every row or column of some matrices starts at a multiple of."""
    steps = (
        max(matrix.strides[-2:]) * matrix.dtype.itemsize
        for matrix in matrices
        if len(matrix.strides) > 1 and min(matrix.shape[-2:]) > 1
    )
    return gcd(ALIGNED, *steps)


def _product(
    kernel: Kernel, call: Call, operands: list[Layout], packing: Packing | None
) -> Iterator[Kernel]:
    output, right = call.output, operands[-1]
    if is_grouped := "grouped_mm" in kernel.name:
        right = operands[1]
    columns = output.shape[-1] if output.shape else 1
    count, inner = prod(output.shape[:-2]), kernel.macs // max(output.numel, 1)
    weight_bytes = round(right.numel * packing.element_bytes) if packing else _bytes(right)
    if is_grouped and len(output.shape) == 2 and len(right.shape) == 3:
        # Only the experts that some token visits are read, if tokens pick them evenly.
        experts = right.shape[0]
        count = visited_experts(experts, output.shape[0])
        weight_bytes = weight_bytes * count // experts
    rows = -(-output.numel // max(count * columns, 1))
    format, _, compute_format = packing or Packing("", 0)
    if format in _UNPACKED_FIRST and rows > _MOST_ROWS_PACKED:
        yield Kernel("unpack", "movement", kernel.dtype, 0, 0, weight_bytes, _bytes(right))
        format, weight_bytes = "", _bytes(right)
    tf32 = _tf32_if_allowed(compute_format or kernel.dtype, torch.backends.cuda.matmul)
    alignment = ALIGNED if is_grouped else _alignment([*operands[-2:], output])
    yield kernel._replace(
        read_bytes=kernel.read_bytes - _bytes(right) + weight_bytes,
        detail=Product(
            count, rows, columns, inner, format, tf32 or compute_format, is_grouped, alignment
        ),
    )


def _convolution(kernel: Kernel, call: Call) -> Iterator[Kernel]:
    is_backward = kernel.name == "convolution_backward"
    output, image, weight = call.args[:3] if is_backward else (call.output, *call.args[:2])
    groups, window = call.argument("groups"), prod(weight.shape[2:])
    rows = (image if call.argument("transposed") else output).numel // weight.shape[0]
    sizes = _bytes(image), _bytes(weight), _bytes(output)
    is_channels_last = any(tensor.strides[1] == 1 < tensor.shape[1] for tensor in (image, output))
    forward = kernel._replace(
        macs=rows * weight.numel,
        flops=0,
        read_bytes=sizes[0] + sizes[1],
        written_bytes=sizes[2],
        detail=Convolution(
            groups,
            rows,
            weight.shape[0] // groups,
            weight.shape[1],
            window,
            _tf32_if_allowed(kernel.dtype, _CUDNN.conv),
            prod(call.argument("stride")),
        ),
        layout="flat" if is_channels_last else "channels first",
    )
    if not is_backward:
        yield forward
        if call.args[2] is not None:  # cuDNN leaves the bias to a kernel of its own
            yield Kernel(
                "add_",
                "elementwise",
                kernel.dtype,
                0,
                output.numel,
                sizes[2],
                sizes[2],
                layout="strided",
            )
        return
    for index, name in enumerate(("convolution_backward_input", "convolution_backward_weight")):
        if call.args[-1][index]:
            read = sum(sizes) - sizes[index]
            yield forward._replace(name=name, read_bytes=read, written_bytes=sizes[index])
    if call.args[-1][2]:
        yield Kernel("sum", "reduction", kernel.dtype, 0, output.numel, sizes[2], 0)


def _recurrent(kernel: Kernel, call: Call) -> Kernel:
    state, weight = call.args[1][0], call.args[2][0]
    layers, batch = state.shape[0], prod(state.shape[1:-1])
    steps = layers * -(-prod(call.args[0].shape[:-1]) // max(batch, 1))
    return kernel._replace(
        detail=Recurrence(
            steps,
            batch,
            weight.shape[0],
            state.shape[-1],
            _tf32_if_allowed(kernel.dtype, _CUDNN.rnn),
        )
    )


def _described(call: Call, price: Price, packing: Packing | None) -> Iterator[Kernel]:
    if price.family == "view" or "empty" in call.name or "lift_fresh" in call.name:
        return
    if price.family == "collective":
        yield collective_kernel(call)
        return
    operands: list[Any] = []
    gather((*call.args, *call.kwargs.values()), Layout, operands)
    kernel = _plain(call, price, operands)
    if call.name in ("aten::convolution", "aten::convolution_backward") and kernel.macs:
        yield from _convolution(kernel, call)
    elif price.family == "attention":
        yield attention_kernel(kernel, call)
    elif call.name.startswith("fxsum::recurrent"):
        yield _recurrent(kernel, call)
    elif price.family == "linear" and kernel.macs and operands and call.outputs:
        yield from _product(kernel, call, operands, packing)
    elif kernel.read_bytes or kernel.written_bytes:
        yield kernel
        is_masking = kernel.name == "index" and any(
            each.dtype is torch.bool for each in operands[1:]
        )
        if is_masking or kernel.name in _SYNCING:
            yield HOST_SYNC


class Descriptions:
    """Describes calls, each distinct one once. It lives as long as one analysis."""

    def __init__(self, prices: Prices) -> None:
        self._prices = prices
        self._known: dict[tuple[Any, Packing | None], tuple[Kernel, ...]] = {}

    def of_all(self, calls: tuple[Call, ...], packing: Packing | None = None) -> tuple[Kernel, ...]:
        found = self._known.get((calls, packing))
        if found is None:
            if len(calls) == 1:
                found = tuple(_described(calls[0], self._prices.of_operator(calls[0]), packing))
            else:
                found = tuple(kernel for call in calls for kernel in self.of_all((call,), packing))
            self._known[calls, packing] = found
        return found
