"""What a report says of several devices: their layout, each stage's memory, and where time goes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from itertools import groupby
from operator import attrgetter, itemgetter

from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Estimate
from fxsum.errors import printable
from fxsum.plans.mesh import Mesh
from fxsum.views.outline.cells import format_share

_LEAST_SHARE = 0.0005
_MOST_STAGES_LISTED = 16


def layout_phrases(measurements: Measurements) -> list[str]:
    """Say how the model is spread, and which device the figures are for."""
    settings, mesh, phrases = measurements.settings, Mesh.of(measurements.settings), []
    if mesh.tensor > 1:
        kind = "tensor and sequence" if settings["sequence_parallel"] else "tensor"
        phrases.append(f"one device of {mesh.tensor} in {kind} parallel")
    if measurements.split:
        phrases.append(f"which splits {printable(measurements.split)}")
    if mesh.context > 1:
        phrases.append(f"1/{mesh.context} of each sequence")
    if mesh.expert > 1:
        phrases.append(f"1/{mesh.expert} of the experts")
    if mesh.replicas > 1:
        phrases.append(f"one of {mesh.replicas:,} with {printable(str(mesh.sharding))}")
    if mesh.pipeline > 1 and (stages := measurements.stages):
        top = stages.index(max(stages, key=attrgetter("peak_bytes")))
        chunks = f" of {count} chunks" if (count := settings["virtual_stages"]) > 1 else ""
        phrases.append(f"{mesh.pipeline} stages{chunks} under {printable(settings['schedule'])}")
        phrases.append(f"all stages' work and stage {top}'s bytes")
    return phrases


def stage_phrases(measurements: Measurements, size: Callable[[int], str]) -> list[str]:
    """Give each stage's blocks and peak. Of many stages, neighbours with as many share a phrase."""
    stages, phrases = list(enumerate(measurements.stages)), []
    is_long = len(stages) > _MOST_STAGES_LISTED
    for _, group in groupby(stages, lambda item: item[1].blocks if is_long else item[0]):
        (first, stage), *rest = group
        peaks = [stage.peak_bytes, *(other.peak_bytes for _, other in rest)]
        name = f"{first}-{rest[-1][0]}" if rest else str(first)
        peak = f"{size(min(peaks))} to {size(max(peaks))}" if rest else size(peaks[0])
        phrases.append(
            f"{name}: {peak} with {stage.blocks} block{'' if stage.blocks == 1 else 's'}"
        )
    return phrases if stages[1:] else []


def cause_phrases(estimate: Estimate) -> list[str]:
    causes = asdict(estimate.causes) if estimate.causes else {}
    shares = {name: seconds / (estimate.seconds or 1) for name, seconds in causes.items()}
    return [
        f"{name.replace('_', ' ')} {format_share(share)}"
        for name, share in shares.items()
        if share >= _LEAST_SHARE
    ]


def moved_bytes(measurements: Measurements) -> int:
    """Count what a device sends in a call, or in the last micro-batch of a step."""
    moved: int = sum(map(itemgetter("moved_bytes"), measurements.nodes))
    for stage in sorted(measurements.stages, key=lambda stage: -stage.peak_bytes)[:1]:
        moved += sum(kernel.moved_bytes for kernel in stage.forward + stage.backward + stage.after)
        moved += sum(2 * chunk.sent_bytes for chunk in stage.chunks if measurements.stages[1:])
    return moved
