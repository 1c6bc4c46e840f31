"""Boxes and arrows as a Graphviz graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from math import log
from operator import itemgetter

from fxsum._utils.process import collector_paused
from fxsum._utils.undo import under
from fxsum._utils.units import format_shape
from fxsum.dag.measurements import Measurements
from fxsum.views.diagram.boxes import (
    Box,
    Frame,
    Link,
    evident_shapes,
    targets_of,
)
from fxsum.views.diagram.engine import RANKDIR, Diagram, aspect_of
from fxsum.views.diagram.flow import Flow
from fxsum.views.diagram.lettering import (
    FONT,
    SIZE,
    SMALL,
    SPACE,
    TABLE,
    stacked,
    styled,
    uncapitalised,
)
from fxsum.views.diagram.page.figure import paper_figure
from fxsum.views.diagram.palette import FAINT, INK, MUTED, SKIP, heat_fill, swatch_of
from fxsum.views.diagram.sizes import arrow_levels
from fxsum.views.diagram.streams import ARITHMETIC, Streams
from fxsum.views.diagram.words import Words
from fxsum.views.diagram.wrapping import most_strips, wrapped
from fxsum.views.options import View
from fxsum.views.outline import facts
from fxsum.views.outline.cells import HEADINGS, format_figure
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT, Part, listed
from fxsum.views.outline.tidying import function_of

_ARROWS = {
    "main": {"weight": "100"},
    "skip": {"color": SKIP, "fontcolor": SKIP, "weight": "1", "penwidth": "1.3"},
    "side": {"color": FAINT, "style": "dashed", "weight": "1", "penwidth": "0.9"},
    "loop": {"style": "dashed", "constraint": "false"},
    "control": {"color": MUTED, "style": "dotted", "weight": "1"},
}


@under(collector_paused)
def diagram_of(measurements: Measurements, view: View) -> Diagram:
    """Build the Graphviz graph of a report, in the view's style."""
    return (paper_figure if view.style == "paper" else _detailed)(measurements, view)


def _detailed(measurements: Measurements, view: View) -> Diagram:
    """Build the detailed diagram. Only a search for an aspect lays it out."""
    outline = Outline(measurements, fold=view.fold, focus=view.focus, by_flow=True)
    boxes = Flow(outline, Streams(measurements)).for_view(view)
    if view.aspect is None:
        return Drawing(outline, boxes, view).diagram
    tried: list[tuple[float, Diagram]] = []
    for count in range(1, most_strips(boxes) + 1):
        diagram = Drawing(outline, wrapped(boxes, count, view.direction), view).diagram
        excess = log(aspect_of(diagram) / view.aspect) * (-1 if view.direction == "right" else 1)
        tried.append((abs(excess), diagram))
        if excess >= 0:
            break
    return min(tried, key=itemgetter(0))[1]


class Drawing:
    """Builds `diagram` from boxes. `parts` maps each node's and cluster's id to its parts."""

    def __init__(
        self, outline: Outline, boxes: Sequence[Box], view: View, is_shared: bool = False
    ) -> None:
        self._outline, self._is_shared = outline, is_shared  # by alike modules, so it names none
        self._view = view
        self._is_down = view.direction != "right"
        self._words = Words(outline, view)
        self._names = {box: f"n{at}" for at, box in enumerate(boxes)}
        self._targets = targets_of(boxes)
        self._mains = {
            box: sum(link.role == "main" for link in box.sources.values()) for box in boxes
        }
        self._hottest = max((self._heat(box) for box in boxes), default=0)
        self.parts: dict[str, list[Part]] = {}
        self.diagram = Diagram("fxsum")
        self._set_defaults(boxes)
        self._add_boxes(boxes)
        self._add_arrows(boxes)
        self._hold_strips(boxes)
        self.diagram.arrows = sum(map(len, self._targets.values()))
        self.diagram.arrow_levels = arrow_levels(self._targets)

    def _set_defaults(self, boxes: Sequence[Box]) -> None:
        self.diagram.graph_attr.update(
            rankdir=RANKDIR[self._view.direction],
            ranksep="0.34" if self._is_down else "0.2",
            nodesep="0.3",
            pad="0.2",
            fontname=FONT,
            fontsize=str(SIZE),
            labelloc="b",
            notranslate="true",  # for the second pass, which moves labels
            label=self._caption(boxes),
        )
        self.diagram.node_attr.update(
            shape="box",
            style="rounded,filled",
            fontname=FONT,
            fontsize=str(SIZE),
            margin="0.1,0.05",
            width="0.3",
            height="0.28",
        )
        self.diagram.edge_attr.update(
            color=MUTED, fontcolor=MUTED, fontname=FONT, fontsize=str(SMALL), arrowsize="0.6"
        )

    def _heat(self, box: Box) -> int:
        heat = self._view.heat
        return sum(row.in_all[AT[heat]] for row in box.rows) if heat else 0

    def _caption(self, boxes: Sequence[Box]) -> str:
        measurements, root = self._outline.measurements, self._outline.root
        name = f"{root.module}  {root.type}" if root.module else measurements.name
        costs = " · ".join(self._words.costs(root.figures))
        lines = [SPACE, styled(root.type if self._is_shared else name, bold=True)]
        lines.append(styled(costs, SMALL, MUTED))
        if any(frame.part.kind == "run" for box in boxes for frame in box.frames):
            lines.append(styled("Figures inside a ×n frame are for one repeat.", SMALL, MUTED))
        if any(link.role == "control" for box in boxes for link in box.sources.values()):
            lines.append(
                styled("Dotted: the model checks the input, and passes nothing on.", SMALL, MUTED)
            )
        if any(box.kind == "connector" for box in boxes):
            lines.append(styled("An arrow goes on from the circle with its letter.", SMALL, MUTED))
        if not measurements.traced:
            lines.append(styled("No input was given, so no data flow is shown.", SMALL, MUTED))
        if warning := facts.warning(measurements):
            lines.append(styled(warning, SMALL, SKIP))
        return stacked([*lines, self._key(boxes)])

    def _key(self, boxes: Sequence[Box]) -> str:
        """Return the legend of the colours, as a Graphviz table."""
        if heat := self._view.heat:
            hottest = (
                f"{format_figure(heat, self._hottest)} {uncapitalised(HEADINGS[heat])}, all repeats"
            )
            entries = {heat_fill(0): "0", heat_fill(1): hottest}
        else:
            swatches = [swatch_of(box.family) for box in boxes if box.kind == "layer"]
            entries = {swatch.fill: swatch.name for swatch in swatches if swatch.name != "other"}
        cells = "".join(
            f'<td bgcolor="{fill}">{styled(f" {name} ", SMALL)}</td>'
            for fill, name in entries.items()
        )
        return TABLE.format(2, f"<tr>{cells}</tr>") if cells else ""

    def _add_boxes(self, boxes: Sequence[Box]) -> None:
        inside: dict[Frame | None, list[Frame | Box]] = defaultdict(list)
        for box in boxes:
            item: Frame | Box = box
            frame = box.frame
            while frame is not None and frame not in inside:
                inside[frame].append(item)
                item, frame = frame, frame.parent
            inside[frame].append(item)
        # Clusters are written as raw lines: `subgraph` would copy the body at each nesting level.
        pending: list[Frame | Box | None] = [*reversed(inside[None])]
        while pending:
            entry = pending.pop()
            if entry is None:
                self.diagram.body.append("\t}\n")
            elif isinstance(entry, Box):
                self._add_box(entry)
            else:
                self._open_frame(entry)
                pending += [None, *reversed(inside[entry])]

    def _open_frame(self, frame: Frame) -> None:
        part, name = frame.part, f"cluster_{len(self.parts)}"
        self.parts[name] = [part]
        is_run = part.kind == "run"
        self.diagram.body.append(f"\tsubgraph {name} {{\n")
        self.diagram.attr(
            id=name,
            label=stacked(self._words.of_frame(frame), "left"),
            labelloc="b" if self._view.direction == "up" else "t",  # dot flips it too
            labeljust="l",
            style="rounded,filled",
            color=MUTED if is_run else FAINT,
            penwidth="1.4" if is_run else "0.8",
            fillcolor="#8090a00d",
            margin="10",
        )

    def _add_box(self, box: Box) -> None:
        name = self._names[box]
        if box.kind == "fork":
            is_side = all(link.role == "side" for link in box.sources.values())
            colour = FAINT if is_side else MUTED
            self.diagram.node(
                name,
                "",
                shape="point",
                width="0.06",
                height="0.06",
                color=colour,
                fillcolor=colour,
                id=name,
            )
            return
        if box.kind == "connector":
            looks = {
                "shape": "circle",
                "fixedsize": "true",
                "width": "0.3",
                "fontsize": str(SMALL),
            }
            self.diagram.node(name, box.prefix, color=MUTED, fillcolor="#fefefe", id=name, **looks)
            return
        if box.end is not None:
            self.diagram.node(
                name,
                stacked(self._words.of_end(box, bool(self._targets[box]), self._is_shared)),
                color=INK,
                fillcolor="white",
                id=name,
            )
            return
        self.parts[name] = [row.part for row in box.rows]
        swatch = swatch_of(box.family)
        looks = {"fillcolor": swatch.fill, "color": swatch.line, "id": name}
        if self._view.heat:
            looks |= {
                "fillcolor": heat_fill(self._heat(box) / (self._hottest or 1)),
                "color": FAINT,
            }
        if box.kind == "layer":
            label = stacked(self._words.of_layer(box, bool(self._targets[box])))
            if box.part.kind == "run":
                looks["peripheries"] = "2"
            if self._outline.is_uncalled(box.part):
                looks["style"] = "rounded,filled,dashed"
        elif box.adds_positions and len(box.sources) == 1 and not box.rows[1:]:
            label = stacked([styled("+ positions", SMALL + 1)])
        elif len(box.rows) == 1 and box.part.label in ARITHMETIC and len(box.sources) > 1:
            label = ARITHMETIC[box.part.label]
            looks |= {"shape": "circle", "fixedsize": "true", "width": "0.28", "fontsize": "14"}
        else:
            nodes = self._outline.measurements.nodes
            words = function_of(nodes, self.parts[name]) if box.rows[1:] else ""
            words = words or listed(row.part.label for row in box.rows)
            count = f" ×{box.part.count}" if box.part.count > 1 and not box.rows[1:] else ""
            label = stacked([styled(words + count, SMALL + 1)])
        self.diagram.node(name, label, **looks)

    def _add_arrows(self, boxes: Sequence[Box]) -> None:
        names = self._names
        if not self._outline.measurements.traced:
            for above, below in pairwise(boxes):
                self.diagram.edge(names[above], names[below], style="invis")
        said = {box: evident_shapes(box) for box in boxes}
        for box in boxes:
            for source, link in box.sources.items():
                words = "next repeat" if link.role == "loop" else ""
                if link.tensor is not None and link.role in ("main", "skip"):
                    shape = link.tensor.shape
                    is_long = link.role == "skip" and source.kind == "layer" and not source.frame
                    if is_long or not (shape in said[source] or (box.end and shape in said[box])):
                        words = format_shape(shape)
                        said[source].add(shape)
                label = f" {words} " if words else None
                looks = self._arrow_looks(source, box, link)
                ends = names[source], names[box]
                self.diagram.edge(*ends, label, id="-".join(ends), **looks)

    def _hold_strips(self, boxes: Sequence[Box]) -> None:
        """Start the strips of a wrapped diagram side by side, in their order."""
        starts: dict[int, list[str]] = defaultdict(list)
        for box in boxes:
            if not any(link.role != "loop" for link in box.sources.values()):
                starts[box.strip].append(self._names[box])
        if len(starts) < 2:
            return
        anchors = [f"strip{strip}" for strip in starts]
        with self.diagram.subgraph(graph_attr={"rank": "same"}) as level:
            for anchor in anchors:
                level.node(anchor, "", shape="point", width="0", height="0", style="invis")
            for pair in pairwise(anchors):
                level.edge(*pair, style="invis")
        for anchor, names in zip(anchors, starts.values(), strict=True):
            for name in names:
                self.diagram.edge(
                    anchor, name, style="invis", weight="0" if name != names[0] else "1"
                )

    def _arrow_looks(self, source: Box, target: Box, link: Link) -> dict[str, str]:
        looks = dict(_ARROWS[link.role])
        if target.kind == "fork":
            looks["arrowhead"] = "none"
        # Weights keep a bus straight, and the branches of a fork level with each other.
        if source.kind == "fork" and link.role == "main":
            looks["weight"] = "110"
        elif source.kind == target.kind == "fork" and link.role == "side":
            looks["weight"] = "20"
        is_clear = self._mains[target] <= (2 if target.kind == "function" else 1)
        # In nested clusters dot bends an arrow around any label that it has made room for.
        if self._is_down and link.role == "main" and is_clear:
            looks["labelfloat"] = "true"
        return looks
