"""Has `dot` place a panel that is neither a trunk nor a U."""

from __future__ import annotations

from dataclasses import replace

from fxsum.views.diagram.engine import RANKDIR, Diagram, layout_of
from fxsum.views.diagram.geometry import Point
from fxsum.views.diagram.page.canvas import Arrow, Canvas, Role, box_of, frame_of, text_of
from fxsum.views.diagram.page.panel import Panel, shape_labels
from fxsum.views.diagram.paper.layers import JOINS, Layer, targets_of

_LINE = 24


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def _point(text: str) -> Point:
    x, y = _numbers(text.removeprefix("e,"))
    return x, -y


def _spelt_out(layer: Layer) -> Layer:
    """Return a layer with its count and its aside in its label, as dot leaves them no room."""
    words = [layer.label, f"with {layer.aside}" if layer.aside else ""]
    if layer.count == 1 and not layer.aside:
        return layer
    text = f"+ {layer.aside}" if layer.kind in JOINS else "\n".join(filter(None, words))
    return replace(layer, text=f"{layer.count}× {text}" if layer.count > 1 else text, count=1)


def ranked(panel: Panel, direction: str) -> Canvas:
    """Draw any panel, with Graphviz's ranks and curves."""
    boxes = {layer: box_of(_spelt_out(layer), _LINE) for layer in panel.layers}
    names = {layer: str(at) for at, layer in enumerate(panel.layers)}
    graph = Diagram(
        graph_attr={"rankdir": RANKDIR[direction], "ranksep": "0.16", "nodesep": "0.16"},
        node_attr={"fixedsize": "true", "label": ""},
        edge_attr={"arrowsize": "0.45", "fontsize": "10"},
    )
    for layer, box in boxes.items():
        sides = {"width": f"{box.width / 72:.3f}", "height": f"{max(box.height, 2) / 72:.3f}"}
        graph.node(names[layer], shape="circle" if box.look == "circle" else "box", **sides)
    for at, repeat in enumerate(panel.repeats):
        with graph.subgraph(name=f"cluster_{at}", graph_attr={"margin": "8"}) as cluster:
            cluster.attr(label=f"×{repeat.times}", labeljust="l", fontsize="11")
            for layer in repeat.layers:
                cluster.node(names[layer])
    shapes, targets = shape_labels(panel), targets_of(panel.layers)
    edges = {}
    for source, later in targets.items():
        for target in later:
            edges[f"{names[source]}-{names[target]}"] = source, target
            words = f" {shapes[source]}" if source in shapes and target is later[0] else None
            graph.edge(names[source], names[target], words, id=f"{names[source]}-{names[target]}")
    layout, canvas = layout_of(graph.source), Canvas()
    for element in layout["objects"]:
        if "pos" in element:
            canvas.put(boxes[panel.layers[int(element["name"])]], *_point(element["pos"]))
        elif "lp" in element:
            left, bottom, right, top = _numbers(element["bb"])
            canvas.shapes.append(frame_of(left, -top, right, -bottom))
            canvas.put(text_of(element["label"], "title"), *_point(element["lp"]))
    for edge in layout.get("edges", ()):
        source, target = edges[edge["id"]]
        tip, *points = map(_point, edge["pos"].split())
        is_skip = target.is_join and len(targets[source]) > 1 and source is not target.sources[-1]
        role: Role = "skip" if is_skip else "main"
        canvas.arrows.append(Arrow(boxes[source], boxes[target], [*points, tip], role))
        if "lp" in edge:
            canvas.put(text_of(shapes[source]), *_point(edge["lp"]))
    return canvas
