"""What a call of `build` asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxsum._utils.numbers import whole_number
from fxsum.errors import FxsumError, either

_FLAGS = {
    "config={...}": "--set KEY=VALUE",
    "unpickle=True": "--unpickle",
    "trust_remote_code=True": "--trust-remote-code",
    "args=": "-i",
    "infer_inputs=False": "--no-inputs",
}


def typed(keyword: str, flag: str = "") -> str:
    """Name an option of `build` in a message. In Python its flag follows the keyword."""
    flag = flag or _FLAGS[keyword]
    return either(f"{keyword} ({flag})", flag)


@dataclass
class Request:
    """The arguments of `build`, checked, and what the loaders found to add to them."""

    name: str
    batch: int | None
    seq: int | None
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    infer_inputs: bool
    config: Mapping[str, Any]
    trust_remote_code: bool
    unpickle: bool
    # The args and kwargs that the model's source states, at the batch size that was asked for.
    example: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    uses_seq: bool = False
    # The head that an adapter or a wrapper needs, as "FOR_CAUSAL_LM"; "" for none.
    task: str | None = None
    architecture: str | None = None  # or the very class that it needs
    # Ways in which the model differs from what its name suggests; `build` warns of each.
    cautions: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for option, size in (("batch", self.batch), ("seq", self.seq)):
            if size is not None:
                setattr(self, option, whole_number(option, size))
        if not isinstance(self.args, tuple | list):
            raise FxsumError("args must be a tuple with one item for each argument, as in (x,).")
        for option, mapping in (("kwargs", self.kwargs), ("config", self.config)):
            if not isinstance(mapping, Mapping) or not all(isinstance(key, str) for key in mapping):
                raise FxsumError(f"{option} must be a dict from names to values.")

    def refuse_config(self, reason: str) -> None:
        """Fail if there are overrides, where nothing could take them."""
        if self.config:
            raise FxsumError(f"{self.name} {reason}, so {', '.join(self.config)} cannot be set.")
