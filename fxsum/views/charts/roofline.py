"""Each operation's estimated rate against its FLOPs for each byte, under the GPU's limits."""

from __future__ import annotations

from collections import defaultdict

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fxsum._utils.units import format_rate
from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError, named
from fxsum.views.charts.style import literal, new_chart
from fxsum.views.diagram.palette import INK, MUTED, Swatch, swatch_of

_SMALLEST_MARK, _MARK_OF_ALL = 4, 500  # areas, in square points
_LEAST_SHARE = 0.001  # of the time; slighter operations would only stretch the axes


def _points(measurements: Measurements) -> dict[Swatch, list[tuple[float, float, float]]]:
    """Return the FLOPs a byte, TFLOP/s and seconds of each group of alike operations."""
    times: dict[tuple[Swatch, int, int], list[float]] = defaultdict(list)
    for node in measurements.nodes:
        kernels = node["kernels"] + node["backward_kernels"]
        flops = sum(2 * kernel.macs + kernel.flops for kernel in kernels)
        moved = sum(kernel.read_bytes + kernel.written_bytes for kernel in kernels)
        if flops and moved and node["seconds"] and node["family"] != "collective":
            times[swatch_of(node["family"]), flops, moved].append(node["seconds"])
    points = defaultdict(list)
    for (swatch, flops, moved), seconds in times.items():
        if sum(seconds) < _LEAST_SHARE * measurements.totals.seconds:
            continue
        work = flops * len(seconds) * measurements.settings["accumulation"]
        points[swatch].append((flops / moved, work / sum(seconds) / 1e12, sum(seconds)))
    return points


def draw(measurements: Measurements) -> Figure:
    estimate = measurements.estimate
    if not (estimate and estimate.peak_tflops and estimate.bandwidth_gb_s):
        raise FxsumError(
            "A roofline needs times. Make the report with an input and " + named("gpu") + ".",
            option="gpu",
        )
    figure, axes = new_chart(measurements, f"roofline on {literal(estimate.gpu)}", 2.7)
    points, whole = _points(measurements), measurements.totals.seconds
    for swatch, group in points.items():
        intensities, rates, seconds = zip(*group, strict=True)
        areas = [_SMALLEST_MARK + _MARK_OF_ALL * own / whole for own in seconds]
        axes.scatter(intensities, rates, areas, color=swatch.line, alpha=0.7, linewidths=0)
    slope = estimate.bandwidth_gb_s / 1000
    ridge = estimate.peak_tflops / slope
    spread = [ridge, *(point[0] for group in points.values() for point in group)]
    corners = [min(spread) / 2, ridge, max(spread) * 3]
    axes.plot(corners, [slope * min(corner, ridge) for corner in corners], color=INK, linewidth=1)
    axes.set(xscale="log", yscale="log", xlabel="FLOPs for each byte", ylabel="Estimated TFLOP/s")
    axes.margins(y=0.1)
    limits = f"{estimate.bandwidth_gb_s:,.0f} GB/s, {format_rate(estimate.peak_tflops)} TFLOP/s"
    phase = " of the prefill" if measurements.generation else ""
    axes.set_title(f"Roof: {limits}. Area is time{phase}.", fontsize=7, color=MUTED)
    keys = [Line2D([], [], ls="", marker="o", ms=4, color=s.line, label=s.name) for s in points]
    figure.legend(handles=keys, loc="outside lower center", ncols=4)
    return figure
