"""`serving`: from a model and options to a `Serving`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from fxsum.hardware.gpus import Gpu
from fxsum.simulate.engine import search
from fxsum.simulate.engine.deployment import Deployment
from fxsum.simulate.engine.layout import fault_of
from fxsum.studies.serving.options import ServingOptions, checked, layout_of, settings_of
from fxsum.studies.serving.result import Serving
from fxsum.studies.serving.tracing import Traced, traced
from fxsum.views.text.serving import Answer

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fxsum.api import Model

_DOUBTS_LISTED = 3


def _notes(found: Traced, deployment: Deployment) -> Iterator[str]:
    length, layout = deployment.settings.length, deployment.layout
    for doubt in found.doubts[:_DOUBTS_LISTED]:
        yield f"Not exact: {doubt}"
    if found.decoder.is_sparse:
        yield "Its attention is sparse or compressed, for which no published run was checked."
    if found.positions and length > found.positions:
        yield (
            f"A request has {length:,} tokens, and the config allows {found.positions:,}. vLLM "
            "refuses that unless the model's positions are extended."
        )
    if layout.expert_parallel not in (1, layout.tensor_parallel * layout.devices):
        yield "vLLM spreads experts over all the GPUs of a stage, and has no flag for fewer."


def served(found: Traced, options: Mapping[str, Any], source: str = "MODEL") -> Serving:
    """Choose a layout, unless checked options give one. `source` is the model's name for vLLM."""
    decoder, settings, layout = found.decoder, settings_of(options), layout_of(options)
    settings = settings._replace(cache_dtype=settings.cache_dtype or found.cache_dtype)
    if layout and (fault := fault_of(decoder, layout)):
        raise fault
    chosen = Deployment(decoder, layout, settings) if layout else search.smallest(decoder, settings)
    limits, ranking = search.Limits(options.get("max_ttft"), options.get("max_tpot")), []
    if any(limits) and chosen.fits:
        rivals = [chosen] if layout else search.candidates(decoder, settings)
        ranking = search.ranked(rivals, limits)
        chosen = ranking[0].deployment
    notes = tuple(_notes(found, chosen))
    return Serving(Answer(chosen, limits, ranking, notes, source, options.get("quantize")))


def serving(
    model: Model,
    /,
    *,
    gpu: str | os.PathLike[str] | Gpu,
    seq: int,
    generate: int,
    **options: Unpack[ServingOptions],
) -> Serving:
    """Estimate how an engine would serve requests with `seq` tokens of prompt and `generate` new.

    Print the result for a table over concurrency. An option that is None has vLLM's default.

        found = fxsum.serving(model, gpu="h100", seq=8192, generate=1024)
        found.max_concurrency, found.at(32).tpot_seconds

    Options:
        dtype, quantize: as for `analyze`. A float32 model is served in half precision by default.
        cache_dtype: "fp8", for the keys and values.
        tensor_parallel, pipeline_parallel, devices: the layout, where `devices` counts replicas.
            With none of these or the next, it is the fewest GPUs that fit.
        expert_parallel: the GPUs over which whole experts are spread.
        memory_utilization: the share of a GPU's memory that the engine takes.
        max_batched_tokens, max_sequences: the most of each in one step.
        price: of one GPU for an hour.
        max_ttft, max_tpot: limits in seconds. With no layout, the one that gives the most tokens
            for each GPU within them is chosen.

    Raises:
        FxsumError: for a model that is no decoder, or any other bad input.
    """
    given = checked({"gpu": gpu, "seq": seq, "generate": generate, **options})
    return served(traced(model, given["gpu"], given.get("dtype"), given.get("quantize")), given)
