"""Turning an outline into boxes and arrows, with as much detail as fits a page."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from fxsum.dag.records import Node
from fxsum.views.diagram import simplify
from fxsum.views.diagram.boxes import PLUMBING, Box, Frame, Link
from fxsum.views.diagram.sizes import detours, extent
from fxsum.views.diagram.streams import Streams
from fxsum.views.diagram.wiring import Wiring
from fxsum.views.options import View
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import MACS, PARAMS, Part, bundle_of
from fxsum.views.outline.rows import (
    Opened,
    Row,
    is_worth_opening,
    open_costliest,
    opened_as_asked,
    rows_under,
    squeezed,
)

_LONGEST = 1780
_WIDEST = 1600
_MOST_BOXES = 48
_MOST_CHILDREN = 40
_MOST_DETOURS = 20
_FEW_BOXES = 16
_LEAST_IMPORTANCE = 0.04
_PRODUCTS = ("matmul", "mm", "bmm", "baddbmm", "einsum")
_ATTENTION = (_PRODUCTS, ("softmax",), _PRODUCTS)


def family_of(nodes: Iterable[Node]) -> str:
    """Return the family of a group of operations: attention if present, else the costliest."""
    costs: Counter[str] = Counter()
    has_root = False
    matched = 0  # how many steps of matmul, softmax, matmul have been seen
    for node in nodes:
        if matched < len(_ATTENTION) and node["name"] in _ATTENTION[matched]:
            matched += not node["params"]
        has_root |= node["name"] in ("sqrt", "rsqrt")
        costs[node["family"]] += node["flops"] + node["params"] + (node["family"] not in PLUMBING)
    if matched == len(_ATTENTION):
        return "attention"
    if has_root and costs["reduction"] and set(costs) <= {"reduction", "elementwise", *PLUMBING}:
        return "normalization"  # built from primitives, as most RMS norms are
    return "attention" if costs["attention"] else max(costs, key=costs.__getitem__, default="view")


def family_of_part(nodes: Sequence[Node], part: Part) -> str:
    """Return the family of a part's operations, or of a run's first repeat."""
    pieces = part.first_pieces()
    return family_of(nodes[number] for piece in pieces for number in piece.span or piece.held)


class Flow:
    """Builds the boxes of an outline, ordered so that sources come before their targets."""

    def __init__(self, outline: Outline, streams: Streams) -> None:
        self.outline = outline
        self._streams, self._signal = streams, streams.is_signal
        self._nodes = outline.measurements.nodes
        self._wiring = Wiring(outline, streams)
        self._families: dict[Part, str] = {}
        self._has_frames = True

    def for_view(self, view: View) -> list[Box]:
        self._has_frames = view.frames
        if view.fitted:
            return self._fitted(view)
        return self._boxes(opened_as_asked(self.outline, view, self._inside))

    def _inside(self, part: Part) -> Sequence[Part]:
        """Return the parts to draw inside a part, or none if it should stay one box."""
        outline = self.outline
        if part is outline.root:
            is_whole = outline.children(part) and outline.has_submodules(part)
            is_whole = (
                is_whole or len(part.span) > 1 or part.members or len(outline.steps(part)) > 3
            )
            return outline.steps(part) if is_whole else ()
        is_open = is_worth_opening(outline, part) if outline.fold else len(part.span) > 1
        return outline.steps(part) if is_open or outline.has_submodules(part) else ()

    def _fitted(self, view: View) -> list[Box]:
        """Open the costliest parts first, for as long as the diagram fits a page."""
        opened: Opened = {}
        best = self._boxes(opened)

        def attempt(parts: Sequence[Part], level: int, importance: float) -> Opened:
            nonlocal best
            if (importance < _LEAST_IMPORTANCE and len(best) > _FEW_BOXES) or level > _MOST_BOXES:
                return {}
            inside = {part: steps for part in parts if (steps := self._inside(part))}
            longest = max(map(len, inside.values()), default=0)
            # A part that is most of the model must open, even if its children have to share boxes.
            must_open = level == 0 or (importance > 0.5 and len(best) <= _FEW_BOXES)
            shown = sum(not step.is_minor for steps in inside.values() for step in steps)
            rooms = [longest] if shown <= _MOST_CHILDREN else []
            rooms += [room for room in (24, 16, 10, 6, 3) if must_open and room < longest]
            for room in rooms if inside else ():
                more: Opened = {
                    part: _with_tails_apart(steps, squeezed(self.outline, steps, room))
                    for part, steps in inside.items()
                }
                boxes = self._boxes(opened | more)
                is_clear = must_open or max(detours(best), detours(boxes)) <= _MOST_DETOURS
                if (is_clear and _fits(boxes, view)) or (level == 0 and room == rooms[-1]):
                    best = boxes
                    opened.update(more)
                    return more
            return {}

        open_costliest(self.outline, attempt)
        for part in self._unseen_blocks(best, opened):
            more = {part: self._inside(part)}
            boxes = self._boxes(opened | more)
            if _fits(boxes, view) and detours(boxes) <= _MOST_DETOURS:
                best = boxes
                opened.update(more)
        return best

    def _unseen_blocks(self, boxes: Sequence[Box], opened: Opened) -> list[Part]:
        """Return the costliest closed block of each type that repeats and is open nowhere."""
        closed: dict[str, list[Part]] = defaultdict(list)
        for box in boxes:
            if (
                box.kind == "layer"
                and self.outline.has_submodules(box.part)
                and self._inside(box.part)
            ):
                closed[box.part.type].append(box.part)
        seen = {part.type for part in opened}
        blocks = [
            max(parts, key=lambda part: self.outline.importance(part.figures))
            for kind, parts in closed.items()
            if kind not in seen and sum(part.count for part in parts) > 1
        ]
        return [part for part in blocks if any(step.is_minor for step in self._inside(part))]

    def _boxes(self, opened: Opened) -> list[Box]:
        """Return the connected and simplified boxes for one choice of open parts."""
        boxes = self._unwired(opened)
        if not self.outline.measurements.traced:
            return boxes
        loops = simplify.needed_loops(boxes, self._wire(boxes))
        pinned = {box for loop in loops for box in loop[:2]}
        first_uses = {source: box for box in reversed(boxes) for source in box.sources}
        if any(self.outline.root.figures[at] for at in (PARAMS, MACS)):
            boxes = simplify.without_plumbing(boxes, pinned)
        if self.outline.fold:
            boxes = simplify.with_tangles_merged(boxes, pinned)
            boxes = simplify.with_chains_merged(boxes, pinned)
        simplify.mark_roles(boxes)
        simplify.add_control(boxes, first_uses)
        simplify.drop_lone_frames(boxes)
        boxes = simplify.with_buses(simplify.with_forks(boxes))
        for source, target, link in loops:
            target.sources.setdefault(source, link)
        return boxes

    def _unwired(self, opened: Opened) -> list[Box]:
        """Return a box for each input, closed part and output, with no arrows yet."""
        root = self.outline.root
        boxes: list[Box] = []
        stretch = 0
        pending: list[tuple[Row, Frame | None, str]] = [(Row(root, root.figures), None, "")]
        while pending:
            row, frame, prefix = pending.pop()
            part = row.part
            if part not in opened:
                box = self._box(row, frame, prefix)
                stretch += box.kind == "layer" or not boxes or boxes[-1].frame is not frame
                box.stretch = stretch
                boxes.append(box)
                continue
            children = opened[part]
            is_lone = len(children) == 1 and not children[0].is_functional
            if part.kind == "module" and (is_lone or not self._has_frames):
                prefix += "" if part is root else f"{part.label}."
            elif part is not root:
                frame, prefix = Frame(part, prefix + part.label, frame), ""
            pending += [(child, frame, prefix) for child in reversed(rows_under(row, children))]
        if self.outline.measurements.traced:
            boxes.sort(key=lambda box: not box.is_idle)
        inputs = [Box("input", end=end, nodes=end.nodes) for end in self._wiring.inputs]
        for box in inputs:
            box.is_signal = any(self._signal[node] for node in box.nodes)
        outputs = [Box("output", end=end, nodes=end.nodes) for end in self._wiring.outputs]
        return inputs + boxes + outputs

    def _box(self, row: Row, frame: Frame | None, prefix: str) -> Box:
        part = row.part
        nodes = self._wiring.nodes_of(part)
        if part not in self._families:
            self._families[part] = family_of(self._nodes[node] for node in nodes)
        return Box(
            "function" if part.is_minor else "layer",
            [row],
            frame=frame,
            prefix=prefix,
            nodes=nodes,
            family=self._families[part],
            is_signal=any(self._signal[node] for node in nodes),
            is_idle=bool(nodes) and self._nodes[nodes[0]]["kind"] == "parameter",
            is_join=part.is_minor and not self._wiring.joins.isdisjoint(nodes),
            adds_positions=part.is_minor and any(map(self._streams.adds_positions, nodes)),
            products=sum(self._nodes[node]["macs"] > 0 for node in nodes),
            is_single=part.kind == "module" and not self.outline.has_submodules(part),
        )

    def _wire(self, boxes: Sequence[Box]) -> list[simplify.Loop]:
        """Give each box its sources, and return the links from one repeat to the next."""
        owner = {node: box for box in boxes for node in box.nodes}
        carried = []
        for wire in self._wiring.wires:
            source, target = owner.get(wire.source), owner.get(wire.target)
            if source is None or target is None or source is target:
                continue
            if wire.is_carried:
                carried.append((source, target, Link(wire.tensor, "loop")))
            else:  # overwrite: of several tensors, the newest is usually the main one
                old = target.sources.get(source, Link(None, is_condition=True))
                target.sources[source] = Link(
                    wire.tensor,
                    is_joined=old.is_joined or wire.is_joined,
                    is_condition=old.is_condition and wire.is_condition,
                )
        return carried


def _with_tails_apart(steps: Sequence[Part], parts: Sequence[Part]) -> list[Part]:
    """Split the trailing reshapes and slices off each bundle made to save room.

    They prepare the next layer's input. Left inside, they would make that layer seem to depend on
    the bundle's layers.
    """
    apart: list[Part] = []
    for part in parts:
        cut = len(part.members) if part.kind == "bundle" and part not in steps else 0
        while cut and part.members[cut - 1].is_minor and not any(part.members[cut - 1].figures):
            cut -= 1
        halves = [part.members[:cut], part.members[cut:]]
        apart += map(bundle_of, halves) if all(halves) else [part]
    return apart


def _fits(boxes: Sequence[Box], view: View) -> bool:
    """Whether the boxes fit one page, which with an aspect may take several strips."""
    if sum(box.kind != "fork" for box in boxes) > _MOST_BOXES:
        return False
    length, breadth = extent(boxes, view.direction)
    strips = max(_WIDEST // max(breadth, 1), 1) if view.aspect else 1
    return length <= _LONGEST * strips and breadth <= _WIDEST
