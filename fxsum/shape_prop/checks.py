"""The checks of real kernels that torch's meta kernels leave out."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum.fake.history import Call
from fxsum.fake.layout import Layout
from fxsum.fake.operators import Traits
from fxsum.fake.tensor import Fake
from fxsum.shape_prop.shapes import Mismatch
from fxsum.shape_prop.values.replay import Values, run_for_real

_MOST_BYTES = 2**20
_CHECKED_FOR_REAL = frozenset(
    f"aten::{name}"
    for name in """
    multinomial gather scatter scatter_add index_add bucketize masked_scatter uniform_
    as_strided_scatter
    """.split()
)


def _harmless(layout: Layout) -> Tensor:
    """Make values that no kernel refuses: ones, or zeros where they may be indices."""
    return torch.full(layout.shape, int(layout.dtype.is_floating_point), dtype=layout.dtype)


def refuse_overlap(out: object) -> None:
    if isinstance(out, Fake):
        layout = out.fx_layout
        if layout.stored is None and any(
            size > 1 and not step for size, step in zip(layout.shape, layout.strides, strict=True)
        ):
            raise Mismatch(f"cannot write to {layout}, whose elements share their memory")


def run(
    op: _torch.OpOverload, traits: Traits, described: Any, operands: list[Fake], values: Values
) -> None:
    """Raise the error that a real call would. Kernels run only on operands that are small."""
    if traits.name not in _CHECKED_FOR_REAL:
        return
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
