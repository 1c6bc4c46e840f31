"""The arguments of an operation that are no tensors, as its operators got them."""

from __future__ import annotations

from collections.abc import Mapping
from math import isfinite
from typing import Any

from fxsum import _torch
from fxsum.dag.records import NO_ARGUMENTS
from fxsum.fake.history import Call
from fxsum.fake.operators import traits_of

# An operation's own shapes say as much, or they only choose a kernel.
_UNTELLING = frozenset(
    "size shape output_size normalized_shape cudnn_enabled non_blocking pin_memory half_to_float "
    "implicit".split()
)
_OTHER_NAMES = {"train": "training"}
_MOST_ITEMS = 8


def _is_plain(value: Any) -> bool:
    return type(value) in (bool, int, str) or (type(value) is float and isfinite(value))


def arguments_of(operators: tuple[Call, ...]) -> Mapping[str, Any]:
    """Name the numbers, words and short lists of them that an operation's operators took.

    Views that only prepare another operator's operands are left out.
    """
    known = [call for call in operators if isinstance(call.op, _torch.OpOverload)]
    found: dict[str, Any] = {}
    for call in [call for call in known if not call.op.is_view] or known:
        for name in traits_of(call.op).parameters:
            value = None if name in _UNTELLING else call.argument(name)
            if isinstance(value, list | tuple):
                is_short = 0 < len(value) <= _MOST_ITEMS and all(map(_is_plain, value))
                value = tuple(value) if is_short else None
            if isinstance(value, tuple) or _is_plain(value):
                found.setdefault(_OTHER_NAMES.get(name, name), value)
    return found or NO_ARGUMENTS
