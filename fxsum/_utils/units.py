"""Counts, byte sizes and shapes as people read and type them."""

import re
from collections.abc import Sequence
from fractions import Fraction

from fxsum.errors import FxsumError

_COUNT_UNITS = ("", "K", "M", "G", "T", "P", "E")
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_COUNT_FACTORS = {unit.lower(): 1000**power for power, unit in enumerate(_COUNT_UNITS)} | {
    "b": 10**9
}
_BYTE_FACTORS = (
    {unit.lower(): 1024**power for power, unit in enumerate(_BYTE_UNITS)}
    | {f"{unit.lower()}b": 1000**power for power, unit in enumerate(_COUNT_UNITS)}
    | {"": 1}
)
_QUANTITY = re.compile(
    r"((?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+)(e[+-]?\d{1,2})?\s*([a-z]*)"
)


def _rounded(number: int, base: int, units: Sequence[str]) -> str:
    value, power = float(abs(number)), 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / base, power + 1
    decimals = 0 if power == 0 or value >= 99.95 else 1 if value >= 9.995 else 2
    return f"{'-' if number < 0 else ''}{value:.{decimals}f} {units[power]}".rstrip()


def format_count(number: int) -> str:
    """Three significant digits, in powers of 1000: "25.6 M"."""
    return _rounded(number, 1000, _COUNT_UNITS)


def format_bytes(number: int) -> str:
    """Three significant digits, in powers of 1024: "97.5 MiB", "2.5 GiB"."""
    digits, unit = _rounded(number, 1024, _BYTE_UNITS).split()
    return f"{digits.rstrip('0').rstrip('.') if '.' in digits else digits} {unit}"


def format_shape(shape: Sequence[int | str]) -> str:
    """Dimensions joined by the multiplication sign, or "scalar"."""
    return "×".join(map(str, shape)) or "scalar"


def _parsed(text: str, factors: dict[str, int], what: str, examples: str) -> int:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if match is None or match[3] not in factors:
        raise FxsumError(f"{text!r} is not {what}. Write it like {examples}.")
    digits = re.sub("[,_]", "", match[1])
    return int(Fraction(digits + (match[2] or "")) * factors[match[3]])


def parse_count(text: str) -> int:
    """Read "30M", "7B" (billions), "5g" or "1e9"."""
    return _parsed(text, _COUNT_FACTORS, "a count", "30M, 7B, 4.1G or 25000000")


def parse_bytes(text: str) -> int:
    """Read "24GiB" (powers of 1024), "24GB" (powers of 1000) or a number of bytes."""
    return _parsed(text, _BYTE_FACTORS, "a size in bytes", "24GiB, 24GB or 512MiB")


def format_seconds(seconds: float) -> str:
    """Three significant digits, from microseconds to seconds: "41.2 ms"."""
    scale, unit = (
        (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    )
    return f"{format_rate(seconds * scale)} {unit}"


def format_rate(number: float) -> str:
    """At least three significant digits, with no unit: "0.512", "47.4", "12,345"."""
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}" if number >= 1e-3 else "0"


def unit_for(column: str, figure: float) -> tuple[float, str]:
    """Return the size and the name of the largest unit that a column's figure reaches."""
    if column.endswith("seconds"):
        return (1, "s") if figure >= 1 else (1e-3, "ms") if figure >= 1e-3 else (1e-6, "µs")
    base, units = (1024, _BYTE_UNITS) if column.endswith("_bytes") else (1000, _COUNT_UNITS)
    power = max(power for power in range(len(units)) if base**power <= max(figure, 1))
    return base**power, units[power]
