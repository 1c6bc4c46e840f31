"""A decoding step: a call that is given the cache that earlier tokens left."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from fxsum._utils.objects import attributes_of, is_plain_object
from fxsum.errors import FxsumError
from fxsum.fake.tensor import Fake
from fxsum.model.inputs import (
    Arguments,
    is_cache_path,
    positional_names,
    signature_of,
    tensors_by_path,
)
from fxsum.tracing.run import Run

_NO_CACHE = (
    "context= needs a model that returns its cache and takes it back under a name such as "
    "past_key_values, cache or state; {}. Without one, pass the whole sequence as the input."
)
_ABOUT_A_CACHE = re.compile(r"^(use|return|output|is|reset)_|_(pos|position|len|length|index)s?$")
_RECURRENT_NAMES = ("hidden", "hx", "h", "h0", "hidden_state", "carry", "memory")


class _Encoded(NamedTuple):
    """An encoder's result, which models read by position or by these names."""

    last_hidden_state: torch.Tensor
    hidden_states: None = None
    attentions: None = None
    router_logits: None = None


def _returned_cache(result: Any) -> tuple[str | None, Any]:
    """The cache, and the name that it came under if it had one."""
    fields: Mapping[str, Any] = {}
    if isinstance(result, Mapping):
        fields = result
    elif hasattr(result, "_asdict"):
        fields = result._asdict()
    elif isinstance(result, tuple | list):
        held = [each for each in result[1:] if any(t.dim() > 1 for _, t in tensors_by_path(each))]
        # Beside a structure of tensors, a lone one is more likely some features.
        return None, min(held, key=torch.is_tensor, default=None)
    elif is_plain_object(result):
        fields = attributes_of(result)
    named = (each for each in fields.items() if is_cache_path(each[0]) and each[1] is not None)
    return next(named, (None, None))


def _taker(signature: inspect.Signature, field: str | None) -> str:
    """The argument that takes the cache back."""
    parameters = signature.parameters
    names = [
        name
        for name, parameter in parameters.items()
        if not (_ABOUT_A_CACHE.search(name) or isinstance(parameter.default, int))
    ]
    takers = [name for name in names if name == field]
    takers += [name for name in names if is_cache_path(name)]
    takers += [name for name in names[1:] if name in _RECURRENT_NAMES]
    if field is not None and any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        takers.append(field)
    if not takers:
        raise FxsumError(_NO_CACHE.format("this one has no such argument"))
    return takers[0]


def _check_used(run: Run, taker: str) -> None:
    """A model that drops its cache would be reported as if there were no context."""
    given = {n for n, port in enumerate(run.inputs) if port.path.partition(".")[0] == taker}
    operands = (each for operation in run.recorder.operations for each in operation.operands)
    if given.isdisjoint(each.source for each in operands):
        raise FxsumError(_NO_CACHE.format(f"this one makes no use of it as {taker}"))


def _resized(run: Run, fake: Fake, length: int) -> Fake:
    batch, _, *rest = fake.fx_layout.shape
    layout = run.twins.layouts.dense((batch, length, *rest), fake.dtype)
    return run.twins.given(layout, None if fake.is_floating_point() else 1, run.recorder.inputs)


def decode(run: Run, arguments: Arguments, context: int) -> None:
    """As `run.forward`, after `context` tokens that are not recorded."""
    found = _with_context(run, arguments, context)
    if found is not None:
        run.forward(found[0])
        if run.error is None:
            _check_used(run, found[1])


def _with_context(run: Run, arguments: Arguments, context: int) -> tuple[Arguments, str] | None:
    """The arguments with the earlier tokens' cache, and its name there. None if the call fails."""
    entry = run.subject.entry
    signature = signature_of(entry) or inspect.Signature()
    names = positional_names(entry, len(arguments.args))
    given = dict(zip(names, arguments.args, strict=True)) | arguments.kwargs
    tensors = {
        name: each
        for name, each in given.items()
        if isinstance(each, Fake) and each.dim() in (2, 3)
    }
    # In an encoder-decoder, only the decoder's tokens are cached one by one.
    tensors = {
        name: each for name, each in tensors.items() if name.startswith("decoder_")
    } or tensors
    tokens = next((each for name, each in tensors.items() if "mask" not in name), None)
    if tokens is None:
        raise FxsumError(_NO_CACHE.format("this one takes no tokens"))
    new = tokens.shape[1]
    masks = [name for name, each in tensors.items() if "mask" in name and each.dim() == 2]
    if "use_cache" in signature.parameters:
        given.setdefault("use_cache", True)

    def arguments_with(changes: dict[str, Any]) -> Arguments:
        merged = given | changes
        return Arguments(tuple(merged.pop(name) for name in names), merged)

    earlier = arguments_with(
        {
            name: _resized(run, each, context)
            for name, each in tensors.items()
            if each.shape[:2] == tokens.shape[:2] or name in masks
        }
    )
    result = None
    with run.failure_caught(), run.recorder.scopes.muted():
        result = run.call(torch.no_grad()(lambda: entry(*earlier.args, **earlier.kwargs)))
    if run.error is not None:
        return None
    field, cache = _returned_cache(result)
    if not any(True for _ in tensors_by_path(cache)):
        raise FxsumError(_NO_CACHE.format("this one returns none"))
    taker = _taker(signature, field)
    masked = new + context * run.conditions.masks_cover_context
    longer = {name: _resized(run, tensors[name], masked) for name in masks}
    changes = {taker: cache, **longer}
    encoded = getattr(result, "encoder_last_hidden_state", None)
    if encoded is not None and "encoder_outputs" in signature.parameters:
        changes["encoder_outputs"] = _Encoded(encoded)  # it runs once, not at every step
    return arguments_with(changes), taker
