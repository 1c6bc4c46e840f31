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
ARITHMETIC = {"add": "+", "sub": "−", "mul": "×", "div": "÷"}


@dataclass(slots=True, eq=False)
class Frame:
    """An open part."""

    part: Part
    label: str
    parent: Frame | None


class Link(NamedTuple):
    """How one box feeds another."""

    tensor: TensorInfo | None
    # A side arrow brings a mask or conditioning, and a loop goes back for a run's next repeat.
    # Control stands for values that Python read from an input and no operation passed on.
    role: Literal["main", "skip", "side", "loop", "control"] = "main"


@dataclass(slots=True, eq=False)
class Box:
    """A closed part, a few that read as one, an end, or the point where an arrow forks."""

    kind: Literal["input", "output", "layer", "function", "fork"]
    rows: list[Row] = field(default_factory=list)
    end: End | None = None
    frame: Frame | None = None
    prefix: str = ""  # the labels of open parts that got no frame
    nodes: Sequence[int] = ()
    family: str = "other"
    is_signal: bool = True
    is_idle: bool = False  # parameters without an operation
    is_single: bool = False  # a module that calls no other
    is_join: bool = False  # it takes a result from several repeats of a run
    stretch: int = 0  # functions that ran with no layer between them have the same
    sources: dict[Box, Link] = field(default_factory=dict)

    @property
    def part(self) -> Part:
        return self.rows[0].part

    @property
    def frames(self) -> list[Frame]:
        """The frames around it, the outermost first."""
        frames, frame = [], self.frame
        while frame is not None:
            frames.append(frame)
            frame = frame.parent
        return frames[::-1]

    @property
    def figures(self) -> Figures:
        return added(row.figures for row in self.rows)


def targets_of(boxes: Sequence[Box]) -> dict[Box, list[Box]]:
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
