"""The paper style: the most detailed figure of a model that fits a page."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, product

from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError, named
from fxsum.views.diagram.engine import Diagram
from fxsum.views.diagram.lettering import uncapitalised
from fxsum.views.diagram.page.canvas import Canvas
from fxsum.views.diagram.page.column import column_of
from fxsum.views.diagram.page.panel import Panel, opened
from fxsum.views.diagram.page.printing import printed
from fxsum.views.diagram.page.ranked import ranked
from fxsum.views.diagram.page.sheet import arrangements, fits, framed, misfit, scale_of
from fxsum.views.diagram.page.ushape import u_of
from fxsum.views.diagram.palette import heat_fill
from fxsum.views.diagram.paper.followers import without_leading_norms
from fxsum.views.diagram.paper.grouping import blockless_calls, closed, squeezed, with_runs
from fxsum.views.diagram.paper.insets import Inset, insets_of
from fxsum.views.diagram.paper.layers import Layer
from fxsum.views.diagram.paper.model import Model
from fxsum.views.options import View, modules_to_expand
from fxsum.views.outline import facts
from fxsum.views.outline.cells import HEADINGS, format_figure
from fxsum.views.outline.parts import AT

_MOST_IN_PLACE, _MOST_INSETS, _MOST_STRIPS, _MOST_CLOSED = 3, 6, 6, 8
_MOST_BOXES, _MOST_RANKED, _SHORT_INSET = 120, 45, 8


class _Pages:
    """Yields a model's possible pages, from the most detailed to the coarsest."""

    def __init__(self, model: Model, view: View, remarks: Sequence[str]) -> None:
        self._model, self._view, self._remarks = model, view, remarks
        expanded = modules_to_expand(model.measurements, view.expand or ())
        calls = model.measurements.calls
        self._expanded = {number for number, call in enumerate(calls) if call.module in expanded}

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

    def _pages(
        self, panel: Panel, insets: Sequence[Inset] = (), sentences: Sequence[str] = ()
    ) -> list[Canvas]:
        """Return the ways to set one overview and its insets."""
        overviews, direction = list(self._drawings(panel)), self._view.direction
        drawn, shown = [], list(panel.layers)
        for title, layers in insets if overviews else ():
            is_long = len(layers) > _SHORT_INSET
            inner = Panel(
                with_runs(layers, by_stage=False) if is_long else layers, has_shapes=False
            )
            drawn.append(framed(column_of(inner, direction) or ranked(inner, direction), title))
            shown += layers
        caption = " ".join([*self._model.caption(shown), *sentences, *self._remarks])
        return [page for each in overviews for page in arrangements(each, drawn, caption)]

    def _staged(self, blocks: Sequence[Layer], most: int) -> tuple[Panel, list[Inset], list[str]]:
        """Return an overview of stages, with the insets and the sentences that it needs."""
        runs = with_runs(blocks, by_stage=True)
        asked = [run for run in runs if run.inner and self._expanded & {*run.path[-1:]}]
        insets, sentences = insets_of([run for run in runs if run not in asked], most=most)
        return opened(runs, asked), insets, sentences

    def _in_place(self, blocks: Sequence[Layer]) -> list[Canvas]:
        runs = with_runs(blocks, by_stage=False)
        drawable = [run for run in runs if run.inner]
        most = 0 if u_of(runs, self._view.direction) else _MOST_IN_PLACE
        return self._pages(opened(runs, drawable)) if len(drawable) <= most else []

    def _in_insets(self, blocks: Sequence[Layer], most: int, has_norms: bool) -> list[Canvas]:
        panel, insets, sentences = self._staged(blocks, most)
        for at, inset in enumerate(() if has_norms else insets):
            layers, sentence = without_leading_norms(inset.layers)
            insets[at] = Inset(inset.title, layers)
            if sentence and sentence not in sentences:
                sentences.append(sentence)
        return self._pages(panel, insets, sentences) if 0 < len(insets) <= _MOST_INSETS else []

    def _with_blocks_drawn(self, blocks: Sequence[Layer]) -> Iterator[list[Canvas]]:
        """Yield the pages that show what is in each block: in place, and then in insets."""
        with_insets = (
            self._in_insets(blocks, most, has_norms)
            for has_norms, most in product((True, False), (2, 1))
        )
        whole = chain([self._in_place(blocks)], with_insets)
        # These all say as much, so an aspect may choose among them.
        yield from [list(chain(*whole))] if self._view.aspect else whole
        yield self._in_insets(blocks, 0, True)

    def _closed(
        self, layers: Sequence[Layer], calls: Collection[int], has_insets: bool
    ) -> list[Layer]:
        model = self._model
        return closed(layers, calls, model.names, model.titles, has_insets=has_insets)

    def __iter__(self) -> Iterator[list[Canvas]]:
        model, view = self._model, self._view
        deepest = max(len(layer.path) for layer in model.layers) - 1
        if view.depth is None:
            if not view.fold:
                yield self._pages(Panel(model.layers))
            yield from self._with_blocks_drawn(model.blocks)
            kinds = blockless_calls(model.blocks, model.depth, model.names)[:_MOST_CLOSED]
            choices = [*kinds, *list(accumulate(kinds))[1:]]  # each alone, and then ever more
            for has_insets, calls in product((True, False), choices):
                yield from self._with_blocks_drawn(self._closed(model.blocks, calls, has_insets))
            calls = list(chain(*kinds))
            yield self._pages(self._staged(self._closed(model.blocks, calls, False), 1)[0])
        else:
            deepest = min(deepest, model.depth + view.depth)
        runs = with_runs(model.layers, by_stage=False)
        for depth in range(deepest, min(model.depth, deepest - 1), -1):
            level = {call for layer in model.layers for call in layer.path[depth : depth + 1]}
            runs = with_runs(self._closed(model.layers, level, False), by_stage=False)
            yield self._pages(Panel(runs))
        for room in (20, 10, 4, 0):
            yield self._pages(Panel(squeezed(runs, room)))


def _best(pages: Iterable[list[Canvas]], aspect: float | None) -> Canvas:
    """Return the first page that fits, or with an aspect, the nearest to it of equal detail."""
    smallest: list[Canvas] = []
    for alike in pages:
        if fitting := list(filter(fits, alike)):
            return min(fitting, key=partial(misfit, aspect=aspect)) if aspect else fitting[0]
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
    remarks, heat = [], view.heat
    if facts.is_partial(measurements):
        remarks.append("Partial: forward failed after these layers.")
    if (devices := measurements.settings["tensor_parallel"]) > 1:
        remarks.append(f"Sizes are those of one device of {devices} in tensor parallel.")
    if heat is not None:
        total = format_figure(heat, getattr(measurements.totals, heat))
        remarks.append(
            f"Darker boxes have more of the {uncapitalised(HEADINGS[heat])}: {total} in all."
        )
    page = _best(_Pages(Model(measurements, view), view, remarks), view.aspect)
    if heat is None:
        return printed(page)
    column = measurements.columns[AT[heat]]
    layers = [shape.layer for shape in page.shapes if shape.layer]
    costs = {layer: sum(column[node] for node in layer.nodes) for layer in layers}
    hottest = max(costs.values()) or 1
    return printed(page, lambda layer: heat_fill(costs[layer] / hottest))
