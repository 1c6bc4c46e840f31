"""Reading the values of flags as people type them."""

from __future__ import annotations

import ast
import json
import re
from typing import Any, NamedTuple

from fxsum.errors import FxsumError

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_INPUT = re.compile(r"(?:(?P<name>[^\W\d]\w*)\s*=)?(?P<shape>[^:=]+)(?::\s*(?P<dtype>[\w.]+))?")
_BRACKETED = re.compile(r"(?:torch\.Size)?\(\[(.*)\]\)|\((.*)\)|\[(.*)\]")
_DECIMAL = re.compile(r"[+-]?(?:[0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))(?:[eE][+-]?[0-9]+)?")
_SEPARATOR = re.compile(r"\s*[xX×*,]\s*|\s+")


class Shaped(NamedTuple):
    """A tensor. It becomes a `Spec` later, since reading a dtype takes torch."""

    shape: tuple[int, ...]
    dtype: str | None


class Input(NamedTuple):
    """One argument of `forward`: a keyword argument if it has a name."""

    name: str | None
    value: Shaped | bool | float | None


def input_from(text: str) -> Input:
    """Read "1x3x224x224", "(1, 3, 224, 224)", "mask=8,128:bool" or "use_cache=false"."""
    if match := _INPUT.fullmatch(text.strip()):
        written = match["shape"].strip()
        if written.lower() in _WORDS and not match["dtype"]:
            return Input(match["name"], _WORDS[written.lower()])
        if match["name"] and not match["dtype"] and _DECIMAL.fullmatch(written):
            return Input(match["name"], float(written))
        if bracketed := _BRACKETED.fullmatch(written):
            written = bracketed[bracketed.lastindex or 0].strip()
        sizes = _SEPARATOR.split(written.removesuffix(",").strip()) if written else []
        if (sizes or bracketed) and all(re.fullmatch(r"0*[1-9][0-9]{0,17}", n) for n in sizes):
            return Input(match["name"], Shaped(tuple(map(int, sizes)), match["dtype"]))
    raise FxsumError(
        f"{text!r} is not a shape. Write a size of 1 or more for each dimension, the batch "
        "included, as in 1x3x224x224, 8,128:long or mask=8x128:bool."
    )


def setting_from(text: str) -> tuple[str, Any]:
    """Read "depth=12". The value is json or a Python literal, or else text as it stands."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise FxsumError(f"{text!r} is not KEY=VALUE. Write it like num_classes=10.")
    if value.lower() in _WORDS:
        return key, _WORDS[value.lower()]
    for read in (json.loads, ast.literal_eval):
        try:
            return key, read(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    if value.startswith(("[", "(", "{")):
        raise FxsumError(
            f"The value in {text!r} is neither json nor a Python literal. Close its brackets and "
            f"""quote its words, as in '{key}=["a", "b"]'."""
        )
    return key, value


def chart_from(text: str) -> tuple[str, str]:
    """Read "memory=step.pdf"."""
    chart, _, path = text.partition("=")
    if not (chart.strip() and path.strip()):
        raise FxsumError(f"{text!r} is not CHART=PATH. Write it like memory=step.pdf.")
    return chart.strip().lower(), path.strip()


def whole_number_from(text: str, least: int) -> int:
    """Read "4096", "4,096" or "4k". As for a model's context, k is 1,024."""
    if short := re.fullmatch(r"([0-9]{1,9}) ?([kKM])", text.strip()):
        text = str(int(short[1]) * 1024 ** (2 if short[2] == "M" else 1))
    if not re.fullmatch(r"[0-9]{1,18}|[0-9]{1,3}([,_][0-9]{3}){1,5}", text.strip()):
        raise FxsumError(f"{text!r} is not a whole number. Pass one of {least} or more.")
    number = int(text.replace(",", ""))
    if number < least:
        raise FxsumError(f"{number} is too small. Pass {least} or more.")
    return number


def number_from(text: str) -> float:
    """Read "2.5"."""
    try:
        return float(text)
    except ValueError:
        raise FxsumError(f"{text!r} is not a number. Write it like 0.9 or 2.5.") from None


def seconds_from(text: str) -> float:
    """Read "200ms", "1.5s" or a number of seconds."""
    if not (match := re.fullmatch(r"([0-9]+\.?[0-9]*|\.[0-9]+) ?(ms|s|)", text.strip().lower())):
        raise FxsumError(f"{text!r} is not a time. Write it like 50ms or 2s.")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def ratio_from(text: str) -> float:
    """Read "16:9", "16x9", "16/9" or "1.5"."""
    try:
        width, height = [*map(float, re.split("[:/xX×]", text, maxsplit=1)), 1.0][:2]
        return width / height
    except (ValueError, ZeroDivisionError):
        raise FxsumError(f"{text!r} is no shape of a page. Write it like 3:2 or 1.5.") from None
