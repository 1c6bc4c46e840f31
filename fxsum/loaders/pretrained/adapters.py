"""The model that peft would load from an adapter's folder or repository."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from fxsum.errors import FxsumError
from fxsum.loaders.hub import repository_named
from fxsum.loaders.libraries import construct, require
from fxsum.loaders.repository import ADAPTER_CONFIG, Folder, Repository
from fxsum.loaders.request import Request

Shapes = Mapping[str, tuple[int, ...]]

_CLASSIFIER = re.compile(r"\.(score|classifier(\.out_proj)?)\.weight$")
# peft's task types, as transformers' tables of classes name them.
_TASKS = {
    "CAUSAL_LM": "FOR_CAUSAL_LM",
    "SEQ_2_SEQ_LM": "FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "SEQ_CLS": "FOR_SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "FOR_TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "FOR_QUESTION_ANSWERING",
    "FEATURE_EXTRACTION": "",
}


def _base_of(saved: Mapping[str, Any], adapter: Repository, request: Request) -> Repository:
    """Find the model that an adapter was made for."""
    name, revision = saved.get("base_model_name_or_path"), saved.get("revision")
    if isinstance(adapter, Folder):
        for folder in str(name), os.path.join(adapter.location, str(name)), adapter.location:
            if Folder(folder).find("config.json"):
                return Folder(folder)
    if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        return repository_named(f"{name}@{revision}" if revision else name, request)
    if adapter.find("config.json"):
        return adapter
    raise FxsumError(
        f"{adapter} is an adapter for {name!r}, which is not there. Set "
        f"base_model_name_or_path in its {ADAPTER_CONFIG} to a folder or a repository."
    )


def _resize_tables(model: Any, shapes: Shapes) -> None:
    """Give the model as many tokens as the tables that were saved with the adapter."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module in (table, head)]
    saved = re.compile(rf"\.({'|'.join(map(re.escape, names))})(\.base_layer)?\.(lora_B\.)?weight$")
    rows = next((shape[0] for name, shape in shapes.items() if saved.search(name)), None)
    if rows not in (None, len(table.weight)):
        model.resize_token_embeddings(rows, mean_resizing=False)


def adapted(
    saved: dict[str, Any],
    repository: Repository,
    request: Request,
    build_base: Callable[[Repository, Request], Any],
) -> Any:
    """Build an adapter's base model, and put the adapter on it, ready to train."""
    peft = require("peft", request.name)
    shapes = repository.shapes_in("adapter_model.safetensors")
    request.task = _TASKS.get(str(saved.get("task_type")))
    if request.task is None and isinstance(saved.get("auto_mapping"), dict):
        request.architecture = saved["auto_mapping"].get("base_model_class")
    labels = [shape[0] for name, shape in shapes.items() if _CLASSIFIER.search(name)]
    if labels and "CLASSIFICATION" in str(request.task):
        request.config = {"num_labels": labels[0], **request.config}
    model = build_base(_base_of(saved, repository, request), request)
    # Other ways to initialise an adapter read the weights or a tokenizer.
    plain = {"init_lora_weights": True, "prompt_tuning_init": "RANDOM"}
    saved = saved | {key: plain[key] for key in saved.keys() & plain} | {"inference_mode": False}

    def make() -> Any:
        if shapes and getattr(model.config, "vocab_size", None):
            _resize_tables(model, shapes)
        return peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**saved)).eval()

    return construct(make, str(repository), f"Check its {ADAPTER_CONFIG}.")
