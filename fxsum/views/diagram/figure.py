"""The paper style: the most detailed figure of a model that fits a page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError, named
from fxsum.views.diagram.engine import Diagram
from fxsum.views.diagram.page.canvas import Canvas
from fxsum.views.diagram.page.column import column_of
from fxsum.views.diagram.page.panel import Panel, opened
from fxsum.views.diagram.page.printing import printed
from fxsum.views.diagram.page.ranked import ranked
from fxsum.views.diagram.page.sheet import arrangements, fits, framed, misfit, scale_of
from fxsum.views.diagram.page.ushape import u_of
from fxsum.views.diagram.palette import heat_fill
from fxsum.views.diagram.paper.grouping import closed_at, squeezed, with_runs
from fxsum.views.diagram.paper.insets import insets_of
from fxsum.views.diagram.paper.layers import Layer
from fxsum.views.diagram.paper.model import Model
from fxsum.views.options import View, modules_to_expand
from fxsum.views.outline import facts
from fxsum.views.outline.cells import HEADINGS, format_figure

_MOST_IN_PLACE, _MOST_BOXES, _MOST_RANKED, _MOST_INSETS, _MOST_STRIPS = 3, 120, 60, 6, 6


class _Pages:
    """Yields a model's possible pages, from the most detailed to the coarsest."""

    def __init__(self, model: Model, view: View) -> None:
        self._model, self._view = model, view
        self._expanded = modules_to_expand(model.measurements, view.expand or ())

    def _drawings(self, panel: Panel) -> Iterator[Canvas]:
        """Yield a panel as a U or in ever more strips, or failing those as `dot` would draw it."""
        direction = self._view.direction
        if len(panel.layers) > _MOST_BOXES:
            return
        if not panel.repeats and (canvas := u_of(panel.layers, direction)):
            yield canvas
            return
        may_wrap = self._view.aspect or direction == "right"
        for strips in range(1, (_MOST_STRIPS if may_wrap else 2) + 1):
            if canvas := column_of(panel, direction, strips):
                yield canvas
        if canvas is None and len(panel.layers) <= _MOST_RANKED:
            yield ranked(panel, direction)

    def _pages(self, panel: Panel, insets: Sequence[Canvas], more: Sequence[str]) -> list[Canvas]:
        caption = " ".join([*self._model.caption, *more])
        return [
            page
            for overview in self._drawings(panel)
            for page in arrangements(overview, insets, caption)
        ]

    def _with_insets(self, runs: list[Layer], most: int) -> list[Canvas]:
        calls = self._model.measurements.calls
        asked = [
            r for r in runs if r.inner and r.path and calls[r.path[-1]].module in self._expanded
        ]
        insets, sentences = insets_of([run for run in runs if run not in asked], most=most)
        drawn = []
        for title, layers in insets if len(insets) <= _MOST_INSETS else ():
            panel = Panel(with_runs(layers, by_stage=False), has_shapes=False)
            canvas = column_of(panel, self._view.direction) or ranked(panel, self._view.direction)
            drawn.append(framed(canvas, title))
        return self._pages(opened(runs, asked), drawn, sentences if drawn else ())

    def __iter__(self) -> Iterator[list[Canvas]]:
        model, view = self._model, self._view
        if view.depth is None:
            if not view.fold:
                yield self._pages(Panel(model.layers), (), ())
            runs = with_runs(model.blocks, by_stage=False)
            blocks = [run for run in runs if run.inner]
            if len(blocks) <= _MOST_IN_PLACE and u_of(runs, view.direction) is None:
                yield self._pages(opened(runs, blocks), (), ())
            for most in (2, 1):
                yield self._with_insets(with_runs(model.blocks, by_stage=True), most)
            runs = with_runs(model.blocks, by_stage=True)
            insets_of(runs, most=1)  # for the labels that it gives the runs
            yield self._pages(Panel(runs), (), ())
        deepest = max(len(layer.path) for layer in model.layers)
        depths = range(deepest - 1, model.depth, -1)
        if view.depth is not None:
            depths = range(min(model.depth + view.depth, deepest), model.depth, -1)
        runs = with_runs(model.layers, by_stage=False)
        for depth in depths or [model.depth + (view.depth != 0)]:
            closed = closed_at(model.layers, depth, model.measurements, model.titles)
            runs = with_runs(closed, by_stage=False)
            yield self._pages(Panel(runs), (), ())
        for room in (20, 10, 4, 0):
            yield self._pages(Panel(squeezed(runs, room)), (), ())


def _best(pages: Iterator[list[Canvas]], aspect: float | None) -> Canvas:
    """Return the first page that fits, or with an aspect, the nearest to it of equal detail."""
    smallest: list[Canvas] = []
    for alike in pages:
        if fitting := list(filter(fits, alike)):
            if aspect is not None:
                return min(fitting, key=lambda page: misfit(page, aspect))
            return fitting[0]
        smallest = [max(chain(smallest, alike), key=scale_of)] if alike else smallest
    return smallest[0]


def paper_figure(measurements: Measurements, view: View) -> Diagram:
    """Build the figure of a report, with every box in its place."""
    if not measurements.traced:
        raise FxsumError(
            named("style", "paper") + " draws the data flow, and this report has none. Make it "
            "with an input.",
            option="style",
        )
    model = Model(measurements, view)
    if facts.is_partial(measurements):
        model.caption.append("Partial: forward failed after these layers.")
    if view.heat is None:
        return printed(_best(iter(_Pages(model, view)), view.aspect))
    nodes, heat = measurements.nodes, view.heat

    def cost(layer: Layer) -> float:
        return float(sum(dict(nodes[node])[heat] for node in layer.nodes))  # type: ignore[misc]

    total = format_figure(heat, getattr(measurements.totals, heat))
    model.caption.append(f"Darker boxes have more of the {HEADINGS[heat]}: {total} in all.")
    page = _best(iter(_Pages(model, view)), view.aspect)
    hottest = max(cost(shape.layer) for shape in page.shapes if shape.layer) or 1
    return printed(page, lambda layer: heat_fill(cost(layer) / hottest))
