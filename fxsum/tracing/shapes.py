"""Output shapes of the commonest operators.

Torch's own meta kernels for these are written in Python, take up to a millisecond each and import
dynamo. They also skip checks and lose memory formats that real kernels keep. A rule here takes
meta tensors, and returns NotImplemented to leave a call to the meta kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum.spec import dtype_name
from fxsum.tracing.effects import replaced
from fxsum.tracing.fake import dense_strides
from fxsum.units import format_shape

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}


class Mismatch(RuntimeError):
    """Operands that do not fit. The message goes on from a module's name."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint


def shape_rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _said(tensor: Tensor) -> str:
    return f"{format_shape(tensor.shape)} {dtype_name(tensor.dtype)}"


def _empty(shape: Sequence[int], dtype: torch.dtype, order: list[int] | None = None) -> Tensor:
    return torch.empty_strided(
        shape, dense_strides(tuple(shape), order), dtype=dtype, device="meta"
    )


def _order(tensor: Tensor) -> list[int]:
    """The dimensions from the fastest. Of two with one stride, that of size 1 is the faster."""
    strides, shape = tensor.stride(), tensor.shape
    return sorted(range(tensor.dim()), key=lambda dim: (strides[dim], shape[dim] > 1, -dim))


def _image_order(*tensors: Tensor) -> list[int] | None:
    """Channels last if any of the tensors is."""
    for tensor in tensors:
        order = [1, *range(tensor.dim() - 1, 1, -1), 0]
        if tensor.dim() in (4, 5) and not tensor.is_contiguous():
            steps = [tensor.stride(dim) for dim in order if tensor.shape[dim] > 1]
            if steps == sorted(steps) and 0 not in steps:
                return order
    return None


def _miniature(tensor: Tensor) -> Tensor:
    """A real tensor with the same dtype and order of strides, and no dimension above 2."""
    shape = tuple(min(size, 2) for size in tensor.shape)
    packed = dense_strides(shape, _order(tensor))
    strides = [step if old else 0 for step, old in zip(packed, tensor.stride(), strict=True)]
    return torch.ones(2 ** tensor.dim(), dtype=tensor.dtype).as_strided(shape, strides)


def _trial(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The real kernel's result on miniatures, which settles dtypes, strides and refusals."""
    if args and isinstance(args[0], Tensor) and args[0].dim() > 12:
        return NotImplemented
    try:
        args, kwargs = replaced((args, kwargs), Tensor, _miniature)
        return op(*args, **kwargs)
    except RuntimeError as error:
        if "implemented" in str(error):  # for this dtype on the CPU; a GPU may have it
            return NotImplemented
        raise


def elementwise(op: _torch.OpOverload, *args: Any, **kwargs: Any) -> Any:
    tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    if not tensors or "out" in kwargs:
        return NotImplemented
    shape = torch.broadcast_tensors(*tensors)[0].shape if len(tensors) > 1 else tensors[0].shape
    trial = _trial(op, args, kwargs)
    if not isinstance(trial, Tensor):
        return NotImplemented
    if not _torch.schema_of(op).is_mutable:
        return _empty(shape, trial.dtype, _order(trial))
    if shape != args[0].shape:
        raise Mismatch(f"cannot write {format_shape(shape)} into {_said(args[0])} in place")
    return args[0]


@shape_rule("aten::sum", "aten::mean", "aten::amax", "aten::amin", "aten::any", "aten::all")
def _reduction(op: _torch.OpOverload, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    trial = NotImplemented if "out" in kwargs else _trial(op, (tensor, *args), kwargs)
    if trial is NotImplemented or not tensor.dim() or (args and args[0] == []):
        return NotImplemented
    dims = args[0] if args and args[0] is not None else range(tensor.dim())
    reduced = {dim % tensor.dim() for dim in ([dims] if isinstance(dims, int) else dims)}
    sizes = [1 if dim in reduced else size for dim, size in enumerate(tensor.shape)]
    if trial.dim() < tensor.dim():
        sizes = [size for dim, size in enumerate(sizes) if dim not in reduced]
    return _empty(sizes, trial.dtype)


@shape_rule("aten::_softmax", "aten::_log_softmax", "aten::cumsum", "aten::tril", "aten::triu")
def _same_shape(op: _torch.OpOverload, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    trial = NotImplemented if "out" in kwargs else _trial(op, (tensor, *args), kwargs)
    return trial if trial is NotImplemented else _empty(tensor.shape, trial.dtype)


@shape_rule("aten::clone", "aten::_to_copy", "aten::empty_like", "aten::zeros_like")
def _copy(op: _torch.OpOverload, tensor: Tensor, **kwargs: Any) -> Any:
    options: dict[str, Any] = {
        name: kwargs[name] for name in ("dtype", "memory_format") if name in kwargs
    }
    trial = _trial(op, (tensor,), options)
    return trial if trial is NotImplemented else _empty(tensor.shape, trial.dtype, _order(trial))


@shape_rule("aten::arange")
def _arange(op: _torch.OpOverload, *bounds: Any, **kwargs: Any) -> Any:
    if "out" in kwargs or any(type(bound) is not int for bound in bounds) or not range(*bounds):
        return NotImplemented
    return _empty([len(range(*bounds))], kwargs.get("dtype") or torch.int64)


@shape_rule("aten::cat")
def _cat(op: _torch.OpOverload, tensors: list[Tensor], dim: int = 0, **kwargs: Any) -> Any:
    parts = [each for each in tensors if each.shape != (0,)]
    if kwargs or not parts or not -parts[0].dim() <= dim < parts[0].dim():
        return NotImplemented
    dim %= parts[0].dim()
    shape, dtype = list(parts[0].shape), tensors[0].dtype
    for part in parts:
        others = (part.dim(), *part.shape[:dim], *part.shape[dim + 1 :])
        if others != (len(shape), *shape[:dim], *shape[dim + 1 :]):
            raise Mismatch(f"cannot join {_said(parts[0])} and {_said(part)} along dimension {dim}")
    for each in tensors:
        dtype = torch.promote_types(dtype, each.dtype)
    shape[dim] = sum(part.shape[dim] for part in parts)
    is_channels_last = all(_image_order(each) for each in tensors)
    return _empty(shape, dtype, _image_order(parts[0]) if is_channels_last else None)


def _check_dtypes(first: Tensor, *others: Tensor | None) -> None:
    for other in others:
        if other is not None and other.dtype is not first.dtype:
            raise Mismatch(
                f"needs one dtype, and got {dtype_name(first.dtype)} and {dtype_name(other.dtype)}"
            )


@shape_rule("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm")
def _product(op: _torch.OpOverload, *operands: Any, **kwargs: Any) -> Any:
    *bias, left, right = operands
    rank = 3 if "bmm" in op.name() else 2
    if "out" in kwargs or not isinstance(right, Tensor) or {left.dim(), right.dim()} != {rank}:
        return NotImplemented
    if left.shape[-1] != right.shape[-2] or left.shape[:-2] != right.shape[:-2]:
        raise Mismatch(f"cannot multiply {_said(left)} by {_said(right)}")
    _check_dtypes(left, right, *bias)
    shape = (*left.shape[:-1], right.shape[-1])
    for addend in bias:
        addend.expand(shape)
    return _empty(shape, left.dtype)


@shape_rule("aten::mv", "aten::addmv", "aten::dot", "aten::vdot", "aten::addbmm")
def _vector_product(op: _torch.OpOverload, *operands: Tensor, **kwargs: Any) -> Any:
    _check_dtypes(*operands)
    return NotImplemented


def _check_channels(image: Tensor, channels: int) -> None:
    if image.shape[1] != channels:
        hint = ""
        if image.shape[-1] == channels:
            hint = "The channels seem to be last. PyTorch wants them right after the batch."
        elif image.shape[0] == channels:
            hint = "The batch dimension seems to be missing. Put it first."
        raise Mismatch(f"expects {channels} channels and got {_said(image)}", hint)


def _each(values: list[int], rank: int) -> list[int]:
    return values * rank if len(values) == 1 else values


@shape_rule("aten::convolution")
def _convolution(
    op: _torch.OpOverload, image: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> Any:
    stride, padding, dilation, transposed, extra, groups = options
    rank = weight.dim() - 2
    if image.dim() != weight.dim():
        raise Mismatch(f"expects {weight.dim()} dimensions and got {_said(image)}")
    _check_channels(image, weight.shape[0] if transposed else weight.shape[1] * groups)
    _check_dtypes(image, weight, bias)
    shape = [image.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    by_axis = (_each(values, rank) for values in (stride, padding, dilation, extra))
    for size, kernel, step, pad, gap, more in zip(
        image.shape[2:], weight.shape[2:], *by_axis, strict=False
    ):
        reach = gap * (kernel - 1) + 1
        if transposed:
            shape.append((size - 1) * step - 2 * pad + reach + more)
        else:
            shape.append((size + 2 * pad - reach) // step + 1)
    if min(shape[2:]) < 1:
        kernel_text = format_shape(weight.shape[2:])
        raise Mismatch(f"got {_said(image)}, which is too small for its {kernel_text} kernel")
    return _empty(shape, image.dtype, _image_order(image, weight))


@shape_rule("aten::convolution_backward")
def _convolution_backward(
    op: _torch.OpOverload, grad: Tensor, image: Tensor, weight: Tensor, *options: Any
) -> Any:
    order = _image_order(image, weight)
    grads = (
        _empty(image.shape, grad.dtype, order),
        _empty(weight.shape, grad.dtype, order),
        _empty(grad.shape[1:2], grad.dtype),
    )
    return tuple(each if wanted else None for each, wanted in zip(grads, options[-1], strict=True))


def _check_floating(tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise Mismatch(f"expects a floating dtype and got {_said(tensor)}")


@shape_rule("aten::native_batch_norm")
def _batch_norm(op: _torch.OpOverload, image: Tensor, *args: Any) -> Any:
    weight, _, mean, _, training, *_ = args
    _check_floating(image)
    stored = next((each for each in (weight, mean) if each is not None), image)
    statistics = [_empty([image.shape[1] if training else 0], stored.dtype) for _ in range(2)]
    return _empty(image.shape, image.dtype, _image_order(image)), *statistics


@shape_rule("aten::native_layer_norm")
def _layer_norm(
    op: _torch.OpOverload, tensor: Tensor, sizes: list[int], weight: Tensor | None, *_: Any
) -> Any:
    if list(tensor.shape[-len(sizes) :]) != sizes:
        raise Mismatch(f"expects {format_shape(sizes)} features and got {_said(tensor)}")
    _check_floating(tensor)
    rows = [*tensor.shape[: -len(sizes)], *[1] * len(sizes)]
    dtype = tensor.dtype if weight is None else weight.dtype
    return _empty(tensor.shape, tensor.dtype), _empty(rows, dtype), _empty(rows, dtype)


@shape_rule("aten::native_group_norm")
def _group_norm(op: _torch.OpOverload, image: Tensor, *args: Any) -> Any:
    _check_floating(image)
    statistics = [_empty([args[2], args[5]], image.dtype) for _ in range(2)]
    return _empty(image.shape, image.dtype, _image_order(image)), *statistics


@shape_rule("aten::embedding")
def _embedding(op: _torch.OpOverload, table: Tensor, indices: Tensor, *_: Any) -> Any:
    if indices.dtype not in (torch.int64, torch.int32):
        raise Mismatch(
            f"expects integer indices and got {_said(indices)}",
            "Pass a shape, or fxsum.Spec(shape, torch.long).",
        )
    return _empty([*indices.shape, *table.shape[1:]], table.dtype)


@shape_rule("aten::max_pool2d_with_indices")
def _max_pool(
    op: _torch.OpOverload,
    image: Tensor,
    kernel: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    *unusual: Any,
) -> Any:
    if unusual or image.dim() != 4:
        return NotImplemented
    by_axis = (_each(list(values), 2) for values in (kernel, stride or kernel, padding))
    sizes = [
        (size + 2 * pad - window) // step + 1
        for size, window, step, pad in zip(image.shape[2:], *by_axis, strict=True)
    ]
    if min(sizes) < 1:
        return NotImplemented
    shape, order = [*image.shape[:2], *sizes], _image_order(image)
    return _empty(shape, image.dtype, order), _empty(shape, torch.int64, order)


@shape_rule("aten::_grouped_mm")
def _grouped_product(
    op: _torch.OpOverload, left: Tensor, right: Tensor, offsets: Any = None, *rest: Any
) -> Any:
    """The meta kernel applies CUDA's dtype rule, and so refuses float32."""
    rows, columns = left.shape[-2], right.shape[-1]
    if left.dim() == right.dim():
        groups = [left.shape[0] if left.dim() == 3 else offsets.shape[0]]
    else:
        groups = []
    if left.shape[-1] != right.shape[-2]:
        raise Mismatch(f"cannot multiply {_said(left)} by {_said(right)}")
    return _empty([*groups, rows, columns], rest[1] if len(rest) > 1 and rest[1] else left.dtype)


@shape_rule("aten::_sparse_addmm")
def _sparse_product(
    op: _torch.OpOverload, _: Tensor, left: Tensor, right: Tensor, **__: Any
) -> Any:
    return _product(torch.ops.aten.mm.default, left, right)
