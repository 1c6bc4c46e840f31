"""Models of transformers, from a model type or a config."""

from __future__ import annotations

import importlib
import importlib.util
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fxsum.errors import FxsumError, did_you_mean
from fxsum.loaders.headers import entries_in
from fxsum.loaders.libraries import construct, failing_as, require, unprinted
from fxsum.loaders.pretrained.configs import (
    config_class_of,
    configured,
    nested_value,
    odd_values,
    without_downloads,
)
from fxsum.loaders.pretrained.flash_attention import is_flash, use_flash_attention
from fxsum.loaders.pretrained.quantised import KEYS, quantisation_of
from fxsum.loaders.repository import Folder, Repository
from fxsum.loaders.request import Request, typed
from fxsum.spec import dtype_name

# A config that names no class gets the head that people run the model with.
_TEXT_TO_TEXT = ("FOR_SEQ_TO_SEQ_CAUSAL_LM", "FOR_SPEECH_SEQ_2_SEQ")
_GENERATIVE = ("FOR_IMAGE_TEXT_TO_TEXT", "FOR_MULTIMODAL_LM", *_TEXT_TO_TEXT, "FOR_CAUSAL_LM")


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
        "hf:owner/name, or set what is missing with " + typed("config={...}") + "."
    )
    with failing_as(f"The config of {request.name} cannot be made", advice):
        config = configured(config_class, {}, request)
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
    require("transformers", request.name)
    # A config under another name may lie among those of other models.
    quantisation = quantisation_of(saved, repository if label.endswith("config.json") else None)
    saved = {key: value for key, value in without_downloads(saved).items() if key not in KEYS}
    if not (saved.get("dtype") or saved.get("torch_dtype")):
        # A quantised checkpoint computes in half precision.
        stated = nested_value(saved, "dtype", "torch_dtype") or _dtype_of_weights(repository)
        saved["dtype"] = stated or ("bfloat16" if quantisation else None)
    model = _model_from(saved, label, repository, request)
    if (saved | dict(request.config)).get("tie_word_embeddings") is False:
        _untie_head(model)
    _keep_in_float32(model)
    if quantisation and "quantization_config" not in request.config:
        model.config.quantization_config = quantisation
    return model


def _model_from(saved: dict[str, Any], label: str, repository: Repository, request: Request) -> Any:
    transformers = importlib.import_module("transformers")
    model_type, named = saved.get("model_type"), _architecture(saved.get("architectures"))
    is_built_in = isinstance(model_type, str) and model_type in _model_types()
    remote = saved["auto_map"] if isinstance(saved.get("auto_map"), dict) else {}
    if remote and request.trust_remote_code:
        return _remote_model(saved, remote, repository, request)
    if remote and named and not hasattr(transformers, named):  # it may be spelt otherwise there
        alike = (name for name in dir(transformers) if _letters(name) == _letters(named))
        named = next(alike, named)
        saved = saved | {"architectures": [named]}
    # Code that a repository brings may reuse a built-in model type for another architecture.
    if remote and not (is_built_in and (named is None or hasattr(transformers, named))):
        raise FxsumError(
            f"{label} needs Python code that comes with the model and is no part of transformers. "
            f"Read that code, and if you trust it pass " + typed("trust_remote_code=True") + "."
        )
    with failing_as(f"{label} is not a valid config", "Check its values."):
        if is_built_in:
            config_class = config_class_of(saved)
        elif model_type is None and named and _is_model(getattr(transformers, named, None)):
            config_class = getattr(transformers, named).config_class
        else:
            raise FxsumError(
                f"{label} has the model_type {model_type!r}, which transformers "
                f"{transformers.__version__} does not know."
                f"{did_you_mean(str(model_type), _model_types())} "
                "A newer transformers may have it: pip install --upgrade transformers"
            )
    try:
        with failing_as(f"{label} is not a valid config", "Check its values."):
            config = configured(config_class, saved, request)
        return _built(_class_for(config, request), config, request, "Check the config's values.")
    except FxsumError as error:
        if odd := ", and ".join(odd_values(saved | dict(request.config), config_class)):
            raise FxsumError(str(error) + f" Its {odd}.") from error.__cause__
        raise


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _dtype_of_weights(repository: Repository) -> str | None:
    """Return the dtype of the first floating weight in a folder's safetensors files."""
    files = sorted(Path(repository.location).glob("model*.safetensors"))
    with suppress(FxsumError, OSError):  # the config is enough, whatever state the weights are in
        for entry in (
            entries_in(files[0]).values() if isinstance(repository, Folder) and files else ()
        ):
            if entry.dtype.is_floating_point and entry.dtype.itemsize > 1:
                return dtype_name(entry.dtype)
    return None


def _keep_in_float32(model: Any) -> None:
    """Leave the layers in float32 that `from_pretrained` would."""
    plan = model._get_dtype_plan(model.config.dtype) if hasattr(model, "_get_dtype_plan") else {}
    for pattern, dtype in plan.items():
        for name, weight in model.state_dict(keep_vars=True).items():
            if weight.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                weight.data = weight.data.to(dtype)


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
    named = request.architecture or _architecture(getattr(config, "architectures", None))
    home = type(config).__module__.replace(".configuration_", ".modeling_")
    with failing_as(f"{request.name} cannot be imported"):
        wanted = _auto_tables().get(request.task or "?", {}).get(config.model_type)
        if request.task == "" and named and not named.endswith("Model"):
            wanted = _auto_tables()[""].get(config.model_type)
        named = (wanted if wanted is None or isinstance(wanted, str) else wanted[0]) or named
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

    model = construct(make, request.name, advice).eval()
    if is_flash(request.config.get("attn_implementation")):
        use_flash_attention(model)
    return model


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
        config = configured(config_class, saved, request)
        cls = fetch(models[0]) if models else _class_for(config, request)
    return construct(lambda: cls._from_config(config), request.name).eval()
