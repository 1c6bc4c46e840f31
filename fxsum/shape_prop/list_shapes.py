"""Shape rules for the operators on lists of tensors that optimizers run."""

from __future__ import annotations

from typing import Any

from fxsum.fake.layout import Layout
from fxsum.shape_prop.shapes import IN_PLACE, like, shape_rule

_NAMES = "add sub mul div lerp addcmul addcdiv sqrt neg maximum reciprocal".split()


@shape_rule(*(f"aten::_foreach_{name}{ending}" for name in _NAMES for ending in ("", "_")))
def _each(op: Any, tensors: list[Layout], *others: Any, **options: Any) -> Any:
    kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]
    lists = [other for other in others if type(other) is list and isinstance(other[0], Layout)]
    is_usual = all(tensor.dtype.is_floating_point for tensor in tensors) and all(
        [(tensor.shape, tensor.dtype) for tensor in other] == kinds for other in lists
    )
    if not tensors or not is_usual or any(isinstance(other, Layout) for other in others):
        return NotImplemented
    return None if op.overloadpacket.__name__.endswith("_") else list(map(like, tensors))


@shape_rule("aten::_amp_foreach_non_finite_check_and_unscale_")
def _unscale(op: Any, *operands: Any) -> None:
    return None


@shape_rule("aten::_amp_update_scale_")
def _update_scale(op: Any, *operands: Any) -> Any:
    return IN_PLACE
