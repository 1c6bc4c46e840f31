"""One cost as a bar for each layer. The bars add up to the total."""

from __future__ import annotations

from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fxsum._utils.units import unit_for
from fxsum.dag.measurements import Measurements
from fxsum.views.charts.style import literal, new_chart
from fxsum.views.diagram.flow import family_of_part
from fxsum.views.diagram.palette import Swatch, swatch_of
from fxsum.views.options import View
from fxsum.views.outline.cells import HEADINGS, format_figure
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT
from fxsum.views.outline.rows import opened_for, paths_of, tree_rows

_TREE_ROWS, _MOST_BARS = 30, 80
_LEAST_SHARE = 0.005
_LONG_NAME, _LONGEST_NAME = 24, 40


class _Bar(NamedTuple):
    name: str
    figure: float
    swatch: Swatch


def _shortened(path: str, paths: list[str]) -> str:
    """Drop a long name's first pieces, for as long as the rest tells it from the others."""
    name = path
    while len(name) > _LONG_NAME and "." in name:
        rest = name.partition(".")[2]
        if any(other != path and other.endswith(f".{rest}") for other in paths[:_MOST_BARS]):
            break
        name = rest
    return path if name == path and len(path) <= _LONGEST_NAME else f"…{name[-_LONGEST_NAME:]}"


def _bars(outline: Outline, cost: str, view: View) -> list[_Bar]:
    """Return a bar for each closed row of the tree, and one for all the slight ones."""
    opened = opened_for(outline, view, _TREE_ROWS)
    rows, bars = tree_rows(outline, opened), []
    paths = paths_of(rows)
    for row, path in zip(rows, paths, strict=True):
        if row.part not in opened and (figure := row.in_all[AT[cost]]):
            name = _shortened(path, paths)
            count = row.times * row.part.count
            family = family_of_part(outline.measurements.nodes, row.part)
            bars.append(_Bar(literal(name) + f" ×{count}" * (count > 1), figure, swatch_of(family)))
    ranked = sorted(range(len(bars)), key=lambda at: -bars[at].figure)
    least = _LEAST_SHARE * outline.root.figures[AT[cost]] * view.fitted
    slight = {at for rank, at in enumerate(ranked) if rank >= _MOST_BARS or bars[at].figure < least}
    if len(slight) < 2:
        return bars
    rest = _Bar(f"{len(slight):,} others", sum(bars[at].figure for at in slight), swatch_of(""))
    return [*(bar for at, bar in enumerate(bars) if at not in slight), rest]


def draw(measurements: Measurements, cost: str, view: View) -> Figure:
    outline = Outline(measurements, fold=view.fold, focus=view.focus, cost=cost)
    bars, total = _bars(outline, cost, view), outline.root.figures[AT[cost]]
    subject = f"{HEADINGS[cost]}, {format_figure(cost, total)} in "
    subject += literal(view.focus) if view.focus else "all"
    figure, axes = new_chart(measurements, subject, 1.0 + 0.125 * len(bars))
    factor, unit = unit_for(cost, max((bar.figure for bar in bars), default=0))
    drawn = axes.barh(
        range(len(bars)),
        [bar.figure / factor for bar in bars],
        color=[bar.swatch.line for bar in bars],
        height=0.75,
    )
    axes.bar_label(drawn, [f"{bar.figure / total:.1%}" for bar in bars], padding=2, fontsize=6)
    axes.set_yticks(range(len(bars)), [bar.name for bar in bars])
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(max(len(bars), 1) - 0.4, -0.6)
    axes.margins(x=0.2)
    axes.set_xlabel(HEADINGS[cost] + f" ({unit})" * bool(unit))
    swatches = dict.fromkeys(bar.swatch for bar in bars)
    keys = [Patch(color=swatch.line, label=swatch.name) for swatch in swatches]
    figure.legend(handles=keys, loc="outside lower center", ncols=4)
    return figure
