"""The colours of the diagram and the page."""

from __future__ import annotations

from typing import NamedTuple


class Swatch(NamedTuple):
    name: str
    fill: str
    line: str


# The lines are Okabe and Ito's colour-blind-safe set, and the fills their tints.
_NEUTRAL = Swatch("other", "#f0f1f3", "#8a909a")
_SWATCHES = {
    "convolution": Swatch("convolution", "#cdece3", "#009e73"),
    "linear": Swatch("linear", "#cfe3f3", "#0072b2"),
    "attention": Swatch("attention", "#fbdfae", "#e69f00"),
    "recurrent": Swatch("recurrent", "#f6d3bb", "#d55e00"),
    "embedding": Swatch("embedding", "#f3dde9", "#cc79a7"),
    "normalization": Swatch("normalization", "#fcf9d4", "#bdb22a"),
    "pooling": Swatch("pooling", "#e6f5fd", "#56b4e9"),
}
INK = "#1f2328"
MUTED = "#4a525c"
FAINT = "#969ea9"
SKIP = "#d55e00"
_COLD, _HOT = (255, 250, 240), (248, 170, 98)


def swatch_of(family: str) -> Swatch:
    return _SWATCHES.get(family, _NEUTRAL)


def heat_fill(heat: float) -> str:
    """Return the fill for a heat from 0 to 1. The darkest is still light enough for dark text."""
    channels = (round(cold + (hot - cold) * heat) for cold, hot in zip(_COLD, _HOT, strict=True))
    return "#" + bytes(channels).hex()
