"""Sparse gradients without their values, which at a recommender's size would not fit.

Such a COO tensor is a pair of fake parts, its indices and its values. An operator that has no
handler here runs on real values instead.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum.fake.history import Source
from fxsum.fake.layout import dense_strides
from fxsum.fake.storage import Storage
from fxsum.fake.tensor import Fake, alias_of, make_fake
from fxsum.shape_prop.kernels import Kernels

aten = torch.ops.aten
MAKERS = ("aten::_sparse_coo_tensor_with_dims_and_tensors", "aten::_embedding_bag_backward")
_ON_VALUES = ("mul", "div", "neg", "pow", "sqrt")


def parts_of(tensor: Any) -> tuple[Fake, ...]:
    return tensor.fx_storage.parts if isinstance(tensor, Fake) else ()


def _real(kernels: Kernels, shape: tuple[int, ...], *parts: Fake) -> Tensor:
    indices, values = (kernels.values.of(part)[0] for part in parts)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


def _made(kernels: Kernels, shape: Any, indices: Any, values: Any) -> Fake:
    parts, shape = tuple(map(alias_of, (indices, values))), tuple(shape)
    layout = kernels.converter.layouts[shape, dense_strides(shape), 0, values.dtype, values.numel()]
    source = Source(layout, partial(_real, kernels, shape, *parts))
    source.drawn = not all(part.fx_storage.contents[0].known for part in parts)
    storage = Storage(0, (source, 0), kernels.timeline, kernels.node)
    storage.parts = parts
    kernels.is_repeatable = False
    return make_fake(layout, storage)


def without_values(indices: Tensor, values: Tensor, shape: Any) -> Any:
    """Make a COO tensor as autograd does, which brings the call back to `run`."""
    return aten._sparse_coo_tensor_with_dims_and_tensors(
        len(indices),
        values.dim() - 1,
        shape,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
    )


def _bag_backward(grad: Tensor, indices: Tensor, *rest: Any) -> Any:
    """Give each index a row of the gradient, as a plain embedding's backward pass does."""
    _, _, _, _, rows, _, _, is_sparse, _, *padding = rest
    if not is_sparse:
        return NotImplemented
    spread = grad.new_empty(indices.numel(), grad.shape[1])
    arguments = spread, indices, rows, padding[0] if padding else -1, False
    return _torch.decompose(aten.embedding_sparse_backward.default, arguments, {})


def _added(make: Callable[..., Fake], in_place: bool, left: Any, right: Any) -> Any:
    if not (parts_of(left) and parts_of(right)):
        dense = right if parts_of(left) else left
        if dense.layout is not torch.strided:
            return NotImplemented
        return dense if in_place else dense.clone()
    indices, values = zip(parts_of(left), parts_of(right), strict=True)
    total = make(left.shape, torch.cat(indices, 1), torch.cat(values))
    if not in_place:
        return total
    left.fx_storage, left.fx_layout = total.fx_storage, total.fx_layout
    return left


def run(kernels: Kernels, op: _torch.OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator that makes or takes such a tensor, or return NotImplemented."""
    name, make = op.overloadpacket.__name__, partial(_made, kernels)
    if name == "_embedding_bag_backward":
        return _bag_backward(*args)
    if f"aten::{name}" in MAKERS:
        return make(*args[2:5])
    if name in ("add", "add_", "sub", "sub_") and all(map(torch.is_tensor, args[:2])):
        return _added(make, name.endswith("_"), *args[:2])
    if name == "sparse_mask" and parts_of(args[1]):
        return make(args[0].shape, *(part.clone() for part in parts_of(args[1])))
    if not parts_of(args[0]) or any(map(torch.is_tensor, args[1:])):
        return NotImplemented
    tensor, (indices, values) = args[0], parts_of(args[0])
    answers: dict[str, Callable[[], Any]] = {
        "_indices": partial(alias_of, indices),
        "indices": partial(alias_of, indices),
        "_values": partial(alias_of, values),
        "values": partial(alias_of, values),
        "detach": partial(alias_of, tensor),
        "_nnz": lambda: indices.shape[1],
        "sparse_dim": lambda: indices.shape[0],
        "dense_dim": lambda: values.dim() - 1,
        "is_coalesced": lambda: False,
        "clone": lambda: make(tensor.shape, indices.clone(), values.clone()),
        # Rows that are looked up twice would merge, so this is the most that it can take.
        "_coalesce": lambda: make(tensor.shape, indices.clone(), values.clone()),
        "_coalesced_": lambda: tensor,
        "_to_dense": lambda: values.new_empty(tensor.shape),
        **dict.fromkeys(
            _ON_VALUES, lambda: make(tensor.shape, indices.clone(), op(values, *args[1:], **kwargs))
        ),
    }
    return answers[name]() if name in answers else NotImplemented
