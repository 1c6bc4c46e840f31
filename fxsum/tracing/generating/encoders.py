"""How an encoder-decoder generates: its encoder runs once, and its decoder token by token."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from fxsum.dag.roles import is_decoders, is_mask
from fxsum.spec import Spec

Value = TypeVar("Value")
DECODERS_TOKENS = "decoder_input_ids"


class _Encoded(NamedTuple):
    """An encoder's result, which models read by position or by these names."""

    last_hidden_state: torch.Tensor
    hidden_states: None = None
    attentions: None = None
    router_logits: None = None


def decoders_inputs(inputs: Mapping[str, Value]) -> Mapping[str, Value]:
    """Return the inputs that grow token by token: the decoder's, or all if there is no encoder."""
    return {name: value for name, value in inputs.items() if is_decoders(name)} or inputs


def with_a_start_token(inputs: Mapping[str, Any], batch: int) -> dict[str, Any]:
    return {
        **inputs,
        DECODERS_TOKENS: inputs.get(DECODERS_TOKENS, Spec((batch, 1), "long", fill=1)),
    }


def for_each_step(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs that each step gets again: the encoder's, and not the decoder's mask."""
    return {key: it for key, it in inputs.items() if not (is_decoders(key) and is_mask(key))}


def encoders_result(result: Any, parameters: Container[str]) -> dict[str, _Encoded]:
    """Return the argument that spares a later step the encoder, if the model has one."""
    encoded = getattr(result, "encoder_last_hidden_state", None)
    if encoded is None or "encoder_outputs" not in parameters:
        return {}
    return {"encoder_outputs": _Encoded(encoded)}
