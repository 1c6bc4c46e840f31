"""What each input of a model is for, as its name and dtype say."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Literal

Role = Literal["tokens", "mask", "labels", "positions", "cache", "data"]

# Under these names, models take and return a key-value cache or a recurrent state.
_CACHE = re.compile(r"(?<![a-z])((kv)?caches?|past|presents?|kvs?|mems|states?)(?![a-z])")
# Models of time series call their data the past.
_NO_CACHE = re.compile(r"(hidden|encoder)_states?|^past_(values|time_features|observed|target)")
_POSITIONS = re.compile(r"(^|_)pos(ition)?s?(_ids)?$")
_LABELS = re.compile(r"(^|_)(labels?|targets?|(start|end)_positions)$")


@lru_cache(maxsize=4096)
def is_cache_path(path: str) -> bool:
    return bool(_CACHE.search(_NO_CACHE.sub("", path.lower())))


def is_mask(name: str) -> bool:
    return "mask" in name


def is_decoders(name: str) -> bool:
    """Whether an input goes to the decoder of an encoder-decoder model."""
    return name.startswith("decoder_")


def role_of(path: str, dtype: str) -> Role:
    """Return the role of an input tensor, such as the one at "past_key_values.layers.0.keys"."""
    argument = path.partition(".")[0]
    if is_mask(path):
        return "mask"
    if _LABELS.search(argument):
        return "labels"
    if _POSITIONS.search(argument):
        return "positions"
    if is_cache_path(argument):
        return "cache"
    return "tokens" if dtype in ("int64", "int32") else "data"
