"""Hands a fake tensor's values to Python: `.item()`, `bool()`, `.tolist()`, a format string."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy
import torch

from fxsum import _torch
from fxsum._utils.bytecode import may_be_caught, passing_answer
from fxsum._utils.frames import caller_outside_fxsum
from fxsum.errors import FxsumError
from fxsum.fake.tensor import Fake
from fxsum.shape_prop.functions import Function
from fxsum.shape_prop.values.replay import TooLarge, Values
from fxsum.shape_prop.values.shared_arrays import SharedArrays

AS_ARRAY = ("numpy", "array", "dlpack")
_AS_TEXT = ("format", "repr")


def _answer_to_a_check(on_drawn: Callable[[str, Any], Any]) -> bool | None:
    """If the caller is a check that would raise an error, return the answer that passes it."""
    frame = caller_outside_fxsum()
    if frame is None:
        return None
    answer = _torch.is_torchs_check(frame) or passing_answer(frame.f_code, frame.f_lasti)
    if answer is not None and may_be_caught(frame):
        on_drawn("bool", answer)
    return answer


def read(
    function: Function,
    fake: Fake,
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    values: Values,
    shared: SharedArrays,
    on_drawn: Callable[[str, Any], Any],
) -> Any:
    """Give Python a tensor's values.

    If they were drawn, `on_drawn` gets the function's name and the answer, and returns the answer.
    """
    name, layout = function.name, fake.fx_layout
    try:
        value, drawn = values.of(fake)
    except TooLarge as error:
        if name in _AS_TEXT:
            return f"<tensor {layout}>"
        if name not in ("numpy", "array"):
            raise FxsumError(f"{name} {error}") from None
        with _torch.no_modes():
            zero = torch.zeros((), dtype=layout.dtype).numpy()
        return on_drawn(name, numpy.broadcast_to(zero, layout.shape))
    if drawn and layout.numel == 1 and (name == "bool" or layout.dtype is torch.bool):
        answer = _answer_to_a_check(on_drawn) if name in ("bool", "item") else None
        if answer is not None:
            return answer
    with _torch.no_modes():
        own = shared.lend(fake, value) if name in AS_ARRAY else value
        if name in AS_ARRAY and fake.requires_grad and torch.is_grad_enabled():
            own = own.detach().requires_grad_()  # which torch refuses to hand to NumPy
        result = function.callable(own, *arguments[0], **arguments[1])
    return on_drawn(name, result) if drawn and name not in _AS_TEXT else result
