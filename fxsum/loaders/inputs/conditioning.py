"""The sizes that the arguments of one call of a model of diffusers share."""

from __future__ import annotations

import torch

from fxsum.loaders.inputs.guesses import Situation
from fxsum.loaders.inputs.latents import Latent
from fxsum.spec import Spec

SOUND_STEPS = 128
_TEXT_LENGTH = 77
# Widths that no model has, so that an error shows which input it is about.
_UNKNOWN_WIDTHS = (1009, 1013, 1019, 1021, 1031, 1033, 1039, 1049)


class Conditioning:
    """One call's arguments, around one layout of the main input."""

    def __init__(self, situation: Situation, latent: Latent) -> None:
        self.situation, self.latent, self.batch = situation, latent, latent.batch
        self.config = situation.model.config
        self.masks_text = False  # optional masks are left out until a trial shows a need
        self._widths: dict[str, int] = {}
        self._repaired: set[str] = set()

    def stated(self, *keys: str) -> int | None:
        for key in keys:
            value = self.config.get(key)
            value = value[0] if isinstance(value, list | tuple) and value else value
            if type(value) is int and value > 0:
                return value
        return None

    def is_wanted(self, name: str, *keys: str) -> bool:
        """Whether an argument is required, or the config turns on the layers that read it."""
        return name in self.situation.needs or any(self.config.get(key) for key in keys)

    def width(self, name: str, *keys: str) -> int:
        unknown = _UNKNOWN_WIDTHS[len(self._widths) % len(_UNKNOWN_WIDTHS)]
        return self._widths.setdefault(name, self.stated(*keys) or unknown)

    def replace_width(self, refused: set[int], wanted: int) -> bool:
        for name, width in self._widths.items():
            if width in refused and width != wanted and name not in self._repaired:
                self._widths[name] = wanted
                self._repaired.add(name)
                return True
        return False

    @property
    def tokens(self) -> int:
        given = self.situation.given_shape("encoder_hidden_states")
        stated = self.stated("max_text_seq_length", "text_len", "num_embeddings")
        return int(given[1]) if len(given) > 2 else self.situation.length(stated or _TEXT_LENGTH)

    @property
    def patches(self) -> tuple[int, int, int]:
        return self.latent.in_patches(self.config.get("patch_size"))

    def floats(self, *shape: int, fill: float | None = None) -> Spec:
        return Spec((self.batch, *shape), fill=fill)

    def ids(self, *shape: int, fill: int | None = None) -> Spec:
        return Spec((self.batch, *shape), torch.long, fill=fill)
