"""What the code of a running frame is about to do with a value that it has asked for."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

from fxsum._utils.frames import models_frames

_FILLERS = ("TO_BOOL", "EXTENDED_ARG", "PRECALL", "CACHE")


class _Code:
    """The instructions of one function."""

    def __init__(self, code: CodeType) -> None:
        listing = dis.Bytecode(code)
        self.steps = list(listing)
        self.numbers = {step.offset: number for number, step in enumerate(self.steps)}
        # The ranges of offsets that each handler covers. Python 3.10 has instructions for them.
        self._handled = [entry[:3] for entry in getattr(listing, "exception_entries", ())]
        setups = (step for step in reversed(self.steps) if step.opname.startswith("SETUP_"))
        self._handled += [
            (step.offset + 1, step.argval, step.argval) for step in setups if step.arg
        ]

    def onward(self, offset: int) -> Iterator[dis.Instruction]:
        """Yield the instructions from the one that is running at `offset`."""
        running = max(number for start, number in self.numbers.items() if start <= offset)
        return (step for step in self.steps[running:] if step.opname not in _FILLERS)

    def only_raises(self, offset: int) -> bool:
        """Whether every path from an instruction ends in `raise`."""
        pending, seen = [self.numbers[offset]], set()
        while pending:
            at = pending.pop()
            name, target = self.steps[at].opname, self.steps[at].argval
            if at in seen or name in ("RAISE_VARARGS", "RERAISE"):
                continue
            seen.add(at)
            if name.startswith(("RETURN", "YIELD", "FOR_ITER", "SEND")):
                return False
            if "JUMP" in name:
                if self.numbers[target] <= at:
                    return False
                pending.append(self.numbers[target])
            if "JUMP" not in name or "_IF_" in name:
                pending.append(at + 1)
        return True

    def handlers(self, offset: int) -> Iterator[int]:
        """Yield the offsets of the handlers that an error at `offset` reaches, the inner first."""
        for _ in self._handled:
            found = next((to for start, end, to in self._handled if start <= offset < end), None)
            if found is None:
                return
            yield (offset := found)

    def is_with(self, handler: int) -> bool:
        first = self.numbers[handler]
        return any(step.opname == "WITH_EXCEPT_START" for step in self.steps[first : first + 2])


_code = lru_cache(maxsize=256)(_Code)


@lru_cache(maxsize=1024)
def passing_answer(code: CodeType, offset: int) -> bool | None:
    """If the test at `offset` guards a `raise`, return the answer that passes it."""
    listing = _code(code)
    steps = listing.onward(offset)
    jump = next(steps)
    if not jump.opname.startswith("POP_JUMP"):
        return None
    raises_after_jump = listing.only_raises(jump.argval)
    if raises_after_jump == listing.only_raises(next(steps).offset):
        return None
    return jump.opname.endswith("TRUE") != raises_after_jump


@lru_cache(maxsize=1024)
def _catches(code: CodeType, offset: int) -> bool:
    listing = _code(code)
    return any(
        "suppress" in code.co_names if listing.is_with(start) else not listing.only_raises(start)
        for start in listing.handlers(offset)
    )


def may_be_caught(frame: FrameType | None) -> bool:
    """Whether the model's code could go on after an error that is raised in `frame` now."""
    return any(_catches(each.f_code, each.f_lasti) for each in models_frames(frame))


def is_formatting(frame: FrameType) -> bool:
    """Whether the value that a frame is converting to a number goes straight into text."""
    running, *following = _code(frame.f_code).onward(frame.f_lasti)
    if running.opname == "BINARY_MODULO" or running.argrepr == "%":
        return True
    names = [step.opname for step in following[:2]]
    if names[:1] == ["LOAD_CONST"]:  # the format's own settings
        names = names[1:]
    if names[:1] and names[0].startswith("FORMAT_"):
        return True
    is_last_argument = names[1:] == ["POP_TOP"] and names[0].startswith("CALL")
    return is_last_argument and _statement_start(frame.f_code, running) == "print"


def _statement_start(code: CodeType, step: dis.Instruction) -> object:
    """Return the name that is loaded first on an instruction's line."""
    listing = _code(code)
    earlier = reversed(listing.steps[: listing.numbers[step.offset] + 1])
    return next((each.argval for each in earlier if each.starts_line), None)
