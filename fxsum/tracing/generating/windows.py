"""Finds the window that a returned cache is limited to, which a short input does not show."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from fxsum._utils.objects import attributes_of, is_plain_object

_LIMIT = re.compile(r"window|chunk_size")


def _limits(holder: Any) -> dict[str, int]:
    attributes = attributes_of(holder) if is_plain_object(holder) else {}
    sizes = ((name, value) for name, value in attributes.items() if type(value) is int)
    return {name: size for name, size in sizes if size > 0 and _LIMIT.search(name)}


def _holder_of(result: Any, path: str) -> Any:
    """Return the object that holds the tensor at a path, or None if the path cannot be followed."""
    for key in path.split(".")[:-1]:
        is_item = isinstance(result, list | tuple) and key.isdigit()
        result = result[int(key)] if is_item else getattr(result, key, None)
    return result


def limit_of(result: Any, path: str, modules: Iterable[nn.Module]) -> dict[str, int]:
    """Return {"window": n} or {"chunk": n} for a cached tensor whose holder states such a size."""
    size = next(iter(_limits(_holder_of(result, path)).values()), None)
    if size is None:
        return {}
    # transformers holds a chunk as it does a window, and only its config tells them apart.
    configs = (vars(module)["config"] for module in modules if "config" in vars(module))
    config = next(configs, None)
    chunk = getattr(getattr(config, "text_config", config), "attention_chunk_size", None)
    return {"chunk" if chunk == size else "window": size}
