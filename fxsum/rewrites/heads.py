"""Finds in a trace the output layers whose logits lead into cross entropy."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from fxsum.shape_prop.record import Operand, Record
from fxsum.tracing.trace import Trace

LOSSES = ("cross_entropy", "cross_entropy_loss", "nll_loss", "nll_loss_nd")


class Head(NamedTuple):
    """An output layer and its loss, as operations in the order that they ran."""

    products: list[Record]  # more than one with an adapter; the layer is the first's `module`
    between: list[Record]  # casts, views, slices, a scale, a soft cap, a gather over devices
    loss: Record


def _numel(operand: Operand) -> int:
    return prod(operand.tensor.shape)


def _largest_operands(operation: Record) -> list[Operand]:
    floating = [each for each in operation.operands if "float" in each.tensor.dtype]
    most = max(map(_numel, floating), default=0)
    return [each for each in floating if _numel(each) == most]


def _head_before(trace: Trace, loss: Record) -> Head | None:
    """Follow a loss's scores back to the products that made them."""
    products, between = [], []
    numbers = [operand.source for operand in _largest_operands(loss)[:1]]
    for number in numbers:
        operation = trace.operation(number)
        if operation is None:
            continue
        if operation.family == "linear":
            products.append(operation)
        elif operation.macs or operation.family == "pooling" or "norm" in operation.function:
            return None
        else:
            between.append(operation)
            for operand in _largest_operands(operation):
                numbers += {operand.source, operand.writer}.difference(numbers)
    if not products:
        return None
    products, between = (sorted(part, key=lambda it: it.number) for part in (products, between))
    return Head(products, between, loss)


def heads_of(trace: Trace) -> list[Head]:
    """Return a `Head` for each cross entropy on a linear layer's result. Needs annotated costs."""
    losses = (operation for operation in trace.operations if operation.function in LOSSES)
    return [head for loss in losses if (head := _head_before(trace, loss))]
