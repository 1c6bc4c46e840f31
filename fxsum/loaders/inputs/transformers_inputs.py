"""Inputs for the models of transformers, from the signature of `forward` and the config."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fxsum.loaders.inputs.guesses import Guess, Situation
from fxsum.loaders.inputs.settings import Settings
from fxsum.spec import Spec


def transformers_guesses(situation: Situation) -> Iterator[Guess]:
    config, batch = situation.model.config, situation.batch
    image, audio = Settings(config, "image"), Settings(config, "audio")
    side = image.size("image_size", default=224)
    text = {}
    if "input_ids" in situation.takes or "decoder_input_ids" in situation.takes:
        ids = Spec((batch, situation.length(128)), torch.long)
        text = situation.accepted(input_ids=ids, decoder_input_ids=ids)
        text |= situation.accepted(attention_mask=ids) if "input_ids" in text else {}
    frames = 2 * audio.size("max_source_positions", default=250)
    media = situation.accepted(
        pixel_values=Spec((batch, image.size("num_channels", default=3), side, side)),
        input_values=Spec((batch, 16000)),
        input_features=Spec((batch, audio.size("num_mel_bins", default=80), frames)),
    )
    yield Guess(text | media, is_sure=not media)
    yield Guess(text)
