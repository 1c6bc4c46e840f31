"""The config object of a transformers model, from a file's values and the user's overrides."""

from __future__ import annotations

import copy
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from fxsum._utils.signatures import named_parameters
from fxsum.loaders.libraries import check_keys
from fxsum.loaders.pretrained.flash_attention import is_flash
from fxsum.loaders.request import Request
from fxsum.spec import as_dtype

# Each of these makes the constructor fetch weights or kernels, or ask for a GPU.
_DROPPED = frozenset(
    {
        "attn_implementation",
        "_attn_implementation",
        "_attn_implementation_internal",
        "experts_implementation",
        "_experts_implementation",
        "_experts_implementation_internal",
        "quantization_config",
        "compression_config",
        "use_pretrained_backbone",
        "pretrained",
        "checkpoint_path",
    }
)
_ALWAYS_SETTABLE = (
    "quantization_config",
    "num_labels",
    "attn_implementation",
    "experts_implementation",
    "use_cache",
)


def without_downloads(saved: dict[str, Any]) -> dict[str, Any]:
    return {
        key: without_downloads(value) if isinstance(value, dict) else value
        for key, value in saved.items()
        if key not in _DROPPED or (value == "eager" and "attn" in key)
    }


def config_class_of(saved: dict[str, Any]) -> Any:
    """Return the class that AutoConfig picks, which is not always that of the model type."""
    transformers = import_module("transformers")
    with suppress(Exception), tempfile.TemporaryDirectory() as folder:  # overrides may complete it
        local = {key: value for key, value in saved.items() if key != "auto_map"}
        Path(folder, "config.json").write_text(json.dumps(local))
        return type(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))
    return transformers.CONFIG_MAPPING[saved["model_type"]]


def nested_value(saved: Mapping[str, Any], *keys: str) -> Any:
    """Return the first of some keys that the config sets, or else its text config or another."""
    inner = [saved.get("text_config"), *(saved[key] for key in saved if key.endswith("_config"))]
    tables = [table for table in (saved, *inner) if isinstance(table, Mapping)]
    return next((table[key] for table in tables for key in keys if table.get(key)), None)


def odd_values(saved: Mapping[str, Any], config_class: Any, prefix: str = "") -> Iterator[str]:
    """Describe each value that is of another kind than its default, or is a size of 0 or less."""
    try:
        defaults = config_class()
    except Exception:
        return
    for key, value in saved.items():
        default = vars(defaults).get(getattr(config_class, "attribute_map", {}).get(key, key))
        if isinstance(value, Mapping) and hasattr(default, "to_dict"):
            yield from odd_values(value, type(default), f"{prefix}{key}.")
        elif key in ("dtype", "torch_dtype"):
            if value is not None and not hasattr(import_module("torch"), str(value)):
                yield f"{prefix}{key} is {value!r}"
        elif type(default) is int and default > 0 and "token" not in key:
            if type(value) is not int or value <= 0:
                yield f"{prefix}{key} is {value!r:.40}"
        elif type(default) is str and value != default and "act" in key:
            known = list(import_module("transformers.activations").ACT2CLS)
            if value not in known:
                yield f"{prefix}{key} is {value!r:.40}"


def configured(config_class: Any, saved: dict[str, Any], request: Request) -> Any:
    """Overrides go to the constructor, so that values derived from them follow."""
    values = copy.deepcopy(saved)
    if values.get("model_type") != config_class.model_type and config_class.model_type:
        values.pop("model_type", None)  # AutoConfig has chosen another type
    if request.config:
        try:
            before = config_class(**copy.deepcopy(values))
        except Exception:
            before = None  # the overrides may be what completes it
        for key, value in request.config.items():
            _override(values, before, config_class, key.split("."), value)
    return config_class(**values)


def _override(
    values: dict[str, Any], config: Any, config_class: Any, path: list[str], value: Any
) -> None:
    key, *rest = path
    if (key == "attn_implementation" and is_flash(value)) or (path, value) == (
        ["quantization_config"],
        None,
    ):
        return
    if key in ("dtype", "torch_dtype") and value is not None:
        key, value = "dtype", as_dtype(value)
    aliases = getattr(config_class, "attribute_map", {})
    current = config if isinstance(config, dict) else vars(config) if config is not None else {}
    if hasattr(config_class, "sub_configs"):
        known = {*named_parameters(config_class), *current, *values, *aliases}
        nested = [
            f"{part}.{setting}"
            for part in config_class.sub_configs
            for setting in getattr(current.get(part), "__dict__", ())
        ]
        settable = {name for name in known if name[0] != "_"} - {"kwargs"}
        check_keys([key], {*settable, *nested, *_ALWAYS_SETTABLE}, config_class.__name__)
    key = aliases.get(key, key)
    if rest:
        inner = current.get(key)
        if not isinstance(values.get(key), dict):
            values[key] = inner.to_dict() if hasattr(inner, "to_dict") else dict(inner or {})  # type: ignore[union-attr]
            _forget_derived(values[key], inner)
        _override(values[key], inner, type(inner), rest, value)
        return
    layers = current.get(aliases.get("num_hidden_layers", "num_hidden_layers"))
    if key == aliases.get("num_hidden_layers", "num_hidden_layers") and type(value) is int:
        _resize_layer_lists(values, layers, value)
    for stale in {"num_labels": ("id2label", "label2id"), "dtype": ("torch_dtype",)}.get(key, ()):
        values.pop(stale, None)
    values[key] = value


def _forget_derived(values: dict[str, Any], config: Any) -> None:
    """Leave out a nested config's own defaults, so that those derived from others are redone."""
    if hasattr(config, "to_dict"):
        try:
            defaults = type(config)().to_dict()
        except Exception:
            return
        for key, default in defaults.items():
            if key != "model_type" and values.get(key) == default:
                values.pop(key, None)


def _resize_layer_lists(values: dict[str, Any], old: Any, new: int) -> None:
    """Keep each list that has one entry for each layer as long as the model is deep."""
    for key, entries in values.items():
        if "layer" in key and isinstance(entries, list) and entries and len(entries) == old:
            values[key] = [entries[index % len(entries)] for index in range(new)]
