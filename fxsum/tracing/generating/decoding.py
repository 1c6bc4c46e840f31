"""A decoding step: a call that is given the cache that earlier tokens left."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch

from fxsum._utils.objects import attributes_of, is_plain_object
from fxsum._utils.signatures import base_model, positional_names, signature_of
from fxsum._utils.trees import tensors_by_path
from fxsum.dag.roles import is_cache_path, is_mask
from fxsum.errors import FxsumError, named
from fxsum.fake.tensor import Fake
from fxsum.model.inputs import Arguments
from fxsum.shape_prop.effects import take_over
from fxsum.tracing.generating.encoders import decoders_inputs, encoders_result
from fxsum.tracing.run import Run

_ABOUT_A_CACHE = re.compile(r"^(use|return|output|is|reset)_|_(pos|position|len|length|index)s?$")
_RECURRENT_NAMES = ("hidden", "hx", "h", "h0", "hidden_state", "carry", "memory")


class _NoCache(Exception):
    """The model cannot decode, for the reason given."""


def _no_cache(option: str, reason: object) -> FxsumError:
    return FxsumError(
        named(option) + " needs a model that returns its cache and takes it back under a name "
        f"such as past_key_values, cache or state; {reason}. Without one, pass the whole sequence "
        "as the input.",
        option=option,
    )


def _returned_cache(result: Any) -> tuple[str | None, Any]:
    """Find the cache in a result, and the name that it came under if it had one."""
    fields: Mapping[str, Any] = {}
    if isinstance(result, Mapping):
        fields = result
    elif hasattr(result, "_asdict"):
        fields = result._asdict()
    elif isinstance(result, tuple | list):
        held = [item for item in result[1:] if any(t.dim() > 1 for _, t in tensors_by_path(item))]
        # Beside a structure of tensors, a lone one is more likely some features.
        return None, min(held, key=torch.is_tensor, default=None)
    elif is_plain_object(result):
        fields = attributes_of(result)
    caches = (item for item in fields.items() if is_cache_path(item[0]) and item[1] is not None)
    return next(caches, (None, None))


def _taker(signature: inspect.Signature, field: str | None) -> str:
    """Name the argument that takes the cache back."""
    parameters = signature.parameters
    names = [
        name
        for name, parameter in parameters.items()
        if not (_ABOUT_A_CACHE.search(name) or isinstance(parameter.default, int))
    ]
    takers = [name for name in names if name == field]
    takers += [name for name in names if is_cache_path(name)]
    takers += [name for name in names[1:] if name in _RECURRENT_NAMES]
    if field is not None and any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    ):
        takers.append(field)
    if not takers:
        raise _NoCache("this one has no such argument")
    return takers[0]


def _check_used(run: Run, taker: str) -> None:
    """Refuse a model that drops its cache, which would be reported as if there were no context."""
    nodes = run.recorder.propagator.graph.nodes
    inputs = (node for node in nodes if node.op == "placeholder")
    if not any(node.users for node in inputs if node.target.partition(".")[0] == taker):
        raise _NoCache(f"this one makes no use of it as {taker}")


def _resized(run: Run, fake: Fake, length: int) -> Fake:
    batch, _, *rest = fake.fx_layout.shape
    layout = run.recorder.converter.layouts.dense((batch, length, *rest), fake.dtype)
    return run.inputs.filled(layout, None if fake.is_floating_point() else 1)


def decode(run: Run, arguments: Arguments, context: int) -> None:
    """As `run.forward`, after `context` tokens that are not recorded."""
    try:
        found = _with_context(run, arguments, context)
        if found is not None:
            run.forward(found[0])
            if run.failure is None:
                _check_used(run, found[1])
    except _NoCache as reason:
        option = "generate" if run.conditions.plan.generate else "context"
        raise _no_cache(option, reason) from None


def _compact(run: Run, cache: Any) -> None:
    """Free the rest of the prompt behind a sliding window's view, as the first step does."""
    fakes = [tensor for _, tensor in tensors_by_path(cache) if isinstance(tensor, Fake)]
    own = (fake for fake in fakes if fake.fx_storage.resident is None)
    views = [fake for fake in own if fake.fx_layout.info.nbytes < fake.fx_storage.nbytes]
    with run.progress.rehearsing():
        for view, copy in zip(views, run.call(lambda: list(map(Fake.clone, views))), strict=True):
            take_over(view, copy)


def _with_context(run: Run, arguments: Arguments, context: int) -> tuple[Arguments, str] | None:
    """Return the arguments with the earlier tokens' cache, and its name; None on a failure."""
    entry = run.subject.entry
    inner = base_model(entry)
    signature = signature_of(inner)
    names = positional_names(inner, len(arguments.args))
    given = dict(zip(names, arguments.args, strict=True)) | arguments.kwargs
    tensors = decoders_inputs(
        {name: it for name, it in given.items() if isinstance(it, Fake) and it.dim() in (2, 3)}
    )
    tokens = next((tensor for name, tensor in tensors.items() if not is_mask(name)), None)
    if tokens is None:
        raise _NoCache("this one takes no tokens")
    new = tokens.shape[1]
    masks = [name for name, tensor in tensors.items() if is_mask(name) and tensor.dim() == 2]
    if "use_cache" in signature.parameters:
        given.setdefault("use_cache", True)

    def arguments_with(changes: dict[str, Any]) -> Arguments:
        merged = given | changes
        return Arguments(tuple(merged.pop(name) for name in names), merged)

    earlier = arguments_with(
        {
            name: _resized(run, tensor, context)
            for name, tensor in tensors.items()
            if tensor.shape[:2] == tokens.shape[:2] or name in masks
        }
    )
    result = None
    with run.failure_caught(), run.progress.rehearsing():
        result = run.call(torch.no_grad()(lambda: entry(*earlier.args, **earlier.kwargs)))
    if run.failure is not None:
        return None
    field, cache = _returned_cache(result)
    if not any(True for _ in tensors_by_path(cache)):
        raise _NoCache("this one returns none")
    _compact(run, cache)
    taker = _taker(signature, field)
    # peft's wrapper adds its learnt prompt to each call, and `generate` to the first one only.
    adapter: Any = getattr(entry, "active_peft_config", None)
    learnt = adapter.num_virtual_tokens if getattr(adapter, "is_prompt_learning", False) else 0
    if learnt:
        run.subject.entry = inner
    if hasattr(cache, "get_seq_length") and learnt:
        context = cache.get_seq_length()
    masked = new + context * run.conditions.masks_cover_context
    longer = {name: _resized(run, tensors[name], masked) for name in masks}
    encoded = encoders_result(result, signature.parameters)
    for states, *_ in encoded.values() if learnt else ():
        for name, mask in given.items():
            if is_mask(name) and name not in tensors and isinstance(mask, Fake):
                longer[name] = _resized(run, mask, states.shape[1])
    return arguments_with({taker: cache, **longer, **encoded}), taker
