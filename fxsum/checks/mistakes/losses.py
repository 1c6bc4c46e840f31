"""Slips on the way to a loss."""

from __future__ import annotations

from collections.abc import Iterator

from fxsum._utils.units import format_shape
from fxsum.checks.mistakes.registry import Forward, mistake
from fxsum.shape_prop.record import Operand, Record

_PAIRED_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div")
_ARITHMETIC = ("sub", "rsub", "add", "mul", "div", "eq")
_ON_THE_WAY = ("elementwise", "reduction", "view", "movement")


@mistake("double-softmax")
def double_softmax(forward: Forward) -> Iterator[tuple[Record, str]]:
    """Find probabilities that go to a loss which makes probabilities itself."""
    for loss in forward.labelled(["cross_entropy", "binary_cross_entropy_with_logits", "nll_loss"]):
        maker, taker = forward.maker(loss.operands[0]), loss.label
        if loss.label == "nll_loss":
            if maker is None or maker.label != "log_softmax":
                continue
            maker, taker = forward.maker(maker.operands[0]), "log_softmax"
        if maker is not None and maker.label in ("softmax", "sigmoid"):
            yield (
                maker,
                f"the result of {maker.label} goes to {taker}, which takes logits, so the "
                f"gradients are flattened. Pass the loss what {maker.label} is given.",
            )


@mistake("broadcast")
def broadcast(forward: Forward) -> Iterator[tuple[Record, str]]:
    """Find N×1 against N, where the N×N result is reduced to one number."""
    for operation in forward.labelled(_PAIRED_LOSSES + _ARITHMETIC):
        if len(operation.operands) < 2:
            continue
        column, row = operation.operands[:2]
        if len(column.tensor.shape) < len(row.tensor.shape):
            column, row = row, column
        shape = row.tensor.shape
        if column.tensor.shape != (*shape, 1) or not shape or shape[-1] == 1:
            continue
        if operation.label in _PAIRED_LOSSES or (
            not _is_meant(forward, column, row) and _ends_in_a_number(forward, operation)
        ):
            yield (
                operation,
                f"{operation.label} broadcasts {format_shape(column.tensor.shape)} against "
                f"{format_shape(shape)}, so each value meets every sample's and not only its own. "
                "Call squeeze(-1) on the first of those.",
            )


def _is_meant(forward: Forward, column: Operand, row: Operand) -> bool:
    """Whether the code asks for all pairs, as `a[:, None] - b` does."""
    maker = forward.trace.operation(column.source)
    if maker and maker.family == "view" and maker.operands[0].tensor.shape == row.tensor.shape:
        return True
    first, second = forward.origin(column), forward.origin(row)
    if first.source == second.source >= len(forward.trace.inputs):
        return True
    return _is_a_table(forward, first) or _is_a_table(forward, second)


def _is_a_table(forward: Forward, operand: Operand) -> bool:
    """Whether a tensor follows from a weight or a range, as frequencies do."""
    while (maker := forward.trace.operation(operand.source)) and maker.operands:
        operand = maker.operands[0]
    if maker is None:
        return operand.resident in forward.trace.weights
    return maker.label in ("arange", "linspace", "logspace")


def _ends_in_a_number(forward: Forward, start: Record) -> bool:
    """Whether arithmetic reduces a result to a scalar, and no other table of pairs joins it."""
    reached, pending = {start.number}, [start]
    for operation in pending:
        for taker in forward.takers.get(operation.number, ()):
            if taker.family in _ON_THE_WAY and taker.outputs and taker.number not in reached:
                reached.add(taker.number)
                pending.append(taker)
    pairs = start.outputs[0].shape
    is_joined = any(
        operand.tensor.shape == pairs and operand.source not in reached
        for operation in pending
        for operand in operation.operands
    )
    return not is_joined and any(not operation.outputs[0].shape for operation in pending)
