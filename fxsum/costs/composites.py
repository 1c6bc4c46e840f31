"""Torch functions that are priced whole, because the operators under them hide what they are."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from fxsum.costs.registry import Price, Prices
from fxsum.shape_prop.record import Record


def _elements(operation: Record) -> int:
    return prod(operation.outputs[0].shape)


def _attention(operation: Record, parts: Price) -> Price:
    """Fused or written out, it costs its products and a softmax."""
    scores = sum(call.output.numel for call in operation.operators if "softmax" in call.name)
    return Price("attention", parts.macs, 2 * parts.macs + 5 * scores) if scores else parts


def _rms_norm(operation: Record, parts: Price) -> Price:
    return Price("normalization", 0, 4 * _elements(operation))


def _dot_products(operation: Record, parts: Price) -> Price:
    """A batch of them runs as a multiplication and a sum, of one operation an element each."""
    return parts if parts.macs else Price("linear", parts.flops // 2, parts.flops)


def _elementwise(operation: Record, parts: Price) -> Price:
    """Dropout in place or by channels is three operators."""
    return Price("elementwise", 0, _elements(operation) if parts.flops else 0)


def _global_pooling(operation: Record, parts: Price) -> Price:
    """Down to one element it runs as a mean."""
    return parts._replace(family="pooling")


def _recurrent_cell(operation: Record, parts: Price) -> Price:
    return parts._replace(family="recurrent")


# Each gets the operation, and the price of the operators.
_RULES: dict[str, Callable[[Record, Price], Price]] = {
    "scaled_dot_product_attention": _attention,
    "rms_norm": _rms_norm,
    **{f"adaptive_avg_pool{rank}d": _global_pooling for rank in (1, 2, 3)},
    **{f"{kind}_cell": _recurrent_cell for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
    "linalg_vecdot": _dot_products,
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), _elementwise),
}


def price_of(operation: Record, prices: Prices) -> Price:
    parts = prices.of_all(operation.operators)
    rule = _RULES.get(operation.function)
    if rule is None or not operation.outputs:
        return parts
    return rule(operation, parts)
