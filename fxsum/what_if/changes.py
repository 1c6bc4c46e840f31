"""Applies the options that change the model, in the order that users apply them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from fxsum.errors import FxsumError, named
from fxsum.fake.conversion import Converter
from fxsum.fake.storage import Timeline
from fxsum.model.subject import Subject
from fxsum.what_if.checkpointing import checkpoint_blocks
from fxsum.what_if.lora import add_adapters
from fxsum.what_if.quantisation import quantise


class Changes(NamedTuple):
    """What the report has to say about the changes."""

    is_quantised: bool
    unknown_method: str  # of quantisation


def apply_what_ifs(
    subject: Subject, converter: Converter, timeline: Timeline, options: Mapping[str, Any]
) -> Changes:
    """Change the copy of a model as the options say."""
    packed, unknown_method = quantise(subject, timeline, options)
    if options["quantize"] and not packed:
        raise FxsumError(
            named("quantize", options["quantize"]) + " needs linear layers or experts that are not "
            "quantised already, and this model has none.",
            option="quantize",
        )
    if options["lora"]:
        add_adapters(subject.root, options["lora"], converter)
        subject.name_modules()
    if options["checkpointing"]:
        checkpoint_blocks(subject.root)
    return Changes(packed > 0, unknown_method)
