"""The arguments of a generation's calls: its prefill, and the step for each further token."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fxsum._utils.signatures import base_model, named_parameters, positional_names
from fxsum.dag.roles import is_mask
from fxsum.errors import FxsumError, named
from fxsum.model.inputs import Arguments
from fxsum.spec import Spec
from fxsum.tracing.generating import encoders


class Calls(NamedTuple):
    prefill: Arguments
    step: Arguments
    prompt: int  # the tokens that the prefill leaves in the cache
    batch: int


def _one_more(tokens: Tensor | Spec) -> Spec:
    batch, _, *rest = tokens.shape
    return Spec((batch, 1, *rest), tokens.dtype, fill=1)


def calls_of(model: Callable[..., Any], arguments: Arguments) -> Calls:
    """Return the calls that transformers' `generate` would make from a prompt."""
    inner = base_model(model)
    takes, names = named_parameters(inner), positional_names(inner, len(arguments.args))
    given = dict(zip(names, arguments.args, strict=True)) | arguments.kwargs
    given.pop("labels", None)
    given = {
        name: value for name, value in (("use_cache", True), ("logits_to_keep", 1)) if name in takes
    } | given
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor | Spec)}
    first = next((name for name in tensors if not is_mask(name)), None)
    first = "input_ids" if "input_ids" in tensors else first
    if first is None or len(tensors[first].shape) < 2:
        message = named("generate") + " needs a prompt, as a batch of tokens such as (1, 128)."
        raise FxsumError(message, option="generate")
    if encoders.DECODERS_TOKENS in takes:
        given = encoders.with_a_start_token(given, int(tensors[first].shape[0]))
        first, rest = encoders.DECODERS_TOKENS, encoders.for_each_step(given)
    else:  # an image is read once
        rest = {name: value for name, value in given.items() if name not in tensors}
    step = rest | {first: _one_more(given[first])}
    batch, prompt = map(int, given[first].shape[:2])
    return Calls(_as_arguments(given, names), _as_arguments(step, names), prompt, batch)


def _as_arguments(values: dict[str, Any], positional: list[str]) -> Arguments:
    by_name = {name: value for name, value in values.items() if name not in positional}
    return Arguments(tuple(values.get(name) for name in positional), by_name)
