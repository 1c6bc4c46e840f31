"""Operators whose work follows their operands' values, and how many pairs meet in each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum.fake.operators import Traits

Real = Callable[[Tensor], Tensor]

_SPARSE_PRODUCTS = ("aten::mm", "aten::addmm", "aten::_sparse_sparse_matmul", "aten::_sparse_addmm")
# The arguments in which attention kernels take the starts of packed sequences.
_STARTS = (("cu_seqlens_q", "cu_seqlens_k"), ("cum_seq_q", "cum_seq_k"), ("cu_seq_q", "cu_seq_k"))
_QUERIES = frozenset(queries for queries, _ in _STARTS)


def may_follow_values(traits: Traits) -> bool:
    """Whether `pairs_in` has anything to say of a dense operator."""
    return not _QUERIES.isdisjoint(traits.parameters)


def pairs_in(op: _torch.OpOverload, args: Any, kwargs: dict[str, Any], real: Real) -> int | None:
    """Count the stored elements that meet in a sparse product, or the tokens in attention."""
    schema = _torch.schema_of(op)
    if schema.name in _SPARSE_PRODUCTS:
        if any(matrix.layout is torch.strided for matrix in args[-2:]):
            return None
        left, right = map(real, args[-2:])
        with _torch.no_modes():
            left, right = (matrix.to_sparse_coo().coalesce() for matrix in (left, right))
            in_column = left.indices()[1].bincount(minlength=left.shape[1])
            return int(in_column[right.indices()[0]].sum())
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    for names in _STARTS:
        if all(isinstance(given.get(name), Tensor) and given[name].numel() for name in names):
            queries, keys = (real(given[name]) for name in names)
            with _torch.no_modes():
                return int((queries.diff().long() * keys.diff()).sum())
    return None
