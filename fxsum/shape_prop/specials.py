"""Operators that read some values, or that do more than make tensors.

Each function takes the `Kernels`, the operator and its arguments. It returns the result, or
NotImplemented to leave the call to the usual path.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._torch import OpOverload
from fxsum._utils.bytecode import may_be_caught
from fxsum._utils.frames import caller_outside_fxsum
from fxsum.errors import FxsumError
from fxsum.fake.history import Call, Source
from fxsum.fake.operators import traits_of
from fxsum.fake.tensor import Fake
from fxsum.shape_prop.effects import take_over
from fxsum.shape_prop.kernels import SPECIALS, Kernels
from fxsum.shape_prop.shapes import broadcast

aten = torch.ops.aten
_F = TypeVar("_F", bound=Callable[..., Any])


def special(names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        SPECIALS.update(dict.fromkeys((f"aten::{name}" for name in names.split()), function))
        return function

    return register


@special("_local_scalar_dense")
def _scalar(kernels: Kernels, op: OpOverload, tensor: Tensor) -> Any:
    kernels.is_repeatable = False
    value, drawn = kernels.values.of(kernels.converter.adopt(tensor))
    if drawn:
        kernels.on_drawn("a number")
    with _torch.no_modes():
        return value.item()


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


@special("index")
def _index(kernels: Kernels, op: OpOverload, tensor: Tensor, indices: Any, **kwargs: Any) -> Any:
    """Index by a mask, reading only the mask's values, so the tensor may be of any size."""
    if not any(map(_is_mask, indices)):
        return NotImplemented
    positions: list[Any] = []
    for index in indices:
        if not _is_mask(index):
            positions.append(index)
            continue
        covered = tensor.shape[len(positions) : len(positions) + index.dim()]
        if covered != index.shape:
            raise IndexError(f"a mask of {list(index.shape)} does not fit {list(tensor.shape)}")
        found = kernels.run(aten.nonzero.default, (index,), {})
        positions += kernels.run(aten.unbind.int, (found, 1), {})
    return kernels.run(op, (tensor, positions), kwargs)


@special("masked_select")
def _masked_select(kernels: Kernels, op: OpOverload, *tensors: Tensor, **kwargs: Any) -> Any:
    shape = list(broadcast(*(tensor.shape for tensor in tensors)))
    if kwargs or not shape:
        return NotImplemented
    tensor, mask = (kernels.run(aten.expand.default, (part, shape), {}) for part in tensors)
    return kernels.run(aten.index.Tensor, (tensor, [mask]), {})


@special("_nested_tensor_from_mask_left_aligned")
def _is_left_aligned(kernels: Kernels, op: OpOverload, tensor: Tensor, mask: Tensor) -> Any:
    """Check a padding mask without the values of what it masks, which do not matter."""
    kernels.is_repeatable = False
    value, drawn = kernels.values.of(kernels.converter.adopt(mask))
    with _torch.no_modes():
        return drawn or op(torch.zeros(()).expand(tensor.shape), value)


@special("linalg_cholesky_ex linalg_inv_ex linalg_lu_factor_ex linalg_ldl_factor_ex")
@special("_linalg_solve_ex")
def _factorisation(kernels: Kernels, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Take the factorisation of a matrix that has no values to succeed."""
    results = kernels.run_plainly(op, traits_of(op), args, kwargs)
    storage, layout = results[-1].fx_storage, results[-1].fx_layout
    kernels.is_repeatable = False
    if not kernels.values.is_cheap(results[0], 2**20):
        zeros = partial(torch.zeros, layout.shape, dtype=layout.dtype)
        storage.contents = Source(layout, zeros), 0
    return results


@special("_linalg_check_errors")
def _check_errors(kernels: Kernels, op: OpOverload, info: Fake, *args: Any, **kwargs: Any) -> None:
    kernels.is_repeatable = False
    value = kernels.values.if_stated(info, 2**20)
    if value is not None:
        with _torch.no_modes():
            op(value, *args, **kwargs)
    is_assumed = value is None or isinstance(info.fx_storage.contents[0], Source)
    if is_assumed and may_be_caught(caller_outside_fxsum()):
        kernels.on_drawn("a condition")


@special("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(kernels: Kernels, op: OpOverload, grads: Any, found: Fake, scale: Tensor) -> None:
    """Take `GradScaler` to find no overflow, as in nearly every step of a run."""
    before, kernels.is_repeatable = found.fx_storage.contents, False
    kernels.run_plainly(op, traits_of(op), (grads, found, scale), {})
    found.fx_storage.contents = before


@special("multilabel_margin_loss_forward")
def _multilabel_margin(kernels: Kernels, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Give one sample's loss no dimension, where the meta kernel gives it one."""
    if kwargs or args[0].dim() > 1:
        return NotImplemented
    return kernels.run_plainly(op, traits_of(op), (*args[:2], 1), {})


@special("_sparse_mm_reduce_impl_backward")
def _sparse_reduction_backward(
    kernels: Kernels, op: OpOverload, sparse: Tensor, grad: Tensor, dense: Tensor, *rest: Any
) -> Any:
    """Skip this kernel, which reads indices that are left out when autograd is off."""
    described = kernels.described((sparse, grad, dense, *rest))
    kernels.ran.append(Call(traits_of(op).name, op, described, {}, ()))
    return tuple(
        kernels.run(aten.clone.default, (tensor,), {}) if is_wanted else None
        for tensor, is_wanted in zip((sparse, dense), rest[-1], strict=True)
    )


@special("lift_fresh")
def _lift(kernels: Kernels, op: OpOverload, tensor: Tensor) -> Fake:
    """Take in a tensor that `torch.tensor` or `torch.from_numpy` has just made."""
    if isinstance(tensor, Fake):
        return tensor
    with _torch.no_modes():
        fake = kernels.converter.make(tensor, kernels.timeline, cast=False)
        kernels.shared.borrow(fake, tensor)
    # An empty one, with which each layer of a cache starts, is no more than its layout.
    kernels.is_repeatable &= not fake.fx_layout.numel and fake.fx_layout.stored is None
    fake.fx_storage.born = fake.fx_storage.writer = kernels.node
    kernels.ran.append(Call("aten::lift_fresh", op, (), {}, (fake.fx_layout,)))
    return fake


@special("set_")
def _set(kernels: Kernels, op: OpOverload, tensor: Fake, source: Any = None, *rest: Any) -> Any:
    if not isinstance(source, Tensor) or rest:
        raise FxsumError("set_ with a raw storage cannot be traced.")
    kernels.is_repeatable = False
    take_over(tensor, kernels.converter.adopt(source))
    return tensor


@special("_efficientzerotensor")
def _zero_tangent(kernels: Kernels, op: OpOverload, size: list[int], **options: Any) -> Any:
    """Make a number's tangent real. Forward-mode autograd reads it straight from its memory."""
    if size:
        return NotImplemented
    with _torch.no_modes():
        return torch.zeros((), dtype=options.get("dtype"))
