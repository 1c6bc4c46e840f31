"""Memory over a call or a step, stacked by kind."""

from __future__ import annotations

from matplotlib.figure import Figure

from fxsum._utils.units import format_bytes, unit_for
from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError
from fxsum.views.charts.style import literal, new_chart
from fxsum.views.diagram.palette import INK, MUTED, SKIP
from fxsum.views.outline.memory import ALLOWANCE, FILLS, memory_curve, verdict_of

_NARROWEST_NAMED = 0.08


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
    peak = curve.moments[curve.peak].total
    top = max(peak + curve.allowance, curve.limit or 0)
    factor, unit = unit_for("_bytes", top)
    sizes = [(*moment.sizes, curve.allowance) for moment in (*curve.moments, curve.moments[-1])]
    bands = {
        kind: [size / factor for size in band]
        for kind, band in zip([*curve.kinds, ALLOWANCE], zip(*sizes, strict=True), strict=True)
        if any(band)
    }
    if bands:
        fills = [FILLS[kind] for kind in bands]
        axes.stackplot(
            curve.edges, *bands.values(), labels=[*bands], colors=fills, step="post", lw=0
        )
        figure.legend(loc="outside lower center", ncols=3)
    middle = (curve.edges[curve.peak] + curve.edges[curve.peak + 1]) / 2
    axes.plot(middle, peak / factor, "o", color=INK, markersize=2.5, clip_on=False)
    if curve.allowance:  # a short peak is too thin to show how high the band reaches
        span = peak / factor, (peak + curve.allowance) / factor
        axes.plot([middle] * 2, span, "_-", color=INK, linewidth=0.7, markersize=5, markevery=[1])
    remark = f"Peak {format_bytes(peak)} (dot)"
    if measurements.estimate is not None:
        remark += f"\n{literal(verdict_of(measurements.estimate))}"
    if curve.limit is not None:
        axes.axhline(curve.limit / factor, color=SKIP, linestyle="--", linewidth=0.9)
        remark += " (dashed)"
    axes.set_title(remark, fontsize=7, color=MUTED, wrap=True)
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
