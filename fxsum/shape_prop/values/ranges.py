"""Indices and labels past the end of their range. The shapes are sound, and yet it cannot run."""

from __future__ import annotations

from typing import Any, Literal

from torch import Tensor

from fxsum import _torch
from fxsum.fake.tensor import Fake
from fxsum.shape_prop.values.replay import Values

CHECKED = frozenset({"embedding", "cross_entropy", "nll_loss"})


def excess(
    function: str, tensors: list[Fake], kwargs: dict[str, Any], values: Values, most_bytes: int
) -> tuple[Literal["out-of-range", "label"], str] | None:
    """Describe an index that is out of range, if the indices are cheap to compute."""
    if len(tensors) < 2:
        return None
    if function == "embedding":
        indices, table = sorted(tensors[:2], key=Tensor.is_floating_point)
        largest, rows = values.largest_if_cheap(indices, most_bytes), table.fx_layout.shape[0]
        if largest is None or largest < rows:
            return None
        return "out-of-range", f"row {largest:,} of a table of {rows:,}"
    shape, target = tensors[0].fx_layout.shape, tensors[1]
    if target.fx_layout.dtype.is_floating_point:
        return None
    classes, labels = shape[min(len(shape) - 1, 1)], values.if_stated(target, most_bytes)
    if labels is None:
        return None
    with _torch.no_modes():
        labels = labels.long()
        is_wrong = ((labels < 0) | (labels >= classes)) & (
            labels != kwargs.get("ignore_index", -100)
        )
        wrong = labels[is_wrong][:1].tolist()
    return ("label", f"the label {wrong[0]:,} for {classes:,} classes") if wrong else None
