"""Models of transformers, from a model type or a config."""

from __future__ import annotations

import copy
import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from fxsum._utils.signatures import named_parameters
from fxsum.errors import FxsumError, did_you_mean
from fxsum.loaders.libraries import check_keys, construct, failing_as, require, unprinted
from fxsum.loaders.repository import Repository
from fxsum.loaders.request import SET_CONFIG, TRUST_REMOTE_CODE, Request
from fxsum.spec import as_dtype

# A config that names no class gets the head that people run the model with.
_TEXT_TO_TEXT = ("FOR_SEQ_TO_SEQ_CAUSAL_LM", "FOR_SPEECH_SEQ_2_SEQ")
_GENERATIVE = ("FOR_IMAGE_TEXT_TO_TEXT", "FOR_MULTIMODAL_LM", *_TEXT_TO_TEXT, "FOR_CAUSAL_LM")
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
        "use_pretrained_backbone",
        "pretrained",
        "checkpoint_path",
    }
)
_ALWAYS_SETTABLE = ("num_labels", "attn_implementation", "experts_implementation", "use_cache")


def transformers_model(name: str, request: Request) -> Any:
    """`name` is a model type, as "llama", or a class, as "BertForMaskedLM"."""
    transformers = require("transformers", request.name)
    types = {_plain(kind): kind for kind in _model_types()}
    classes = [member for member in dir(transformers) if member[0].isupper()]
    cls: Any = None
    with failing_as(f"{request.name} cannot be imported"):
        if name in _model_types() or _plain(name) in types:
            model_type = name if name in _model_types() else types[_plain(name)]
            config_class = transformers.CONFIG_MAPPING[model_type]
        elif name in classes and _is_model(cls := getattr(transformers, name)):
            config_class = cls.config_class
        else:
            raise FxsumError(
                f"transformers {transformers.__version__} has no model type or model class "
                f"{name!r}."
                + (f" For a repository, write hf:{name}." if "/" in name else "")
                + did_you_mean(name, [*_model_types(), *_auto_classes()])
            )
    advice = (
        "The default config may be incomplete: name a repository that has this model as "
        "hf:owner/name, or set what is missing with " + SET_CONFIG + "."
    )
    with failing_as(f"The config of {request.name} cannot be made", advice):
        config = _configured(config_class, {}, request)
    cls = cls or _class_for(config, request)
    try:
        return _built(cls, config, request, advice)
    except FxsumError:
        with suppress(Exception):
            _complete(config)
            return _built(cls, config, request, advice)
        raise


def _complete(config: Any) -> None:
    """Fill in sizes that a default config leaves as None, where None has only one meaning."""
    text = getattr(config, "text_config", None) or config
    heads = text.num_attention_heads
    for key, usual in (("head_dim", text.hidden_size // heads), ("num_key_value_heads", heads)):
        if getattr(text, key, None) is None:
            setattr(text, key, usual)


def transformers_model_from(
    saved: dict[str, Any], label: str, repository: Repository, request: Request
) -> Any:
    """The model that a config.json describes."""
    transformers = require("transformers", request.name)
    saved = _without_downloads(saved)
    model_type, named = saved.get("model_type"), _architecture(saved.get("architectures"))
    is_built_in = isinstance(model_type, str) and model_type in _model_types()
    remote = saved["auto_map"] if isinstance(saved.get("auto_map"), dict) else {}
    if remote and request.trust_remote_code:
        return _remote_model(saved, remote, repository, request)
    # Code that a repository brings may reuse a built-in model type for another architecture.
    if remote and not (is_built_in and (named is None or hasattr(transformers, named))):
        raise FxsumError(
            f"{label} needs Python code that comes with the model and is no part of transformers. "
            f"Read that code, and if you trust it pass " + TRUST_REMOTE_CODE + "."
        )
    with failing_as(f"{label} is not a valid config", "Check its values."):
        if is_built_in:
            config_class = transformers.CONFIG_MAPPING[model_type]
        elif model_type is None and named and _is_model(getattr(transformers, named, None)):
            config_class = getattr(transformers, named).config_class
        else:
            raise FxsumError(
                f"{label} has the model_type {model_type!r}, which transformers "
                f"{transformers.__version__} does not know."
                f"{did_you_mean(str(model_type), _model_types())} "
                "A newer transformers may have it: pip install --upgrade transformers"
            )
        config = _configured(config_class, saved, request)
    model = _built(_class_for(config, request), config, request, "Check the config's values.")
    if (saved | dict(request.config)).get("tie_word_embeddings") is False:
        _untie_head(model)
    return model


def _untie_head(model: Any) -> None:
    """T5's class ties its head whatever the config says, until a checkpoint's weights undo it."""
    head = model.get_output_embeddings()
    if isinstance(head, nn.Linear) and any(
        isinstance(module, nn.Embedding) and module.weight is head.weight
        for module in model.modules()
    ):
        head.weight = nn.Parameter(torch.empty_like(head.weight))


def _plain(model_type: str) -> str:
    return model_type.lower().replace("-", "_")


def _model_types() -> Mapping[str, str]:
    auto = importlib.import_module("transformers.models.auto.configuration_auto")
    return auto.CONFIG_MAPPING_NAMES  # type: ignore[no-any-return]


def _auto_tables() -> dict[str, Mapping[str, Any]]:
    """Each task's table from model type to class name. The bare models' task is ""."""
    auto = importlib.import_module("transformers.models.auto.modeling_auto")
    return {
        name.removeprefix("MODEL").removesuffix("MAPPING_NAMES").strip("_"): table
        for name, table in vars(auto).items()
        if name.startswith("MODEL_") and name.endswith("_MAPPING_NAMES")
    }


def _auto_classes() -> set[str]:
    tables = _auto_tables().values()
    return {name for table in tables for name in table.values() if isinstance(name, str)}


def _is_model(cls: Any) -> bool:
    base = importlib.import_module("transformers").PreTrainedModel
    return isinstance(cls, type) and issubclass(cls, base) and bool(cls.config_class)  # type: ignore[attr-defined]


def _architecture(architectures: Any) -> str | None:
    first = architectures[0] if isinstance(architectures, list) and architectures else architectures
    return first if isinstance(first, str) else None


def _without_downloads(saved: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_downloads(value) if isinstance(value, dict) else value
        for key, value in saved.items()
        if key not in _DROPPED
    }


def _configured(config_class: Any, saved: dict[str, Any], request: Request) -> Any:
    """Overrides go to the constructor, so that values derived from them follow."""
    values = copy.deepcopy(saved)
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


def _class_names(config: Any) -> Iterator[str]:
    tables, model_type = _auto_tables(), config.model_type
    tasks = [*_GENERATIVE, "", *tables]
    # BERT and its kin have a causal head too, for use inside an encoder-decoder.
    if getattr(config, "is_decoder", None) is False or model_type in tables["FOR_MASKED_LM"]:
        tasks.remove("FOR_CAUSAL_LM")
    for task in tasks:
        if names := tables.get(task, {}).get(model_type):
            yield names if isinstance(names, str) else names[0]
    # The tower of a larger model is in no table.
    yield type(config).__name__.removesuffix("Config").removesuffix("Model") + "Model"
    yield type(config).__name__.removesuffix("Config")


@unprinted()
def _class_for(config: Any, request: Request) -> Any:
    transformers = importlib.import_module("transformers")
    named = _architecture(getattr(config, "architectures", None))
    home = type(config).__module__.replace(".configuration_", ".modeling_")
    with failing_as(f"{request.name} cannot be imported"):
        cls = getattr(transformers, named or "", None)
        if getattr(cls, "is_dummy", False) or (_is_model(cls) and _part_for(cls, config)):
            return cls
        for name in _class_names(config):
            cls = getattr(transformers, name, None)
            if cls is None and importlib.util.find_spec(home):
                cls = getattr(importlib.import_module(home), name, None)
            # A class whose own dependency is missing is a stand-in that says so when it is used.
            if _is_model(cls) or getattr(cls, "is_dummy", False):
                if named:
                    request.cautions.append(
                        f"transformers has no class {named} for this config. This is {name}."
                    )
                return cls
    raise FxsumError(
        f"transformers has no model class for {config.model_type!r}, which is the config of one "
        "part of a model. Name the whole model's type."
    )


def _part_for(cls: Any, config: Any) -> Any:
    """The config that a class takes, if any. That of several towers may name a text-only class."""
    parts = (config, getattr(config, "text_config", None))
    return next((part for part in parts if isinstance(part, cls.config_class)), None)


@unprinted()
def _built(cls: Any, config: Any, request: Request, advice: str) -> Any:
    def make() -> Any:
        # This is what the Auto classes call: it applies the config's dtype.
        return cls._from_config(_part_for(cls, config) or config)

    return construct(make, request.name, advice).eval()


def _remote_model(
    saved: dict[str, Any], remote: dict[str, Any], repository: Repository, request: Request
) -> Any:
    transformers = importlib.import_module("transformers")
    dynamic = importlib.import_module("transformers.dynamic_module_utils")
    named = _architecture(saved.get("architectures"))
    models = [str(place) for auto, place in remote.items() if auto.startswith("AutoModel")]
    models.sort(key=lambda place: place.rpartition(".")[2] != named)

    def fetch(place: str) -> Any:
        return dynamic.get_class_from_dynamic_module(
            place, repository.location, revision=repository.revision
        )

    with failing_as(f"The code of {request.name} failed"):
        if "AutoConfig" in remote:
            config_class = fetch(remote["AutoConfig"])
        else:
            config_class = transformers.CONFIG_MAPPING[saved["model_type"]]
        config = _configured(config_class, saved, request)
        cls = fetch(models[0]) if models else _class_for(config, request)
    return construct(lambda: cls._from_config(config), request.name).eval()
