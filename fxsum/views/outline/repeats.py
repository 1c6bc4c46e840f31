"""Finding and naming the stretches of a sequence that repeat."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

# Bounds the work at each position, which keeps the search linear.
_PERIODS_TRIED = 32
_NUMBER = re.compile(r"(\d{1,100})")  # `int` refuses thousands of digits


def repeats(
    keys: Sequence[int], least: Callable[[int, int], int]
) -> Iterator[tuple[int, int, int]]:
    """Split `keys` into (start, period, count). A key that does not repeat is (start, 1, 1).

    `least(start, period)` is the lowest count that makes such a repeat worth reporting.
    """
    size = len(keys)
    next_alike = [size] * size
    seen: dict[int, int] = {}
    for position in reversed(range(size)):
        next_alike[position] = seen.get(keys[position], size)
        seen[keys[position]] = position
    start = 0
    while start < size:
        best_period = best_count = 1
        again = next_alike[start]
        for _ in range(_PERIODS_TRIED):
            period = again - start
            if again + period > size or start + best_period * best_count == size:
                break
            count = _count(keys, start, period)
            if count > 1 and period * count > best_period * best_count:  # noqa: SIM102
                if count >= least(start, period):
                    best_period, best_count = period, count
            again = next_alike[again]
        yield start, best_period, best_count
        start += best_period * best_count


def _count(keys: Sequence[int], start: int, period: int) -> int:
    position = start + period
    while position < len(keys) and keys[position] == keys[position - period]:
        position += 1
    return (position - start) // period


@lru_cache(maxsize=1024)
def stem(label: str) -> str:
    """Replace a label's numbers with "#", so that "layers.0" and "layers.1" compare equal."""
    return _NUMBER.sub("#", label)


def range_label(labels: Sequence[str]) -> str:
    """Join labels as "layers.0-79", or as "first … last" if they do not count up by one."""
    distinct = list(dict.fromkeys(labels))
    if len(distinct) == 1:
        return distinct[0]
    first, last = _NUMBER.split(distinct[0]), _NUMBER.split(distinct[-1])
    differing = [at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b]
    if len(first) == len(last) and len(differing) == 1 and differing[0] % 2:
        at = differing[0]
        counts_up = int(last[at]) - int(first[at]) == len(distinct) - 1
        joint = "-" if counts_up else "," if len(distinct) == 2 else "…"
        return "".join([*first[:at], first[at], joint, last[at], *first[at + 1 :]])
    return f"{distinct[0]} … {distinct[-1]}"
