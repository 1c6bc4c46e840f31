"""The keywords of `serving`, and their checks. Nothing here needs the model."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from numbers import Real
from typing import TYPE_CHECKING, Any, TypedDict

from fxsum._utils import limits
from fxsum._utils.numbers import whole_number
from fxsum.errors import FxsumError, bad_option, did_you_mean, named
from fxsum.hardware.gpus import as_gpu
from fxsum.plans.options import OPTIONS
from fxsum.simulate.engine.layout import Layout
from fxsum.simulate.engine.settings import MEMORY_UTILIZATION, Settings, default_limits

if TYPE_CHECKING:
    import torch

_MOST = {
    "seq": limits.SERVED_TOKENS,
    "generate": limits.SERVED_TOKENS,
    "max_batched_tokens": limits.SERVED_TOKENS,
    "max_sequences": limits.SERVED_SEQUENCES,
    **dict.fromkeys(Layout._fields, limits.SERVING_DEVICES),
}
_AMOUNTS = {
    "price": "what one GPU costs for an hour, such as 2.5",
    "max_ttft": "seconds, such as 0.5",
    "max_tpot": "seconds, such as 0.05",
    "memory_utilization": "a share above 0 and at most 1, such as 0.9",
}
_CACHE_DTYPES = {
    **dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "float8_e4m3fn", "float8_e5m2"), "fp8"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "fp16"), "float16"),
    "auto": None,
}


class ServingOptions(TypedDict, total=False):
    dtype: torch.dtype | str | None
    quantize: str | None
    cache_dtype: torch.dtype | str | None
    tensor_parallel: int | None
    expert_parallel: int | None
    pipeline_parallel: int | None
    devices: int | None
    memory_utilization: float | None
    max_batched_tokens: int | None
    max_sequences: int | None
    price: float | None
    max_ttft: float | None
    max_tpot: float | None


def _value_of(option: str, value: Any) -> Any:
    if option in _MOST:
        if whole_number(option, value) > _MOST[option]:
            raise bad_option(option, value, "is past the limit", f"at most {_MOST[option]:,}")
        return int(value)
    if option in _AMOUNTS:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        most = 1 if option == "memory_utilization" else inf
        if not (is_number and 0 <= value <= most and value < inf and (value or option == "price")):
            raise bad_option(option, value, "is out of range", _AMOUNTS[option])
        return float(value)
    if option == "cache_dtype":
        if (name := str(value).lower().removeprefix("torch.")) not in _CACHE_DTYPES:
            raise bad_option(option, value, "is no dtype of a cache", "fp8, bfloat16 or float16")
        return _CACHE_DTYPES[name]
    return as_gpu(value) if option == "gpu" else OPTIONS[option].check(option, value)


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are set, or raise an error that names the one at fault."""
    needed = {"gpu": "h100", "seq": 8192, "generate": 1024}
    known = [*needed, *ServingOptions.__annotations__]
    for name in given:
        if name not in known:
            hint = f"{did_you_mean(name, known)} The options are {', '.join(known)}."
            raise FxsumError(f"{name}= is not an option of serving.{hint}", option=name)
    for name, example in needed.items():
        if given.get(name) is None:
            message = f"serving needs {named(name)}. Pass one such as {named(name, example)}."
            raise FxsumError(message, option=name)
    values = {name: _value_of(name, value) for name, value in given.items() if value is not None}
    return {name: value for name, value in values.items() if value is not None}


def layout_of(options: Mapping[str, Any]) -> Layout | None:
    """Return the layout that the options ask for, or None if they leave it open."""
    counts = {name: options[name] for name in Layout._fields if name in options}
    if not counts:
        return None
    # Spread experts need as many GPUs. Whichever count is not given makes up for them.
    spread = counts.get("expert_parallel", 1)
    counts.setdefault("tensor_parallel", max(spread // counts.get("devices", 1), 1))
    counts.setdefault("devices", max(spread // counts["tensor_parallel"], 1))
    return Layout(**counts)


def settings_of(options: Mapping[str, Any]) -> Settings:
    """Fill in vLLM's defaults. The cache's dtype stays blank unless it is given."""
    tokens, sequences = default_limits(options["gpu"])
    tokens = options.get("max_batched_tokens", max(tokens, options.get("max_sequences", 0)))
    sequences = options.get("max_sequences", min(sequences, tokens))
    if sequences > tokens:
        raise FxsumError(
            f"{named('max_sequences', sequences)} is more than "
            f"{named('max_batched_tokens', tokens)}, and each sequence needs a token of a step.",
            option="max_sequences",
        )
    layout = layout_of(options) or Layout()
    if sequences * layout.coupled > limits.SERVED_SEQUENCES:
        raise FxsumError(
            f"{layout.coupled:,} replicas that share their experts would run more sequences in a "
            f"step than the limit of {limits.SERVED_SEQUENCES:,}. Lower {named('max_sequences')}.",
            option="max_sequences",
        )
    return Settings(
        options["gpu"],
        options["seq"],
        options["generate"],
        options.get("cache_dtype", ""),
        options.get("memory_utilization", MEMORY_UTILIZATION),
        tokens,
        sequences,
        options.get("price"),
    )
