"""Fewer rows for the functions between a module's layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from fxsum.dag.records import Node
from fxsum.views.outline.parts import Part, bundle_of

_LEAST_BUNDLED = 3


def function_of(nodes: Sequence[Node], parts: Sequence[Part]) -> str:
    """Name the user's function that ran most of some operations; "" if `forward` itself did."""
    numbers = [number for part in parts for piece in part.pieces() for number in piece.span]
    names = Counter(nodes[number]["function"] for number in numbers)
    return next((name for name, uses in names.items() if 2 * uses > len(numbers)), "")


def _does_nothing(part: Part) -> bool:
    is_identity = all(piece.type == "Identity" and not piece.span for piece in part.pieces())
    return part.is_functional or is_identity


def _bundled(parts: list[Part]) -> list[Part]:
    return [bundle_of(parts)] if len(parts) >= _LEAST_BUNDLED else parts


def tidied(nodes: Sequence[Node], steps: Sequence[Part]) -> list[Part]:
    """Drop identities and operations that cost nothing, and bundle minor functions."""
    shown = [step for step in steps if any(step.figures) or not _does_nothing(step)] or steps
    parts: list[Part] = []
    for is_minor, group in groupby(shown, lambda step: step.is_minor):
        stretch = list(group)
        if not is_minor or len(stretch) < _LEAST_BUNDLED:
            parts += stretch
            continue
        rest: list[Part] = []
        for function, alike in groupby(stretch, lambda step: function_of(nodes, [step])):
            own = list(alike)
            if function and len(own) >= _LEAST_BUNDLED:
                parts += [*_bundled(rest), bundle_of(own, function)]
                rest = []
            else:
                rest += own
        parts += _bundled(rest)
    return parts
