"""Which style each of a model's layers gets: by the user's plan, its own, or pairs in its graph."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from fxsum.what_if.parallel.styles import Style, style_of

_PEFTS_PREFIX = "base_model.model."


class Pair(NamedTuple):
    """Layers whose outputs lead to one other layer only, so that all between can stay split."""

    columns: tuple[str, ...]
    row: str
    is_loose: bool = False  # the code between them needs whole tensors after all

    @property
    def owner(self) -> str:
        """The innermost module that holds them all."""
        paths = [name.split(".")[:-1] for name in (*self.columns, self.row)]
        shared = 0
        while all(path[shared:] and path[shared] == paths[0][shared] for path in paths):
            shared += 1
        return ".".join(paths[0][:shared])


def without_numbers(name: str) -> str:
    """Return what the names of a layer in each repeat of a block have in common."""
    return re.sub(r"\d+", "0", name)


def own_plan(module: nn.Module, prefix: str = "") -> dict[str, Any]:
    """Return the plans that the outermost modules declare, by qualified names."""
    plan = getattr(module, "_tp_plan", None) if hasattr(type(module), "_tp_plan") else None
    plan = plan or vars(module).get("_tp_plan")
    if plan:
        return {prefix + pattern: style for pattern, style in plan.items()}
    children = (own_plan(child, f"{prefix}{name}.") for name, child in module.named_children())
    return {pattern: style for plan in children for pattern, style in plan.items()}


class Styles:
    """Looks up the style that a plan gives to a module's or a parameter's name."""

    def __init__(self, plan: Mapping[str, Any]) -> None:
        self._styles = {pattern: style_of(style) for pattern, style in plan.items()}
        self._has_numbers = any(re.search(r"\d", pattern) for pattern in plan)
        self._found: dict[str, Style | None] = {}

    def of(self, name: str) -> Style | None:
        key = name if self._has_numbers else without_numbers(name)
        if key not in self._found:
            names = name, name.removeprefix(_PEFTS_PREFIX)
            matches = (text for text in self._styles if any(fnmatchcase(n, text) for n in names))
            self._found[key] = next(map(self._styles.get, matches), None)
        return self._found[key]
