"""Applies the options that change the model, in the order that users apply them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fxsum.fake.conversion import Converter
from fxsum.model.subject import Subject
from fxsum.what_if.checkpointing import checkpoint_blocks
from fxsum.what_if.lora import add_adapters


def apply_what_ifs(subject: Subject, converter: Converter, options: Mapping[str, Any]) -> None:
    """Change the copy of a model as the options say."""
    if options["lora"]:
        add_adapters(subject.root, options["lora"], converter)
        subject.name_modules()
    if options["checkpointing"]:
        checkpoint_blocks(subject.root)
