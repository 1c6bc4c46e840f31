"""Shortening the names of types by whole words, for a narrow column."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import takewhile

from fxsum.views.text.grid import width_of

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_LEAST_SHARING = 3


def _shared_prefixes(types: Iterable[str]) -> list[str]:
    """Return the leading words that several types have in common, such as "DeepseekV3"."""
    families: dict[str, list[list[str]]] = {}
    for words in map(_WORD_START.split, dict.fromkeys(types)):
        if words[1:]:
            families.setdefault(words[0], []).append(words[:-1])
    prefixes = []
    for family in families.values():
        if len(family) >= _LEAST_SHARING:
            common = takewhile(lambda words: len(set(words)) == 1, zip(*family, strict=False))
            prefixes.append("".join(words[0] for words in common))
    return prefixes


def _last_words(cell: str, width: int) -> str:
    """Drop a type's leading words until it fits. The last word says what kind of layer it is."""
    if cell.startswith("("):  # a remark, such as "(with pos_embedding)"
        return cell if width_of(cell) <= width else f"{cell[: width - 2]}…)"
    words = _WORD_START.split(cell)
    while width_of(cell) > width and words[1:]:
        words = words[1:]
        cell = "…" + "".join(words)
    return cell


def shortened(cells: list[str], width: int, types: Iterable[str]) -> list[str]:
    """Fit a column's cells to a width. The prefixes that a model's `types` share go first."""
    if max(map(width_of, cells)) <= width:
        return cells
    for prefix in _shared_prefixes(types):
        start = re.compile(f"^{re.escape(prefix)}(?=[A-Z])")
        cells = [start.sub("…", cell) for cell in cells]
    return [_last_words(cell, width) for cell in cells]
