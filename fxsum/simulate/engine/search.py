"""Chooses layouts: the fewest GPUs that fit, or the most tokens within limits on latency."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from fxsum.simulate.engine.decoder import Decoder
from fxsum.simulate.engine.deployment import Deployment, Load
from fxsum.simulate.engine.layout import Layout, fault_of
from fxsum.simulate.engine.settings import Settings

_MOST_TENSOR, _MOST_STAGES = 8, 16
_RANKED_DEPTHS = 2  # the counts of stages that are ranked, from the fewest that fit


class Limits(NamedTuple):
    ttft_seconds: float | None = None
    tpot_seconds: float | None = None

    def allow(self, load: Load) -> bool:
        is_prompt = load.ttft_seconds <= (self.ttft_seconds or inf)
        return is_prompt and load.tpot_seconds <= (self.tpot_seconds or inf)


class Ranked(NamedTuple):
    deployment: Deployment
    load: Load  # the highest within the limits, or that of one client if none is
    is_within: bool

    @property
    def tokens_per_gpu(self) -> float:
        return self.load.tokens_per_second / self.deployment.layout.gpus


def _deployed(decoder: Decoder, layouts: Iterable[Layout], settings: Settings) -> list[Deployment]:
    allowed = (layout for layout in layouts if fault_of(decoder, layout) is None)
    return [Deployment(decoder, layout, settings) for layout in allowed]


def _growing(decoder: Decoder, settings: Settings) -> list[Deployment]:
    """List layouts by size, as vLLM advises: tensor parallelism in a machine, and then stages."""
    counts = range(1, min(_MOST_TENSOR, settings.gpu.gpus_per_machine) + 1)
    found = _deployed(decoder, (Layout(n) for n in counts if n.bit_count() == 1), settings)
    widest = found[-1].layout.tensor_parallel
    deeper = (Layout(widest, pipeline_parallel=n) for n in range(2, _MOST_STAGES + 1))
    return found + _deployed(decoder, deeper, settings)


def smallest(decoder: Decoder, settings: Settings) -> Deployment:
    """Return the layout with the fewest GPUs in which a request fits, or else the largest."""
    growing = _growing(decoder, settings)
    return next((each for each in growing if each.fits), growing[-1])


def candidates(decoder: Decoder, settings: Settings) -> list[Deployment]:
    """List the layouts that fit and are worth ranking. More replicas change nothing for a GPU."""
    fitting = [each.layout for each in _growing(decoder, settings) if each.fits]
    depths = sorted({layout.pipeline_parallel for layout in fitting})
    depths = depths[: 1 if 1 in depths else _RANKED_DEPTHS]
    layouts: list[Layout] = []
    for layout in (each for each in fitting if each.pipeline_parallel in depths):
        tensor, stages = layout.tensor_parallel, layout.pipeline_parallel
        layouts += layout, layout._replace(expert_parallel=tensor)
        if decoder.experts and stages == 1:  # attention in replicas, which share the experts
            layouts.append(Layout(expert_parallel=tensor, devices=tensor))
    return [each for each in _deployed(decoder, dict.fromkeys(layouts), settings) if each.fits]


def _best_load(deployment: Deployment, limits: Limits) -> Ranked:
    counts = range(1, deployment.most_running + 1)  # a queue adds no tokens
    most = bisect_left(counts, True, key=lambda count: not limits.allow(deployment.at(count)))
    return Ranked(deployment, deployment.at(max(most, 1)), most > 0)


def ranked(deployments: Iterable[Deployment], limits: Limits) -> list[Ranked]:
    """Order layouts by their tokens a second for each GPU. Those that miss the limits come last."""

    def rank(each: Ranked) -> tuple[bool, float]:
        return (
            not each.is_within,
            -each.tokens_per_gpu if each.is_within else each.load.tpot_seconds,
        )

    return sorted((_best_load(deployment, limits) for deployment in deployments), key=rank)
