"""Brings the json of a saved report from an earlier format version to the current one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fxsum.options import OPTIONS

_SETTINGS_OF_1 = ("mode", "dtype", "autocast", "optimizer", "devices", "sharding", "context")


def _from_version_1(data: dict[str, Any]) -> dict[str, Any]:
    """Give later options their defaults, and leave empty what was not measured then."""
    later = {name: option.default for name, option in OPTIONS.items() if name not in _SETTINGS_OF_1}
    untimed = {"kernels": [], "backward_kernels": [], "moved_bytes": 0, "seconds": 0.0, "bound": ""}
    unplaced = {"weights": [], "function": "", "source": ""}
    return data | {
        "version": 2,
        "settings": later | data["settings"],
        "training": data["training"] and {"peak": None, "loss": ""} | data["training"],
        "profile": [],
        "generation": None,
        "estimate": None,
        "steps": [],
        "update": [],
        "kernels": [],
        "nodes": [untimed | unplaced | node for node in data["nodes"]],
        "modules": [{"arguments": ""} | module for module in data["modules"]],
        "calls": [{"source": ""} | call for call in data["calls"]],
    }


def _from_version_2(data: dict[str, Any]) -> dict[str, Any]:
    """Name the optimizer that was measured, and leave empty what was not kept then."""
    settings = {"framework": "torch"} | data["settings"]
    if settings["optimizer"] in ("adam", "adamw"):
        settings["optimizer"] += "-fused"
    return data | {"version": 3, "settings": settings, "split": ""}


# From each version to the next.
_STEPS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {
    1: _from_version_1,
    2: _from_version_2,
}


def migrated(data: dict[str, Any]) -> dict[str, Any]:
    while data["version"] in _STEPS:
        data = _STEPS[data["version"]](data)
    return data
