"""The inputs of a training step of a transformers model, as its Trainer passes them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from fxsum._utils.signatures import base_model, named_parameters
from fxsum.api import analyze
from fxsum.errors import FxsumError
from fxsum.loaders.inputs.guesses import Inputs
from fxsum.report import measurements_of
from fxsum.spec import Spec


def _outputs(model: Any, args: tuple[Any, ...], kwargs: Inputs) -> dict[str, tuple[int, ...]]:
    """Return the shapes of a call's outputs by their names; none if the call fails."""
    with suppress(FxsumError):
        nodes = measurements_of(analyze(model, args=args, kwargs=kwargs)).outputs
        return {node["name"]: node["outputs"][0].shape for node in nodes}
    return {}


def _label_guesses(model: Any, names: list[str], args: Any, kwargs: Inputs) -> Iterator[Inputs]:
    outputs = _outputs(model, args, kwargs)
    logits = next((shape for name, shape in outputs.items() if "logits" in name), None)
    if not logits:
        return
    classes = Spec(logits[:-1], torch.long, fill=0)
    per_sample = Spec(logits[:1], torch.long, fill=0)
    per_pixel = Spec((logits[0], *logits[2:]), torch.long, fill=0)
    guesses = [per_pixel] if len(logits) == 4 else [classes, per_sample, Spec(logits)]
    if len(logits) == 3:  # a transcript, shorter than its recording
        guesses.append(Spec((logits[0], max(logits[1] // 4, 1)), torch.long, fill=1))
    for guess in guesses:
        yield dict.fromkeys(names, guess) | {name: per_sample for name in names if "next_" in name}


def training_inputs(model: Any, args: tuple[Any, ...], kwargs: Inputs) -> Inputs | None:
    """Return the keywords with which the model returns its loss, or None if none are found."""
    library = sys.modules.get("transformers")
    inner = base_model(model)
    if library is None or not isinstance(inner, library.PreTrainedModel):
        return None
    takes: Mapping[str, Any] = named_parameters(inner)
    if "use_cache" in takes:
        kwargs = {"use_cache": False} | kwargs
    if "return_loss" in takes:
        return {"return_loss": True} | kwargs
    names = [name for name in library.utils.find_labels(type(inner)) if name not in kwargs]
    tokens = kwargs.get("input_ids")
    if not names:
        return kwargs if "labels" in kwargs or "start_positions" in kwargs else None
    if names == ["labels"] and type(inner).__name__.endswith("ForCausalLM") and tokens is not None:
        return kwargs | {"labels": Spec(tokens.shape, torch.long, fill=1)}
    guesses = (kwargs | labels for labels in _label_guesses(model, names, args, kwargs))
    return next((guess for guess in guesses if "loss" in _outputs(model, args, guess)), None)
