"""Reading sizes from a config of transformers, whichever tower holds them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

_TOWERS = {
    "text": ("text", "language", "llm", "decoder"),
    "image": ("vision", "visual", "image", "vit", "video", "backbone", "encoder"),
    "audio": ("audio", "speech", "acoustic", "codec", "encoder"),
}


def _nested(config: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(config).items():
        if hasattr(type(value), "model_type"):
            yield name, value


def _towers(config: Any, kind: str) -> Iterator[Any]:
    """The configs that may describe one kind of input, the most specific first."""
    nested = dict(_nested(config))
    foreign = {word for words in _TOWERS.values() for word in words} - {*_TOWERS[kind], "encoder"}
    own = [name for word in _TOWERS[kind] for name in nested if word in name]
    rest = [name for name in nested if not any(word in name for word in foreign)]
    # A backbone or an inner decoder has sizes of its own, and those of the whole model come first.
    first = [name for name in own if name in rest and not re.search("backbone|_decoder", name)]
    for name in dict.fromkeys(first):
        yield from _towers(nested[name], kind)
    yield config
    for name in dict.fromkeys([*own, *rest]):
        if name not in first:
            yield from _towers(nested[name], kind)


class Settings:
    """The settings that bear on one kind of input: "text", "image" or "audio"."""

    def __init__(self, config: Any, kind: str) -> None:
        self._configs = list(_towers(config, kind))

    def get(self, *names: str) -> Any:
        """The value of the first name that is set anywhere, or None."""
        for name in names:
            for config in self._configs:
                try:
                    value = getattr(config, name, None)
                except Exception:  # a property may refuse, as XLNet's length does
                    continue
                if value is not None:
                    return value
        return None

    def size(self, *names: str, default: int = 0) -> int:
        """A positive whole number; of a list, the first."""
        for name in names:
            value = self.get(name)
            value = value[0] if isinstance(value, list | tuple) and value else value
            if type(value) is int and value > 0:
                return value
        return default
