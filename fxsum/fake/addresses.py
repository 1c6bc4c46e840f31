"""What `data_ptr()` gives for a tensor that has no memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from fxsum.errors import FxsumError


@dataclass(frozen=True, order=True, slots=True, repr=False)
class Address:
    """It compares, hashes and moves as a real address would, and is no number.

    A number would reach native code, which would kill the process by reading from it.
    """

    storage: int
    offset: int  # in bytes; every storage starts aligned

    def __add__(self, nbytes: int) -> Address:
        return Address(self.storage, self.offset + nbytes)

    __radd__ = __add__

    def __sub__(self, other: Address | int) -> Any:
        if not isinstance(other, Address):
            return self + -other
        return (self.storage - other.storage) * 2**48 + self.offset - other.offset

    def __mod__(self, alignment: int) -> int:
        return self.offset % alignment

    def __and__(self, mask: int) -> int:
        return self.offset & mask

    def __index__(self) -> NoReturn:
        raise FxsumError(
            "data_ptr() gives no real address in a trace, so native code cannot be given one. Wrap "
            "that kernel with torch.library.custom_op and register_fake."
        )

    _as_parameter_ = property(__index__)  # what ctypes asks for

    def __repr__(self) -> str:
        return f"<data_ptr() of a fake tensor, no real address: {self.storage:x}+{self.offset}>"
