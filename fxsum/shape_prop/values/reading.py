"""Hands a fake tensor's values to Python: `.item()`, `bool()`, `.tolist()`, a format string."""

from __future__ import annotations

import dis
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy
import torch

from fxsum import _torch
from fxsum._utils.frames import caller_outside_fxsum
from fxsum.errors import FxsumError
from fxsum.fake.tensor import Fake
from fxsum.shape_prop.functions import Function
from fxsum.shape_prop.values.replay import TooLarge, Values

_AS_TEXT = ("format", "repr")


def _only_raises(instructions: list[dis.Instruction], numbers: dict[int, int], start: int) -> bool:
    """Whether every path from an instruction ends in `raise`."""
    pending, seen = [start], set()
    while pending:
        at = pending.pop()
        if at in seen or instructions[at].opname in ("RAISE_VARARGS", "RERAISE"):
            continue
        seen.add(at)
        name, target = instructions[at].opname, instructions[at].argval
        if name.startswith(("RETURN", "YIELD", "FOR_ITER", "SEND")):
            return False
        if "JUMP" in name:
            if numbers[target] <= at:
                return False
            pending.append(numbers[target])
        if "JUMP" not in name or "_IF_" in name:
            pending.append(at + 1)
    return True


@lru_cache(maxsize=1024)
def _passing_answer(code: CodeType, offset: int) -> bool | None:
    """If the test at `offset` guards a `raise`, return the answer that passes it."""
    instructions = list(dis.get_instructions(code))
    numbers = {instruction.offset: number for number, instruction in enumerate(instructions)}
    at = numbers.get(offset)
    while at is not None and instructions[at].opname in ("TO_BOOL", "EXTENDED_ARG"):
        at += 1
    if at is None or not instructions[at].opname.startswith("POP_JUMP"):
        return None
    jumps_on = instructions[at].opname.endswith("TRUE")
    raises_after_jump = _only_raises(instructions, numbers, numbers[instructions[at].argval])
    if raises_after_jump == _only_raises(instructions, numbers, at + 1):
        return None
    return jumps_on != raises_after_jump


def _answer_to_a_check() -> bool | None:
    """If the caller is a check that would raise an error, return the answer that passes it."""
    frame = caller_outside_fxsum()
    if frame is None:
        return None
    if _torch.is_torchs_check(frame):
        return True
    return _passing_answer(frame.f_code, frame.f_lasti)


def read(
    function: Function,
    fake: Fake,
    arguments: tuple[tuple[Any, ...], dict[str, Any]],
    values: Values,
    on_drawn: Callable[[str, object], None],
) -> Any:
    """Give Python a tensor's values. If they were drawn, call `on_drawn` with the answer."""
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
        array = numpy.broadcast_to(zero, layout.shape)
        on_drawn("an array", array)
        return array
    if drawn and layout.numel == 1 and (name == "bool" or layout.dtype is torch.bool):
        answer = _answer_to_a_check() if name in ("bool", "item") else None
        if answer is not None:
            return answer
    with _torch.no_modes():
        # An array shares its tensor's memory, which a later replay reads.
        own = value.clone() if name in ("numpy", "array", "dlpack") else value
        result = function.callable(own, *arguments[0], **arguments[1])
    if drawn and name not in _AS_TEXT:
        asked = {
            "bool": "a condition",
            "tolist": "a list",
            "numpy": "an array",
            "array": "an array",
            "dlpack": "an array",
        }
        on_drawn(asked.get(name, "a number"), result)
    return result
