"""The registry of cost rules, and the price of a torch call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from fxsum import _torch
from fxsum.dag.kernels import Family
from fxsum.errors import FxsumError
from fxsum.fake.history import Call, triton_name
from fxsum.fake.operators import traits_of


@dataclass(frozen=True, slots=True, init=False)
class Cost:
    """The work of one call. `flops` is all of it, and twice `macs` unless given."""

    macs: int
    flops: int

    def __init__(self, *, macs: int = 0, flops: int | None = None) -> None:
        try:
            products = operator.index(macs)
            work = 2 * products if flops is None else operator.index(flops)
        except TypeError:
            products = work = -1
        if products < 0 or work < 0:
            raise FxsumError(f"Cost takes whole numbers of 0 or more, not {macs=}, {flops=}.")
        object.__setattr__(self, "macs", products)
        object.__setattr__(self, "flops", work)


Rule = Callable[[Call], Cost]
_R = TypeVar("_R", bound=Rule)
_rules: dict[str, tuple[Family, Rule]] = {}
FREE = Cost()

# When a call runs operators of several families, it is shown as the first of them in this list.
_PROMINENCE: tuple[Family, ...] = (
    "attention", "recurrent", "convolution", "linear", "embedding", "normalization", "pooling",
    "collective", "other", "reduction", "elementwise", "movement", "creation", "view",
)  # fmt: skip


def cost(family: Family, names: str) -> Callable[[_R], _R]:
    """Register a rule for the operators in `names`. Those with no namespace are ATen's."""

    def register(rule: _R) -> _R:
        for name in names.split():
            _rules[name if "::" in name else f"aten::{name}"] = family, rule
        return rule

    return register


def register_cost(op: object) -> Callable[[_R], _R]:
    """Teach fxsum an operator's cost, by decorating a function from a `Call` to a `Cost`.

    `op` is the result of `torch.library.custom_op`, an operator in `torch.ops`, a Triton kernel, or
    a name such as "mylib::blur". The rule replaces any earlier one, for all overloads.
    """
    name = op if isinstance(op, str) else _torch.operator_name(op) or triton_name(op)
    if name is None or "::" not in name:
        raise FxsumError(
            f"{op!r} is not an operator. Pass the result of torch.library.custom_op, one from "
            'torch.ops, a Triton kernel, or a name such as "mylib::blur". Python functions need '
            "no rule: the operators that they call are counted."
        )
    name = name.partition(".")[0]
    return cost(_rules[name][0] if name in _rules else "other", name)


def _free(call: Call) -> Cost:
    return FREE


def each_output(call: Call) -> Cost:
    """One operation for each output element, whichever function it is."""
    return Cost(flops=call.output.numel) if call.outputs else FREE


def _rule_for(call: Call) -> tuple[Family, Rule] | None:
    found = _rules.get(call.name) or _rules.get(call.name.removesuffix("_"))
    if found is not None:
        return found
    if not isinstance(call.op, _torch.OpOverload):
        return None
    traits = traits_of(call.op)
    if traits.is_view:
        return "view", _free
    if traits.is_elementwise and call.name.startswith("aten::"):
        return "elementwise", each_output
    return None


def _apply(rule: Rule, call: Call) -> Cost:
    try:
        result = rule(call)
    except Exception as error:
        raise FxsumError(f"The cost rule for {call.name} failed: {error!r}") from error
    if not isinstance(result, Cost):
        raise FxsumError(
            f"The cost rule for {call.name} returned {result!r}. Return fxsum.Cost(macs=...)."
        )
    return result


class Price(NamedTuple):
    family: Family
    macs: int
    flops: int
    uncounted: tuple[str, ...] = ()


class Prices:
    """Prices calls, each distinct one once. It lives as long as one analysis."""

    def __init__(self) -> None:
        self._known: dict[Call | tuple[Call, ...], Price] = {}

    def macs_of(self, call: Call) -> int:
        return self.of_operator(call).macs

    def of_operator(self, call: Call) -> Price:
        price = self._known.get(call)
        if price is None:
            found = _rule_for(call)
            if found is None:
                price = Price("other", 0, 0, (call.name,))
            else:
                work = _apply(found[1], call)
                price = Price(found[0], work.macs, work.flops)
            self._known[call] = price
        return price

    def of_all(self, calls: tuple[Call, ...]) -> Price:
        if len(calls) == 1:
            return self.of_operator(calls[0])
        price = self._known.get(calls)
        if price is None:
            prices = [self.of_operator(call) for call in calls]
            price = self._known[calls] = Price(
                min([price.family for price in prices], key=_PROMINENCE.index, default="view"),
                sum([price.macs for price in prices]),
                sum([price.flops for price in prices]),
                tuple([name for price in prices for name in price.uncounted]),
            )
        return price
