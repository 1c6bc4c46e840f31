"""Stand-ins for drawn values, which show whether Python does more than print or store them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from fxsum._utils.bytecode import is_formatting
from fxsum._utils.frames import calling_frame

_ARITHMETIC = "add sub mul truediv floordiv mod pow".split()
_LAYOUT = ("shape", "dtype", "ndim", "size", "nbytes")
_USES = "bool eq ne lt le gt ge hash index len iter getitem contains array complex floor ceil trunc"


class Probe:
    """Holds a value, and calls `on_use` if anything but text or another probe is made of it.

    It is no subclass of `float`, whose value native code could read unseen.
    """

    __slots__ = ("_on_use", "_value")

    def __init__(self, value: Any, on_use: Callable[[], None]) -> None:
        self._value, self._on_use = value, on_use

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __format__(self, spec: str) -> str:
        return format(self._value, spec)

    def __repr__(self) -> str:
        return repr(self._value)

    def _derived(self, function: Callable[..., Any], *operands: Any) -> Any:
        plain = [operand._value if type(operand) is Probe else operand for operand in operands]
        if all(type(operand) in (int, float, bool) for operand in plain):
            return Probe(function(*plain), self._on_use)
        self._on_use()
        return function(*plain)

    def _converted(self, kind: type) -> Any:
        if not is_formatting(calling_frame()):
            self._on_use()
        return kind(self._value)

    def __float__(self) -> Any:
        return self._converted(float)

    def __int__(self) -> Any:
        return self._converted(int)

    def __round__(self, *digits: int) -> Any:
        return self._derived(round, self, *digits)

    def __abs__(self) -> Any:
        return self._derived(abs, self)

    def __neg__(self) -> Any:
        return self._derived(operator.neg, self)

    def __getattr__(self, name: str) -> Any:
        if hasattr(self._value, name) and name not in _LAYOUT:
            self._on_use()
        return getattr(self._value, name)


def _add_arithmetic(name: str) -> None:
    function = getattr(operator, name)
    setattr(Probe, f"__{name}__", lambda self, other: self._derived(function, self, other))
    setattr(Probe, f"__r{name}__", lambda self, other: self._derived(function, other, self))


for _name in _ARITHMETIC:
    _add_arithmetic(_name)
for _name in _USES.split():
    setattr(Probe, f"__{_name}__", lambda self, *args, **kwargs: self._on_use())
