"""Recognising whole numbers and shapes."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from fxsum.errors import bad_option


def is_whole(value: object) -> bool:
    """Whether it is an integer of Python's or NumPy's, and no bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def whole_number(option: str, value: Any, least: int = 1) -> int:
    """Return an option's value as an int, or raise an error that names the option."""
    if not is_whole(value) or value < least:
        raise bad_option(option, value, "is no count", f"a whole number of {least} or more")
    return int(value)


def is_shape(value: object) -> bool:
    """Whether a positional input is meant as a shape. `Spec` refuses a None in one."""
    if type(value).__name__ == "Size":
        return isinstance(value, tuple)
    sizes = [size for size in value if size is not None] if type(value) is tuple else []
    return bool(sizes) and all(map(is_whole, sizes))
