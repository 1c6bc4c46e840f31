"""The inputs of a training step of a transformers model, as its Trainer passes them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxsum._utils.signatures import base_model, named_parameters, positional_names
from fxsum.model.inputs import Arguments
from fxsum.spec import Spec

Outputs = dict[str, tuple[int, ...]]  # a call's shapes by their names; none if the call fails


def _label_guesses(names: list[str], outputs: Outputs) -> Iterator[dict[str, Spec]]:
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


def with_labels(
    model: Any, arguments: Arguments, outputs_of: Callable[[Arguments], Outputs]
) -> Arguments:
    """Add the keywords with which a model returns its loss, and no cache, if any are found."""
    library, inner = sys.modules.get("transformers"), base_model(model)
    if library is None or not isinstance(inner, library.PreTrainedModel):
        return arguments
    takes = named_parameters(inner)
    by_position = zip(positional_names(inner, len(arguments.args)), arguments.args, strict=True)
    given = dict(by_position) | arguments.kwargs

    def adding(**more: Any) -> Arguments:
        more |= {"use_cache": False} if "use_cache" in takes else {}
        new = {name: value for name, value in more.items() if name not in given}
        return Arguments(arguments.args, arguments.kwargs | new)

    if "return_loss" in takes:
        return adding(return_loss=True)
    names = [name for name in library.utils.find_labels(type(inner)) if name not in given]
    if not names or "labels" in given:
        return adding()
    tokens = given.get("input_ids")
    if names == ["labels"] and type(inner).__name__.endswith("ForCausalLM") and tokens is not None:
        return adding(labels=Spec(tokens.shape, torch.long, fill=1))
    guesses = (adding(**labels) for labels in _label_guesses(names, outputs_of(adding())))
    return next((guess for guess in guesses if "loss" in outputs_of(guess)), arguments)
