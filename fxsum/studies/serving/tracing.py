"""Traces one short prompt, from which an engine's steps follow at any length."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from fxsum._utils.signatures import base_model, named_parameters
from fxsum.dag.kernels import HALVES
from fxsum.errors import TraceError, bad_option
from fxsum.hardware.gpus import Gpu
from fxsum.model.inputs import Arguments
from fxsum.model.subject import runnable
from fxsum.pipeline import Analyst
from fxsum.plans.checking import checked
from fxsum.report import measurements_of
from fxsum.simulate.engine.decoder import Decoder
from fxsum.simulate.engine.mixers import no_decoder
from fxsum.simulate.engine.reading import decoder_of
from fxsum.spec import Spec, dtype_name
from fxsum.tracing.generating.calls import calls_of
from fxsum.tracing.generating.encoders import DECODERS_TOKENS
from fxsum.what_if.quantisation.recipes import stated_in

# Primes, which no other size of a model is likely to equal.
_TOKENS, _TOKENS_IF_SPARSE = 13, 8191
_POSITIONS = ("max_position_embeddings", "n_positions")


class Traced(NamedTuple):
    decoder: Decoder
    cache_dtype: str  # as the checkpoint has it
    positions: int | None  # the longest sequence that the config allows
    doubts: tuple[str, ...]  # why the trace is not exact


def _configs(model: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the values of a model's config, and of that for its text."""
    config = getattr(model, "config", None)
    for each in config, getattr(config, "text_config", None):
        yield getattr(each, "__dict__", {})


def _has_fp8_cache(config: Mapping[str, Any]) -> bool:
    quantisation = stated_in(config) or {}
    scheme = quantisation.get("kv_cache_scheme") or quantisation.get("kv_cache_quant_algo")
    if isinstance(scheme, Mapping):
        return scheme.get("num_bits") == 8 and scheme.get("type", "float") == "float"
    return str(scheme).upper() == "FP8"


def _engine_dtype(model: Any, gpu: Gpu) -> str | None:
    """Return what vLLM would cast a model to, or None if the GPU runs it in half precision."""
    sizes = Counter[str]()
    for weight in model.parameters() if isinstance(model, nn.Module) else ():
        if not nn.parameter.is_lazy(weight) and dtype_name(weight.dtype) in (*HALVES, "float32"):
            sizes[dtype_name(weight.dtype)] += weight.numel()
    supported = [name for name in ("bfloat16", "float16") if getattr(gpu, f"{name}_tflops")]
    own = max(sizes, key=sizes.__getitem__, default=None)
    return None if own in supported else next(iter(supported), "float32")


def traced(model: object, gpu: Gpu, dtype: torch.dtype | None, quantize: str | None) -> Traced:
    entry, analyst = runnable(model), Analyst()
    name = getattr(entry, "__name__", type(entry).__name__)
    if dtype is not None and dtype_name(dtype) not in (*HALVES, "float32"):
        expected = "bfloat16, float16 or float32"
        raise bad_option("dtype", dtype_name(dtype), "is none that an engine runs in", expected)
    if DECODERS_TOKENS in named_parameters(base_model(entry)):
        raise no_decoder(name, "it has an encoder")
    plan = checked({"dtype": dtype or _engine_dtype(entry, gpu), "quantize": quantize})

    def read(tokens: int) -> tuple[Decoder, tuple[str, ...]]:
        prompt = calls_of(entry, Arguments((Spec((1, tokens), torch.long),), {})).prefill
        try:
            found = measurements_of(analyst.report(model, prompt, plan))
        except TraceError as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise no_decoder(name, f"a prompt of {tokens} tokens fails in it ({cause})") from error
        doubts = [str(note) for note in found.notes if note.inexact]
        if found.buffer_bytes > found.totals.param_bytes:
            doubts.insert(0, "most of its bytes are buffers, and only parameters are counted.")
        if not found.cache_bytes:
            doubts.insert(0, "it returns no cache, so each attention is taken to keep every token.")
        return decoder_of(found, tokens), tuple(doubts)

    decoder, doubts = read(_TOKENS)
    if decoder.is_sparse:  # a short prompt is selected whole, and shows no ratio of compression
        decoder, doubts = read(_TOKENS_IF_SPARSE)
    configs = list(_configs(entry))
    stated = (config.get(key) for config in configs for key in _POSITIONS)
    return Traced(
        decoder,
        "fp8" if any(map(_has_fp8_cache, configs)) else decoder.dtype,
        next((count for count in stated if type(count) is int and count > 0), None),
        doubts,
    )
