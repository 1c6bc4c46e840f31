"""Token ids, and the arguments that go with them, for the models of transformers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from fxsum.api import analyze
from fxsum.errors import FxsumError
from fxsum.loaders.inputs.guesses import Inputs, Situation
from fxsum.loaders.inputs.settings import Settings
from fxsum.spec import Spec

_USUAL_LENGTH = 128
_EPISODE = 20
_POSITIONS = ("max_position_embeddings", "n_positions")
_CODEBOOKS = ("num_codebooks", "num_channels")


class Placeholders(NamedTuple):
    """The run of tokens in each sample that an image's or a recording's features replace."""

    kind: str
    token: int
    length: int


def text_inputs(situation: Situation, marks: list[Placeholders]) -> Iterator[Inputs]:
    """What a tokenizer would give; one empty set for a model that reads no text."""
    takes, settings = situation.takes, Settings(situation.model.config, "text")
    if not takes.keys() & {"input_ids", "decoder_input_ids"}:
        yield {}
        return
    reserved = sum(mark.length for mark in marks)
    usual = min(_USUAL_LENGTH, settings.size(*_POSITIONS, default=_USUAL_LENGTH))
    length = situation.length(reserved + usual)
    given = situation.given_shape("input_ids")
    if length <= reserved:
        return
    shape = (situation.batch, given[1] if len(given) > 1 else length)
    inputs: Inputs = {}
    if "input_ids" in takes:
        inputs = (
            _marked(situation, shape, marks) if marks else {"input_ids": _ids(situation, shape)}
        )
        inputs |= situation.accepted(attention_mask=Spec(shape, torch.long))
    codebooks = settings.size(*_CODEBOOKS)
    if "decoder_input_ids" not in takes:
        yield inputs
        if codebooks and not marks:  # a text token and a code from each book, at every step
            yield inputs | {"input_ids": Spec((*shape, 1 + codebooks), torch.long)}
        return
    decoded = shape[1] - reserved
    if getattr(situation.model.config, "is_encoder_decoder", True) is False and inputs:
        yield inputs
    yield inputs | {"decoder_input_ids": Spec((shape[0], decoded), torch.long)}
    if codebooks:
        for layout in ((shape[0] * codebooks, decoded), (shape[0], decoded, codebooks)):
            yield inputs | {"decoder_input_ids": Spec(layout, torch.long)}


def _ids(situation: Situation, shape: tuple[int, int]) -> Spec:
    """A classifier such as BART's reads its answer off the end token, so there has to be one."""
    config = situation.model.config
    end = getattr(config, "eos_token_id", None)
    is_classifier = hasattr(situation.model, "classification_head") and type(end) is int
    return Spec(shape, torch.long, fill=end if is_classifier else None)


def _marked(situation: Situation, shape: tuple[int, int], marks: list[Placeholders]) -> Inputs:
    """One sample's ids, with placeholders after the first, shared by the whole batch."""
    ids, kinds = torch.ones(shape[1], dtype=torch.long), torch.zeros(shape[1], dtype=torch.long)
    start = 1
    for mark in marks:
        ids[start : start + mark.length] = mark.token
        kinds[start : start + mark.length] = mark.kind == "image"
        start += mark.length
    marked = situation.accepted(input_ids=ids, mm_token_type_ids=kinds)
    return {name: row.repeat(shape[0], 1) for name, row in marked.items()}


def warn_of_positions(situation: Situation, inputs: Inputs) -> None:
    """Add a caution if `seq` is past the config's positions, and a trace looks up such a row."""
    request = situation.request
    most = Settings(situation.model.config, "text").size(*_POSITIONS, "max_target_positions")
    if not 0 < most < (request.seq or 0):
        return
    with suppress(FxsumError):
        notes = analyze(situation.model, kwargs=inputs).notes
        if any(note.code == "out-of-range" for note in notes):
            request.cautions.append(
                f"{request.name} has learnt {most} positions, so a real call with {request.seq} "
                "tokens would fail. The numbers are those of a model with enough positions."
            )


def companions(situation: Situation, inputs: Inputs) -> Inputs:
    """Arguments that few models have, whose shapes follow from their names and the config."""
    config, batch = situation.model.config, situation.batch
    size = Settings(config, "text").size
    tokens = getattr(inputs.get("input_ids"), "shape", (batch, 32))[1]

    def ids(*shape: int, fill: int | None = None) -> Spec:
        return Spec((batch, *shape), torch.long, fill=fill)

    def floats(*shape: int) -> Spec:
        return Spec((batch, *shape))

    def series() -> Spec:
        channels = size("num_input_channels")
        length = size("context_length") + max(getattr(config, "lags_sequence", [0]))
        return floats(length, *([channels] if channels else []))

    makers: dict[str, Any] = {
        "bbox": lambda: ids(tokens, 4),
        "qformer_input_ids": lambda: ids(tokens),
        "task_inputs": lambda: ids(size("task_seq_len")),
        "visual_feats": lambda: floats(36, size("visual_feat_dim")),
        "visual_pos": lambda: floats(36, size("visual_pos_dim")),
        "past_values": series,
        "past_values_padding": lambda: Spec(series().shape, torch.long, fill=0),
        "freq": lambda: ids(1),
        "states": lambda: floats(_EPISODE, size("state_dim")),
        "actions": lambda: floats(_EPISODE, size("act_dim")) if size("act_dim") else None,
        "returns_to_go": lambda: floats(_EPISODE, 1),
        "timesteps": lambda: ids(_EPISODE),
    }
    required: dict[str, Any] = {
        "past_observed_mask": lambda: Spec(series().shape, fill=1),
        "past_time_features": lambda: floats(int(series().shape[1]), size("num_time_features")),
        "inputs_embeds": lambda: floats(situation.length(_USUAL_LENGTH), size("hidden_size")),
        "query_embeds": lambda: floats(32, size("hidden_size")),
        "inputs": lambda: floats(situation.length(_USUAL_LENGTH), size("d_model")),
    }
    makers |= {name: make for name, make in required.items() if name in situation.needs}
    if "lang_ids" in situation.takes and hasattr(config, "languages"):
        makers["lang_ids"] = lambda: ids(fill=0)
    if inputs.keys() & {"pixel_values", "flattened_patches"}:
        makers["image_embeds_position_mask"] = lambda: (
            (torch.arange(tokens) < config.latent_query_num).long().repeat(batch, 1)
        )
    if "query_embeds" in situation.needs:
        makers["encoder_hidden_states"] = lambda: floats(257, size("encoder_hidden_size"))
    made = {name: make() for name, make in makers.items() if name in situation.takes}
    return {name: value for name, value in made.items() if value is not None}
