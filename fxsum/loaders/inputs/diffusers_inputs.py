"""Inputs for the models of diffusers."""

from __future__ import annotations

from collections.abc import Iterator

from fxsum.loaders.inputs.guesses import Guess, Situation
from fxsum.spec import Spec


def diffusers_guesses(situation: Situation) -> Iterator[Guess]:
    config, batch = situation.model.config, situation.batch
    side = config.get("sample_size") or 64
    yield Guess(
        situation.accepted(
            sample=Spec((batch, config.get("in_channels") or 3, side, side)),
            timestep=Spec((batch,), fill=1),
            encoder_hidden_states=Spec((batch, 77, config.get("cross_attention_dim") or 768)),
        )
    )
