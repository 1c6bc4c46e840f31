"""Writes a canvas as a Graphviz graph in which everything has its position."""

from __future__ import annotations

from collections.abc import Callable

from fxsum.views.diagram.engine import Diagram
from fxsum.views.diagram.lettering import FONT, escaped
from fxsum.views.diagram.page.canvas import SHADOW, SIZE, SMALL, Canvas, Shape
from fxsum.views.diagram.page.sheet import PAD, scale_of
from fxsum.views.diagram.palette import FAINT, INK, MUTED, SKIP, swatch_of
from fxsum.views.diagram.paper.layers import Layer

_FAMILIES = {
    "feed forward": "linear",
    "product": "linear",
    "norm": "normalization",
    "modulation": "normalization",
    "pool": "pooling",
    "reduction": "pooling",
    "resize": "pooling",
}
_BLOCK_FILL, _FRAME_FILL, _LINE = "#e2dcf7", "#f8f8f9", "#343a43"
_COLOURS = {"main": _LINE, "skip": SKIP, "side": MUTED}


def fill_of(layer: Layer) -> str:
    """Return the colour of a layer's kind."""
    if layer.kind == "block":
        return _BLOCK_FILL
    if layer.kind == "resize" and layer.width:
        return swatch_of("convolution").fill
    return swatch_of(_FAMILIES.get(layer.kind, layer.kind)).fill


class _Printer:
    def __init__(self, canvas: Canvas, fill: Callable[[Layer], str]) -> None:
        self._bounds, self._scale, self._fill = canvas.bounds(), scale_of(canvas), fill
        # As `layout` is in the source, `dot` itself draws a saved file with these positions.
        self.diagram = diagram = Diagram("fxsum")
        diagram.is_placed = True
        size = self._at(self._bounds.right, self._bounds.top)
        diagram.graph_attr.update(layout="nop2", pad=f"{PAD / 72:.4f}", bb=f"0,0,{size}")
        diagram.node_attr.update(
            fontname=FONT, fixedsize="shape", margin="0", color=_LINE, penwidth="0.7"
        )
        diagram.edge_attr.update(arrowsize=f"{0.45 * self._scale:.3f}", penwidth="0.8")
        names = {shape: f"n{at}" for at, shape in enumerate(canvas.shapes)}
        for shape in sorted(canvas.shapes, key=lambda shape: shape.look != "frame"):
            self._add(shape, names[shape])
        for arrow in canvas.arrows:
            *path, tip = (self._at(*point) for point in arrow.points)
            ends, position = (names[arrow.source], names[arrow.target]), " ".join(path)
            layer = arrow.target.layer
            is_optional = arrow.role == "skip" and layer and layer.is_join and layer.is_optional
            looks = {"color": _COLOURS[arrow.role], "style": "dashed" if is_optional else None}
            diagram.edge(*ends, pos=f"e,{tip} {position}", **looks)

    def _at(self, x: float, y: float) -> str:
        left, bottom = self._bounds.left, self._bounds.bottom
        return f"{(x - left) * self._scale:.2f},{(bottom - y) * self._scale:.2f}"

    def _add_backdrop(self, shape: Shape, name: str, by: float, **looks: str) -> None:
        """Draw a rectangle behind the nodes, as a cluster with none in it."""
        low, high = (shape.left + by, shape.bottom + by), (shape.right + by, shape.top + by)
        with self.diagram.subgraph(name=f"cluster_{name}") as cluster:
            corners = f"{self._at(*low)},{self._at(*high)}"
            cluster.attr(bb=corners, style="rounded,filled", penwidth="0.7", **looks)

    def _add(self, shape: Shape, name: str) -> None:
        if shape.look == "frame":
            self._add_backdrop(shape, name, 0, color=FAINT, fillcolor=_FRAME_FILL)
            return
        is_small = shape.look in ("note", "caption")
        looks = {
            "pos": self._at(shape.x, shape.y),
            "width": f"{shape.width * self._scale / 72:.4f}",
            "height": f"{shape.height * self._scale / 72:.4f}",
            "fontsize": f"{(SMALL if is_small else SIZE) * self._scale:.2f}",
            "fontcolor": MUTED if is_small else INK,
            "shape": "none",
        }
        if shape.layer is not None and shape.look in ("box", "circle"):
            is_box = shape.look == "box"
            style = ["rounded"] if is_box else []
            style += ["filled", "dashed"] if is_box and shape.layer.is_optional else ["filled"]
            fill = self._fill(shape.layer) if is_box else "white"
            looks |= {"shape": shape.look, "style": ",".join(style), "fillcolor": fill}
            if shape.is_stack:
                self._add_backdrop(shape, name, SHADOW, color=_LINE, fillcolor=fill)
        label = "<br/>".join(map(escaped, shape.lines))
        if shape.look == "caption":
            label = "".join(f'{escaped(line)}<br align="left"/>' for line in shape.lines)
        label = f"<b>{label}</b>" if shape.look == "title" else label
        self.diagram.node(name, f"<{label}>" if any(shape.lines) else "", **looks)


def printed(canvas: Canvas, fill: Callable[[Layer], str] = fill_of) -> Diagram:
    """Return a canvas as a graph, shrunk to fit the page if it has to be."""
    return _Printer(canvas, fill).diagram
