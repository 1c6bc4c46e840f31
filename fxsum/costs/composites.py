"""Torch functions that are priced whole, because the operators under them hide what they are."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from fxsum.costs.registry import Price, Prices
from fxsum.shape_prop.record import Record


def _rms_norm(elements: int, parts: Price) -> Price:
    return Price("normalization", 0, 4 * elements)


def _dot_products(elements: int, parts: Price) -> Price:
    """A batch of them runs as a multiplication and a sum, of one operation an element each."""
    return parts if parts.macs else Price("linear", parts.flops // 2, parts.flops)


def _elementwise(elements: int, parts: Price) -> Price:
    """Dropout is three operators on the CPU and one on a GPU."""
    return Price("elementwise", 0, elements if parts.flops else 0)


def _global_pooling(elements: int, parts: Price) -> Price:
    """Down to one element it runs as a mean."""
    return parts._replace(family="pooling")


def _recurrent_cell(elements: int, parts: Price) -> Price:
    return parts._replace(family="recurrent")


# Each gets the number of output elements, and the price of the operators.
_RULES: dict[str, Callable[[int, Price], Price]] = {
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
    return rule(prod(operation.outputs[0].shape), parts)
