"""Brings the json of a saved report from an earlier format version to the current one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fxsum.dag.kernels import collective_kind
from fxsum.plans.options import OPTIONS

_CONTAINERS = {"Sequential": "chain", "ModuleList": "list", "ModuleDict": "list"}


def _from_version_1(data: dict[str, Any]) -> dict[str, Any]:
    """Leave empty what version 1 did not measure."""
    untimed = {"kernels": [], "backward_kernels": [], "moved_bytes": 0, "seconds": 0.0, "bound": ""}
    unplaced = {"weights": [], "function": "", "source": ""}
    return data | {
        "version": 2,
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


def _detail_of_2(kernel: dict[str, Any]) -> dict[str, Any]:
    """Name the sizes that version 2 kept in a kernel's `shape` and `window`."""
    family, shape, window = kernel["family"], kernel["shape"], kernel["window"]
    if not shape:
        return {}
    if family == "collective":
        devices, reach, overlaps, *once = shape
        kind, nbytes = collective_kind(str(kernel["name"])), kernel["read_bytes"]
        flags = {"overlaps": bool(overlaps), "is_once": any(once)}
        return {
            family: {"kind": kind, "nbytes": nbytes, "devices": devices, "reach": reach} | flags
        }
    if family == "normalization":
        return {"rows": dict(zip(("rows", "length"), shape, strict=True))}
    count, rows, columns, inner = shape
    if family == "convolution":
        channels = {"out_channels": columns, "in_channels": inner // max(window, 1)}
        sizes = {"groups": count, "positions": rows, "window": window} | channels
        return {family: sizes | {"compute_format": "tf32"}}
    if family == "attention":  # its heads were counted with its batch, and its mask was not kept
        share = min(kernel["macs"] / max(2 * count * rows * columns * inner, 1), 1)
        sizes = {"batch": count, "heads": 1, "kv_heads": 1, "queries": rows, "keys": columns}
        sizes |= {"key_width": inner, "value_width": inner}
        return {family: sizes | {"is_causal": share < 1, "computed_share": share}}
    sizes = {"rows": rows, "columns": columns, "inner": inner}
    if family == "recurrent":
        return {"recurrence": sizes | {"steps": window, "compute_format": "tf32"}}
    sizes |= {"matrices": count, "is_grouped": "grouped_mm" in kernel["name"]}
    format = kernel["weight_format"]
    formats = {"weight_format": format, "compute_format": "fp8" if format == "fp8" else ""}
    return {"product": sizes | formats}


def _from_version_2(data: dict[str, Any]) -> dict[str, Any]:
    """Name the optimizer that was measured, and leave empty what was not kept then."""
    settings = {name: option.default for name, option in OPTIONS.items()} | data["settings"]
    if settings["optimizer"] in ("adam", "adamw"):
        settings["optimizer"] += "-fused"
    kernels = [kernel | _detail_of_2(kernel) for kernel in data["kernels"]]
    modules = [each | {"container": _CONTAINERS.get(each["type"], "")} for each in data["modules"]]
    unknown: dict[str, Any] = {"split": "", "experts": [], "arguments": [], "events": None}
    unknown["stages"] = []
    changed = {"version": 3, "settings": settings, "kernels": kernels, "modules": modules}
    changed["training"] = data["training"] and {"recomputed_macs": None} | data["training"]
    later: dict[str, Any] = dict.fromkeys(("mfu", "bubble", "causes", "reserved_bytes"))
    later["expandable_segments"] = False
    changed["estimate"] = data["estimate"] and later | data["estimate"]
    return data | unknown | changed


# From each version to the next.
_STEPS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {
    1: _from_version_1,
    2: _from_version_2,
}


def migrated(data: dict[str, Any]) -> dict[str, Any]:
    while data["version"] in _STEPS:
        data = _STEPS[data["version"]](data)
    return data
