"""Memory over a call or a step, stacked by kind."""

from __future__ import annotations

from matplotlib.figure import Figure

from fxsum._utils.units import format_bytes, unit_for
from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError
from fxsum.views.charts.style import literal, new_chart
from fxsum.views.diagram.palette import INK, KIND_FILLS, MUTED, SKIP
from fxsum.views.outline.memory import memory_curve

_NARROWEST_NAMED = 0.08
_FARTHEST_LIMIT = 4  # times the peak; beyond it, the GPU's line would flatten the chart


def draw(measurements: Measurements) -> Figure:
    curve = memory_curve(measurements)
    if curve is None:
        raise FxsumError("A plot of memory needs a call. Make the report with an input.")
    if not curve.is_whole:
        raise FxsumError(
            "A plot of memory needs the step's timeline, which a report that fxsum 0.1 saved "
            "lacks. Analyse the model again."
        )
    figure, axes = new_chart(measurements, "memory", 2.4)
    top, estimate = curve.moments[curve.peak].total, measurements.estimate
    factor, unit = unit_for("_bytes", top)
    sizes = [moment.sizes for moment in (*curve.moments, curve.moments[-1])]
    bands = {
        kind: [size / factor for size in band]
        for kind, band in zip(curve.kinds, zip(*sizes, strict=True), strict=True)
        if any(band)
    }
    if bands:
        fills = [KIND_FILLS[kind] for kind in bands]
        axes.stackplot(
            curve.edges, *bands.values(), labels=[*bands], colors=fills, step="post", lw=0
        )
        figure.legend(loc="outside lower center", ncols=3)
    middle = (curve.edges[curve.peak] + curve.edges[curve.peak + 1]) / 2
    axes.plot(middle, top / factor, "o", color=INK, markersize=2.5, clip_on=False)
    remark = f"Peak {format_bytes(top)}"
    if estimate is not None:
        gpu = f"{literal(estimate.gpu)} has {format_bytes(estimate.usable_bytes)}"
        remark += f" (dot); {gpu}"
        if estimate.usable_bytes <= _FARTHEST_LIMIT * top:
            axes.axhline(estimate.usable_bytes / factor, color=SKIP, linestyle="--", linewidth=0.9)
            top, remark = max(top, estimate.usable_bytes), f"{remark} (dashed)"
    axes.set_title(remark, fontsize=7, color=MUTED)
    for stretch in curve.stretches[1:]:
        axes.axvline(stretch.left, color=MUTED, linewidth=0.5, linestyle=":")
    named = [item for item in curve.stretches if item.right - item.left >= _NARROWEST_NAMED]
    axes.set_xticks(
        [(item.left + item.right) / 2 for item in named], [item.phase for item in named]
    )
    axes.tick_params(axis="x", length=0)
    axes.set(xlim=(0, 1), ylim=(0, 1.06 * (top or 1) / factor), ylabel=f"Memory ({unit})")
    axes.set_xlabel("Operations, in their order")
    return figure
