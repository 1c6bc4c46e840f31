"""Where a pipeline cuts a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fxsum.errors import FxsumError, named
from fxsum.plans.plan import Plan
from fxsum.simulate.cluster.parts import Part


def _for_equal_time(seconds: Sequence[float], count: int) -> list[int]:
    """Return where each chunk starts. From the last on, each takes its share of what is left."""
    starts, stop, left = [], len(seconds), sum(seconds)
    for chunks in range(count, 1, -1):
        start, own = stop - 1, seconds[stop - 1]
        while start > chunks - 1 and own + seconds[start - 1] / 2 <= left / chunks:
            start -= 1
            own += seconds[start]
        starts.append(start)
        stop, left = start, left - own
    return [0, *reversed(starts)]


def chunks_of(
    parts: Sequence[Part], plan: Plan, seconds_of: Callable[[Part], float]
) -> list[Sequence[Part]]:
    """Cut a model into the chunks of all stages, in the order that they run."""
    stages, count = plan.mesh.pipeline, plan.mesh.pipeline * plan.virtual_stages
    blocks = [place for place, part in enumerate(parts) if part.block]
    if count > 1 and (len(blocks) < stages or len(parts) < count):
        wanted = f"{stages} stages" + (
            f" of {plan.virtual_stages} chunks" if count > stages else ""
        )
        raise FxsumError(
            f"{named('pipeline_parallel')} cannot divide {len(blocks)} repeated blocks, or layers, "
            f"into {wanted}. Pass fewer.",
            option="pipeline_parallel",
        )
    if plan.framework.has_even_stages and blocks and len(blocks) % count == 0:
        starts = [0, *blocks[:: len(blocks) // count][1:]]
    else:
        starts = _for_equal_time(list(map(seconds_of, parts)), count)
    return [parts[start:stop] for start, stop in zip(starts, [*starts[1:], None], strict=True)]
