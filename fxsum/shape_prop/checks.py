"""The checks of real kernels that torch's meta kernels leave out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.trees import gather
from fxsum.fake.history import Call
from fxsum.fake.layout import Layout
from fxsum.fake.operators import Traits
from fxsum.fake.tensor import Fake
from fxsum.shape_prop.shapes import Mismatch
from fxsum.shape_prop.values.replay import Values, run_for_real

_MOST_BYTES = 2**20
_MOST_CATEGORIES = 2**24
# They refuse an `out` that is an operand too. Elementwise operators refuse only a partial overlap.
_NEVER_IN_PLACE = frozenset(
    f"aten::{name}" for name in "cat gather take masked_select kthvalue index_select".split()
)
CHECKED_FOR_REAL = frozenset(
    f"aten::{name}"
    for name in """
    multinomial gather scatter scatter_add index_add bucketize masked_scatter uniform_
    as_strided_scatter complex
    """.split()
)


def _harmless(layout: Layout) -> Tensor:
    """Make values that no kernel refuses: ones, or zeros where they may be indices."""
    return torch.full(layout.shape, int(layout.dtype.is_floating_point), dtype=layout.dtype)


def _extent(fake: Fake) -> tuple[object, int, int] | None:
    """Return a tensor's storage and its range of bytes there, if it has no gaps."""
    layout, storage = fake.fx_layout, fake.fx_storage
    start = layout.offset * layout.dtype.itemsize
    if not layout.numel or layout.stored is not None or layout.span - start != layout.info.nbytes:
        return None
    identity, base = storage.start or (storage, 0)
    return identity, base + start, base + layout.span


def _overlaps(target: Fake, other: Fake, allows_same: bool) -> bool:
    if target.fx_storage is not other.fx_storage and not (
        target.fx_storage.start and other.fx_storage.start
    ):
        return False
    ours, theirs = _extent(target), _extent(other)
    if ours is None or theirs is None or ours[0] != theirs[0]:
        return False
    if ours == theirs and target.fx_layout.strides == other.fx_layout.strides:
        return not allows_same
    return ours[1] < theirs[2] and theirs[1] < ours[2]


def refuse_overlap(traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse a write whose result would depend on the order of its elements, as torch does."""
    is_elementwise = traits.is_elementwise or traits.name == "aten::copy_"
    if not (is_elementwise or traits.has_out) or "fill" in traits.name:
        return
    targets: list[Any] = []
    others: list[Any] = []
    gather(kwargs.values() if traits.has_out else args[:1], Fake, targets)
    gather(args if traits.has_out else args[1:], Fake, others)
    for target in targets:
        layout = target.fx_layout
        if traits.name == "aten::copy_" and any(
            other.fx_layout is layout and other.fx_storage is target.fx_storage for other in others
        ):
            continue  # a copy onto itself does nothing
        if (
            layout.stored is None
            and layout.numel
            and any(
                size > 1 and not step
                for size, step in zip(layout.shape, layout.strides, strict=True)
            )
        ):
            raise Mismatch(f"cannot write to {layout}, whose elements share their memory")
        if (is_elementwise or traits.name in _NEVER_IN_PLACE) and any(
            _overlaps(target, other, is_elementwise) for other in others
        ):
            raise Mismatch(
                f"cannot write to {layout}, which shares some of its memory with an operand",
                "Pass a clone() of that operand.",
            )


def run(
    op: _torch.OpOverload, traits: Traits, described: Any, operands: list[Fake], values: Values
) -> None:
    """Raise the error that a real call would. Kernels run only on operands that are small."""
    if traits.name == "aten::multinomial" and operands[0].shape[-1:] > (_MOST_CATEGORIES,):
        raise Mismatch(f"cannot draw from more than {_MOST_CATEGORIES:,} categories")
    layouts = [operand.fx_layout for operand in operands]
    if any(layout.info.nbytes > _MOST_BYTES for layout in layouts):
        return
    stated = [values.if_stated(operand, _MOST_BYTES) for operand in operands]
    with _torch.no_modes(), torch.no_grad():
        reals = [
            _harmless(layout) if value is None else value.clone()
            for layout, value in zip(layouts, stated, strict=True)
        ]
        try:
            call = Call(traits.name, op, described[0], described[1], ())
            run_for_real(call, reals, torch.Generator() if traits.is_random else None)
        except RuntimeError as error:
            if not _torch.NO_KERNEL_FOR_DTYPE.search(str(error)):  # a GPU may have one
                raise
