"""What a diagram is made of: boxes, the arrows between them and the frames around them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import networkx as nx

from fxsum.dag.records import TensorInfo
from fxsum.views.diagram.wiring import End
from fxsum.views.outline.parts import Figures, Part, added
from fxsum.views.outline.rows import Row

PLUMBING = ("view", "movement", "creation")


@dataclass(slots=True, eq=False)
class Frame:
    """The border around a part whose children are drawn."""

    part: Part
    label: str
    parent: Frame | None


class Link(NamedTuple):
    """An arrow into a box: the tensor that it carries, and how it is drawn."""

    tensor: TensorInfo | None
    # skip: bypasses a longer path. side: brings a mask or conditioning. loop: feeds a run's next
    # repeat. control: Python read the input's values, but no operation passed them on.
    role: Literal["main", "skip", "side", "loop", "control"] = "main"
    is_joined: bool = False  # the tensor is added to another, or concatenated with it
    is_condition: bool = False  # it only scales or shifts another, as a timestep does


@dataclass(slots=True, eq=False)
class Box:
    """One Graphviz node: one or more layers or functions, an input, an output or a fork."""

    kind: Literal["input", "output", "layer", "function", "fork", "connector"]
    rows: list[Row] = field(default_factory=list)
    end: End | None = None
    frame: Frame | None = None
    prefix: str = ""  # the names of enclosing modules that have no frame
    nodes: Sequence[int] = ()
    family: str = "other"
    is_signal: bool = True  # it carries data, not a mask, positions or a constant
    is_idle: bool = False  # it has parameters but no operation
    is_single: bool = False  # a module that calls no other
    is_join: bool = False  # it takes a result from several repeats of a run
    adds_positions: bool = False  # a function that adds a table that no box makes
    products: int = 0  # its operations that have MACs
    stretch: int = 0  # shared by functions that ran with no layer between them
    strip: int = 0  # its column or row in a diagram that wraps
    sources: dict[Box, Link] = field(default_factory=dict)

    @property
    def part(self) -> Part:
        return self.rows[0].part

    @property
    def frames(self) -> list[Frame]:
        """The frames around this box, the outermost first."""
        frames, frame = [], self.frame
        while frame is not None:
            frames.append(frame)
            frame = frame.parent
        return frames[::-1]

    @property
    def figures(self) -> Figures:
        return added(row.figures for row in self.rows)


def targets_of(boxes: Sequence[Box]) -> dict[Box, list[Box]]:
    """Return the boxes that each box feeds, ignoring loop arrows."""
    targets: dict[Box, list[Box]] = {box: [] for box in boxes}
    for box in boxes:
        for source, link in box.sources.items():
            if link.role != "loop":
                targets[source].append(box)
    return targets


def ranks_of(sources: Mapping[Box, Iterable[Box]]) -> dict[Box, int]:
    """Return the length of the longest path that leads to each box.

    The keys of `sources` are in flow order. An arrow from a later key is a loop, and is ignored.
    """
    position = {box: at for at, box in enumerate(sources)}
    graph: nx.DiGraph[Box] = nx.DiGraph()
    graph.add_nodes_from(sources)
    graph.add_edges_from(
        (source, box)
        for box in sources
        for source in sources[box]
        if position[source] < position[box]
    )
    return {
        box: rank for rank, boxes in enumerate(nx.topological_generations(graph)) for box in boxes
    }


def evident_shapes(box: Box) -> set[tuple[int, ...]]:
    """Return the shapes that need no label on a box's arrows.

    An input or output shows its shape inside its box. A function's output needs a label only if its
    shape differs from those of the inputs.
    """
    if box.end is not None:
        return {tensor.shape for tensor in box.end.tensors}
    links = box.sources.values() if box.kind != "layer" else ()
    return {link.tensor.shape for link in links if link.tensor}
