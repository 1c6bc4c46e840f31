"""Dropout that `eval()` does not turn off."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from fxsum.checks.mistakes.registry import Forward, mistake
from fxsum.shape_prop.record import Record, record_of

_DRAWS = ("aten::native_dropout", "aten::bernoulli_")
_DROPOUT_LAYER = nn.Dropout.__mro__[1]
_DROPOUT_P = 4  # its position among the arguments of scaled_dot_product_attention


@mistake("dropout-in-eval")
def dropout_in_eval(forward: Forward) -> Iterator[tuple[Record, str]]:
    """Find dropout that draws in eval mode. A layer that the model keeps training is meant to."""
    if forward.is_training:
        return
    trace = forward.trace
    for operation in forward.labelled(label for label in forward.by_label if "dropout" in label):
        is_layer = issubclass(trace.classes[operation.module], _DROPOUT_LAYER)
        if not is_layer and any(call.name in _DRAWS for call in operation.operators):
            yield (
                operation,
                "dropout is active in eval mode, so the output is random. Pass "
                "training=self.training, or use an nn.Dropout that is made in __init__.",
            )
    for operation in forward.labelled(["attention"]):
        if operation.function == "scaled_dot_product_attention" and (rate := _rate(operation)):
            yield (
                operation,
                f"attention drops {rate:.0%} of its weights in eval mode, so the output is random. "
                f"Pass dropout_p={rate:g} if self.training else 0.0.",
            )


def _rate(attention: Record) -> float:
    """Return an attention's `dropout_p`. Only its fx node has that, as no cost depends on it."""
    query = attention.operands[0].node
    for node in query.users if query else ():
        if record_of(node) is attention:
            rate = node.kwargs.get("dropout_p", (*node.args[_DROPOUT_P:], 0.0)[0])
            return rate if isinstance(rate, float) else 0.0
    return 0.0
