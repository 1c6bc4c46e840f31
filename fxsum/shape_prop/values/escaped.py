"""Fake tensors that outlive their trace, in a place that `tracing/leftovers.py` does not know.

Such a tensor is nearly always a mask or a table of positions, so it goes on working with the values
that its trail gives.
"""

from __future__ import annotations

from torch import Tensor

from fxsum.errors import FxsumError
from fxsum.fake.tensor import Fake
from fxsum.shape_prop.values.replay import TooLarge, Values


def _known_value(fake: Fake) -> Tensor:
    if not hasattr(fake, "fx_real"):
        try:
            value, is_drawn = Values(lambda call: 0).of(fake)
        except TooLarge:
            is_drawn = True
        if is_drawn:
            raise FxsumError(
                f"{fake!r} has no values. `forward` stored it outside the model while fxsum was "
                "tracing; clear the cache or the global that holds it."
            )
        fake.fx_real = value.clone()
    return fake.fx_real


def escaped_value(fake: Fake) -> Tensor:
    """Return the values of a fake tensor that is used after its trace, or by another thread."""
    state = fake.fx_layout.state
    state.has_strays |= state.is_running
    try:
        return _known_value(fake)
    except FxsumError:
        if not state.is_running:
            raise
        raise FxsumError(
            "it hands tensors to another thread, where they cannot be traced. Run that work in "
            "the calling thread."
        ) from None
