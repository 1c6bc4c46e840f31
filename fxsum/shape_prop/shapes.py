"""Output shapes of the commonest operators.

Torch's own meta kernels for these are written in Python, take up to a millisecond each and import
dynamo. They also skip checks and lose memory formats that real kernels keep. A rule takes layouts.
It returns NotImplemented to leave a call to the meta kernel, or else each output as a `New` tensor,
an `Alias` of the first operand, or `IN_PLACE` for that operand itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxsum import _torch
from fxsum._utils import limits
from fxsum._utils.limits import LimitReached
from fxsum._utils.units import format_shape
from fxsum.errors import either
from fxsum.fake.layout import Layout, dense_strides, order_of
from fxsum.fake.operators import traits_of
from fxsum.shape_prop.miniatures import flat_trial, trial

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


@dataclass(slots=True)
class New:
    shape: Sequence[int]
    dtype: torch.dtype
    order: Sequence[int] | None = None  # the dimensions from the fastest


@dataclass(slots=True)
class Alias:
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


IN_PLACE = Alias((), (), 0)


class Mismatch(RuntimeError):
    """Operands that do not fit. The message goes on from a module's name."""

    def __init__(self, message: str, hint: str = "", expected: int | None = None) -> None:
        super().__init__(message)
        self.hint, self.expected = hint, expected


def shape_rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def like(tensor: Layout) -> New:
    return New(tensor.shape, tensor.dtype, order_of(tensor.shape, tensor.strides))


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...]:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1 and size != result[dim]:
                raise Mismatch(f"cannot broadcast {' with '.join(map(format_shape, shapes))}")
    return tuple(result)


def _image_order(*tensors: Layout) -> list[int] | None:
    """Return the channels-last order if any of the tensors has it, and else None."""
    for tensor in tensors:
        shape, strides = tensor.shape, tensor.strides
        if not tensor.is_contiguous and len(shape) in (4, 5):
            order = [1, *range(len(shape) - 1, 1, -1), 0]
            steps = [strides[dim] for dim in order if shape[dim] > 1]
            is_ambiguous = shape[1] == 1 or max(shape[2:]) == 1
            if steps == sorted(steps) and 0 not in steps and not is_ambiguous:
                return order
    return None


def _is_in_order(tensor: Layout) -> bool:
    """Whether torch takes it as contiguous, which ignores the strides of dimensions of size 1."""
    steps = zip(tensor.shape, tensor.strides, dense_strides(tensor.shape), strict=True)
    return tensor.numel > 0 and all(size == 1 or own == dense for size, own, dense in steps)


@shape_rule("aten::fill_")
def elementwise(op: _torch.OpOverload, *args: Any, **kwargs: Any) -> Any:
    shapes, is_flat = [], True
    for arg in (*args, *kwargs.values()):
        if type(arg) is Layout:
            shapes.append(arg.shape)
            is_flat &= arg.is_contiguous and arg.numel > 0
    if not shapes:
        return NotImplemented
    shape = shapes[0] if len(set(shapes)) == 1 else broadcast(*shapes)
    if not is_flat and len(shapes) == len(args) == 1:  # a scalar operand would be broadcast
        is_flat = _is_in_order(args[0])
    found = (flat_trial if is_flat else trial)(op, args, kwargs)
    if found is None:
        return NotImplemented
    if not traits_of(op).is_mutable:
        return New(shape, found.dtype, None if is_flat else found.order)
    if shape != args[0].shape:
        raise Mismatch(f"cannot write {format_shape(shape)} into {args[0]} in place")
    return IN_PLACE


@shape_rule("aten::sum", "aten::mean", "aten::amax", "aten::amin", "aten::any", "aten::all")
def _reduction(op: _torch.OpOverload, tensor: Layout, *args: Any, **kwargs: Any) -> Any:
    found, rank = trial(op, (tensor, *args), kwargs), len(tensor.shape)
    if found is None or not rank or (args and args[0] == []):
        return NotImplemented
    dims = args[0] if args and args[0] is not None else range(rank)
    reduced = {dim % rank for dim in ([dims] if isinstance(dims, int) else dims)}
    sizes = [1 if dim in reduced else size for dim, size in enumerate(tensor.shape)]
    if len(found.order) < rank:
        sizes = [size for dim, size in enumerate(sizes) if dim not in reduced]
    return New(sizes, found.dtype)


@shape_rule("aten::_softmax", "aten::_log_softmax", "aten::cumsum", "aten::tril", "aten::triu")
def _same_shape(op: _torch.OpOverload, tensor: Layout, *args: Any, **kwargs: Any) -> Any:
    found = trial(op, (tensor, *args), kwargs)
    return NotImplemented if found is None else New(tensor.shape, found.dtype)


@shape_rule("aten::clone", "aten::_to_copy", "aten::empty_like", "aten::zeros_like")
def _copy(op: _torch.OpOverload, tensor: Layout, **kwargs: Any) -> Any:
    options: dict[str, Any] = {
        key: kwargs[key] for key in ("dtype", "memory_format") if key in kwargs
    }
    found = trial(op, (tensor,), options)
    return NotImplemented if found is None else New(tensor.shape, *found)


@shape_rule("aten::unbind", "aten::split", "aten::unsafe_split")
def _pieces(op: _torch.OpOverload, tensor: Layout, *args: Any) -> Any:
    """Refuse to make more tensors than a run may have operations, and leave the rest to torch."""
    size, dim = ((1, *args, 0) if "unbind" in op.__name__ else (*args, 0))[:2]
    fits = type(size) is int and size > 0 and -len(tensor.shape) <= dim < len(tensor.shape)
    if fits and tensor.shape[dim] // size > limits.OPERATIONS:
        raise LimitReached(f"splits {tensor} past the limit of {limits.OPERATIONS:,} operations")
    return NotImplemented


@shape_rule("aten::roll")
def _roll(op: _torch.OpOverload, tensor: Layout, shifts: Any, dims: Any = ()) -> Any:
    is_plain = tensor.is_contiguous and 0 < len(shifts) == len(dims)
    fits = all(-len(tensor.shape) <= dim < len(tensor.shape) for dim in dims)
    return New(tensor.shape, tensor.dtype) if is_plain and fits else NotImplemented


@shape_rule("aten::arange")
def _arange(op: _torch.OpOverload, *bounds: Any, **kwargs: Any) -> Any:
    if any(type(bound) is not int for bound in bounds) or not range(*bounds):
        return NotImplemented
    return New([len(range(*bounds))], kwargs.get("dtype") or torch.int64)


@shape_rule("aten::cat")
def _cat(op: _torch.OpOverload, tensors: list[Layout], dim: int = 0) -> Any:
    parts = [tensor for tensor in tensors if tensor.shape != (0,)]
    if not parts or not -len(parts[0].shape) <= dim < len(parts[0].shape):
        return NotImplemented
    shape, dtype = list(parts[0].shape), tensors[0].dtype
    dim %= len(shape)
    for part in parts:
        others = (len(part.shape), *part.shape[:dim], *part.shape[dim + 1 :])
        if others != (len(shape), *shape[:dim], *shape[dim + 1 :]):
            raise Mismatch(f"cannot join {parts[0]} and {part} along dimension {dim}")
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    shape[dim] = sum(part.shape[dim] for part in parts)
    is_channels_last = all(_image_order(tensor) for tensor in tensors)
    return New(shape, dtype, _image_order(parts[0]) if is_channels_last else None)


def _check_dtypes(first: Layout, *others: Layout | None) -> None:
    for other in others:
        if other is not None and other.dtype is not first.dtype:
            raise Mismatch(f"needs one dtype, and got {first.info.dtype} and {other.info.dtype}")


@shape_rule("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm")
def _product(op: _torch.OpOverload, *operands: Any, **kwargs: Any) -> Any:
    *bias, left, right = operands
    rank = 3 if "bmm" in op.__name__ else 2
    if type(right) is not Layout or {len(left.shape), len(right.shape)} != {rank}:
        return NotImplemented
    if left.shape[-1] != right.shape[-2] or left.shape[:-2] != right.shape[:-2]:
        raise Mismatch(f"cannot multiply {left} by {right}")
    _check_dtypes(left, right, *bias)
    if left.dtype is torch.bool:
        raise Mismatch(f"cannot multiply {left} by {right}")
    shape = (*left.shape[:-1], right.shape[-1])
    if bias and bias[0].shape != shape[-1:] and broadcast(bias[0].shape, shape) != shape:
        return NotImplemented
    return New(shape, left.dtype)


@shape_rule("aten::_sparse_addmm")
def _sparse_product(
    op: _torch.OpOverload, _: Layout, left: Layout, right: Layout, **__: Any
) -> Any:
    return _product(torch.ops.aten.mm.default, left, right)


@shape_rule("aten::mv", "aten::addmv", "aten::dot", "aten::vdot", "aten::addbmm")
def _vector_product(op: _torch.OpOverload, *operands: Layout, **kwargs: Any) -> Any:
    _check_dtypes(*operands)
    return NotImplemented


@shape_rule("aten::_grouped_mm")
def _grouped_product(
    op: _torch.OpOverload, left: Layout, right: Layout, offsets: Any = None, *rest: Any
) -> Any:
    """Multiply in groups, in any dtype. The meta kernel refuses float32, as CUDA does."""
    if left.shape[-1] != right.shape[-2]:
        raise Mismatch(f"cannot multiply {left} by {right}")
    groups = []
    if len(left.shape) == len(right.shape):
        groups.append((left if len(left.shape) == 3 else offsets).shape[0])
    dtype = rest[1] if len(rest) > 1 and rest[1] else left.dtype
    return New([*groups, left.shape[-2], right.shape[-1]], dtype)


def _check_channels(image: Layout, channels: int) -> None:
    if image.shape[1] != channels:
        hint = ""
        if image.shape[-1] == channels:
            hint = "The channels seem to be last. PyTorch wants them right after the batch."
        elif image.shape[0] == channels:
            hint = "The batch dimension seems to be missing. Put it first."
        raise Mismatch(f"expects {channels} channels and got {image}", hint, channels)


def _per_axis(option: str, values: Sequence[int], rank: int, least: int) -> list[int]:
    """Return an option's value for each axis, where one value stands for all."""
    if len(values) not in (1, rank) or min(values) < least:
        raise Mismatch(f"needs a {option} of {least} or more on {rank} axes, and has {values}")
    return list(values) * (rank // len(values))


@shape_rule("aten::convolution")
def _convolution(
    op: _torch.OpOverload, image: Layout, weight: Layout, bias: Layout | None, *options: Any
) -> Any:
    stride, padding, dilation, transposed, extra, groups = options
    if len(image.shape) != len(weight.shape):
        raise Mismatch(f"expects {len(weight.shape)} dimensions and got {image}")
    if groups < 1 or weight.shape[0] < groups or weight.shape[0] % groups:
        raise Mismatch(f"cannot split a weight of {weight} into {groups} groups")
    _check_channels(image, weight.shape[0] if transposed else weight.shape[1] * groups)
    _check_dtypes(image, weight, bias)
    shape = [image.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    if bias is not None and bias.shape != (shape[1],):
        raise Mismatch(f"has {shape[1]} output channels and a bias of {bias}")
    if (
        image.dtype is torch.bool
        or 0 in weight.shape[2:]
        or (0 in image.shape[2:] and 0 not in image.shape[:2])
    ):
        raise Mismatch(f"cannot convolve {image} with a weight of {weight}")
    rank = len(weight.shape) - 2
    by_axis = [
        _per_axis("stride", stride, rank, least=1),
        _per_axis("padding", padding, rank, least=0),
        _per_axis("dilation", dilation, rank, least=1),
        _per_axis("output_padding", extra, rank, least=0),
    ]
    for size, kernel, step, pad, gap, more in zip(
        image.shape[2:], weight.shape[2:], *by_axis, strict=True
    ):
        reach = gap * (kernel - 1) + 1
        if transposed and more >= max(step, gap):
            raise Mismatch(f"needs an output_padding below its stride or dilation, and has {more}")
        if transposed:
            shape.append((size - 1) * step - 2 * pad + reach + more)
        else:
            shape.append((size + 2 * pad - reach) // step + 1)
    if min(shape[2:]) < 1:
        kernel_text = format_shape(weight.shape[2:])
        raise Mismatch(f"got {image}, which is too small for its {kernel_text} kernel")
    return New(shape, image.dtype, _image_order(image, weight))


@shape_rule("aten::convolution_backward")
def _convolution_backward(
    op: _torch.OpOverload, grad: Layout, image: Layout, weight: Layout, *options: Any
) -> Any:
    order = _image_order(image, weight)
    grads = (
        New(image.shape, grad.dtype, order),
        New(weight.shape, grad.dtype, order),
        New(grad.shape[1:2], grad.dtype),
    )
    return tuple(new if wanted else None for new, wanted in zip(grads, options[-1], strict=True))


def _normalised(
    tensor: Layout, weights: Sequence[Layout | None], order: list[int] | None, statistic: New
) -> Any:
    if not tensor.dtype.is_floating_point:
        raise Mismatch(f"expects a floating dtype and got {tensor}")
    present = [weight for weight in weights if weight is not None]
    # Half precision may go with weights in float32.
    is_mixed = present and tensor.dtype.itemsize == 2 and present[0].dtype is torch.float32
    _check_dtypes(*present if is_mixed else (tensor, *present))
    return New(tensor.shape, tensor.dtype, order), statistic, statistic


@shape_rule("aten::native_batch_norm")
def _batch_norm(op: _torch.OpOverload, image: Layout, *args: Any) -> Any:
    weight, _, mean, _, training, *_ = args
    statistic = New([image.shape[1] if training else 0], (weight or mean or image).dtype)
    return _normalised(image, args[:4], _image_order(image), statistic)


@shape_rule("aten::native_layer_norm")
def _layer_norm(
    op: _torch.OpOverload, tensor: Layout, sizes: list[int], weight: Any, bias: Any, *_: Any
) -> Any:
    if list(tensor.shape[-len(sizes) :]) != sizes:
        raise Mismatch(f"expects {format_shape(sizes)} features and got {tensor}")
    for part in filter(None, (weight, bias)):
        if list(part.shape) != sizes:
            raise Mismatch(f"normalises {format_shape(sizes)} features with a weight of {part}")
    rows = [*tensor.shape[: -len(sizes)], *[1] * len(sizes)]
    return _normalised(tensor, (weight, bias), None, New(rows, (weight or tensor).dtype))


@shape_rule("aten::native_group_norm")
def _group_norm(op: _torch.OpOverload, image: Layout, *args: Any) -> Any:
    statistic = New([args[2], args[5]], image.dtype)
    return _normalised(image, args[:2], _image_order(image), statistic)


@shape_rule("aten::embedding")
def _embedding(op: _torch.OpOverload, table: Layout, indices: Layout, *_: Any) -> Any:
    if indices.dtype not in (torch.int64, torch.int32):
        raise Mismatch(
            f"expects integer indices and got {indices}",
            either("Pass a shape, or fxsum.Spec(shape, torch.long).", "Pass -i SHAPE:long."),
        )
    if len(table.shape) != 2 or (indices.numel and not table.shape[0]):
        raise Mismatch(f"cannot look up rows in a table of {table}")
    return New([*indices.shape, *table.shape[1:]], table.dtype)


@shape_rule("aten::upsample_nearest2d", "aten::upsample_bilinear2d", "aten::upsample_bicubic2d")
def _resampling(op: _torch.OpOverload, image: Layout, sizes: list[int], *_: Any) -> Any:
    is_usual = len(image.shape) == 4 and len(sizes) == 2 and image.dtype.is_floating_point
    if not is_usual or min(*image.shape, *sizes) < 1:
        return NotImplemented
    return New([*image.shape[:2], *sizes], image.dtype, _image_order(image))


@shape_rule("aten::max_pool2d_with_indices")
def _max_pool(
    op: _torch.OpOverload,
    image: Layout,
    kernel: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    *unusual: Any,
) -> Any:
    if unusual or len(image.shape) != 4 or 0 in image.shape or image.dtype is torch.bool:
        return NotImplemented
    windows, pads = _per_axis("kernel", kernel, 2, 1), _per_axis("padding", padding, 2, 0)
    by_axis = windows, _per_axis("stride", stride or kernel, 2, 1), pads
    if any(2 * pad > window for window, pad in zip(windows, pads, strict=True)):
        raise Mismatch(f"needs a padding of at most half its kernel {windows}, and has {pads}")
    sizes = [
        (size + 2 * pad - window) // step + 1
        for size, window, step, pad in zip(image.shape[2:], *by_axis, strict=True)
    ]
    if min(sizes) < 1:
        return NotImplemented
    shape, order = [*image.shape[:2], *sizes], _image_order(image)
    return New(shape, image.dtype, order), New(shape, torch.int64, order)
