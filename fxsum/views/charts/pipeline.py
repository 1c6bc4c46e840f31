"""A pipeline's schedule: each stage's forward and backward turns over one step."""

from __future__ import annotations

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fxsum._utils.units import format_seconds, unit_for
from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError, named
from fxsum.simulate.cluster.schedules import Durations, Schedule, played
from fxsum.views.charts.style import literal, new_chart
from fxsum.views.diagram.palette import MUTED
from fxsum.views.outline.cells import format_share

# A stage's chunks take the two shades in turn.
_FILLS = {True: ("#56b4e9", "#0072b2"), False: ("#f3c565", "#d55e00")}
_UPDATE_FILL = "#b8bec7"
_MOST_TURNS = 40_000
_NARROWEST_NUMBERED, _NARROWEST_OUTLINED = 0.018, 0.004  # of the step


def draw(measurements: Measurements) -> Figure:
    estimate, stages = measurements.estimate, measurements.stages
    if not (estimate and estimate.seconds and stages[1:]):
        raise FxsumError(
            f"This chart needs a report with {named('pipeline_parallel')} and {named('gpu')}.",
            option="plot",
        )
    schedule = Schedule.of(measurements.settings)
    if 2 * schedule.batches * schedule.chunks * schedule.stages > _MOST_TURNS:
        message = f"The schedule is past the limit of {_MOST_TURNS:,} turns for a chart."
        raise FxsumError(f"{message} Lower {named('accumulation')}.", option="plot")
    chunks = [stage.chunks[lap] for lap in range(schedule.chunks) for stage in stages]
    durations = Durations(*zip(*(chunk.seconds for chunk in chunks), strict=True))
    height = min(1.1 + 0.2 * len(stages), 5.0)
    figure, axes = new_chart(measurements, f"{literal(schedule.name)} schedule", height)
    factor, unit = unit_for("seconds", estimate.seconds)
    for number, turns in enumerate(played(schedule, durations)):
        spans = [(start / factor, (stop - start) / factor) for _, start, stop in turns]
        fills = [_FILLS[it.is_forward][it.chunk // len(stages) % 2] for it, _, _ in turns]
        narrowest = min(width for _, width in spans) * factor / estimate.seconds
        spans.append((turns[-1].stop / factor, stages[number].tail_seconds / factor))
        outline = 0.3 if narrowest > _NARROWEST_OUTLINED else 0
        axes.broken_barh(
            spans, (number - 0.4, 0.8), fc=[*fills, _UPDATE_FILL], ec="white", lw=outline
        )
        for action, start, stop in turns if narrowest > _NARROWEST_NUMBERED else ():
            middle = (start + stop) / 2 / factor
            axes.text(middle, number, str(action.batch), ha="center", va="center", fontsize=4.5)
    axes.set(xlabel=f"Time ({unit})", ylabel="Stage", xlim=(0, estimate.seconds / factor))
    axes.set_yticks(range(0, len(stages), -(-len(stages) // 16)))
    axes.invert_yaxis()
    step = f"{format_seconds(estimate.seconds)} on {literal(estimate.gpu)}"
    shades = "; shades are chunks" if schedule.chunks > 1 else ""
    bubble = format_share(estimate.bubble or 0)
    axes.set_title(f"{step}, {bubble} bubble{shades}", fontsize=7, color=MUTED)
    names = {
        "forward": _FILLS[True][0],
        "backward": _FILLS[False][0],
        "sync and update": _UPDATE_FILL,
    }
    keys = [Patch(fc=fill, label=name) for name, fill in names.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=3)
    return figure
