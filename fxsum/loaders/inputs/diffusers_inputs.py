"""Inputs for the models of diffusers, from the signature of `forward` and the config.

Their configs have dozens of names for the width of a conditioning input. The common ones are
looked up; for the rest, a trial shows which layer reads the input, and that layer knows.
"""

from __future__ import annotations

from collections.abc import Iterator

from fxsum.errors import TraceError
from fxsum.loaders.inputs.conditioning import Conditioning
from fxsum.loaders.inputs.diffusers_arguments import usual_arguments
from fxsum.loaders.inputs.diffusers_exceptions import EXCEPTIONS
from fxsum.loaders.inputs.guesses import Guess, Inputs, Situation, width_read_by
from fxsum.loaders.inputs.latents import latents, latents_like

_MOST_REPAIRS = 6


def diffusers_guesses(situation: Situation) -> Iterator[Guess]:
    main = next(iter(situation.takes), "")
    given = situation.given_shape(main)
    for latent in latents_like(given, situation) if given else latents(situation):
        conditioning = Conditioning(situation, latent)
        for _ in range(_MOST_REPAIRS):
            guess = Guess(_inputs(conditioning))
            yield guess
            if guess.failure is None:
                break
            if _repair(conditioning, guess.failure):
                continue
            if conditioning.masks_text:
                break
            conditioning.masks_text = True


def _inputs(call: Conditioning) -> Inputs:
    found = usual_arguments(call)
    for cls in reversed(type(call.situation.model).__mro__):
        if cls.__name__ in EXCEPTIONS:
            found |= EXCEPTIONS[cls.__name__](call)
    return {name: value for name, value in found.items() if value is not None}


def _repair(conditioning: Conditioning, failure: TraceError) -> bool:
    """Give the input that a layer refused the width which that layer takes."""
    try:
        wanted = width_read_by(conditioning.situation.model.get_submodule(failure.module))
    except AttributeError:
        return False
    sizes = {size for tensor in failure.got or () for size in tensor.shape}
    return wanted is not None and conditioning.replace_width(sizes, wanted)
