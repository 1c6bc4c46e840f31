"""Passes that simplify the full graph into the diagram that a person would draw.

In every list of boxes, sources come before their targets. `pinned` boxes are the ends of loop
arrows, and are never dropped or merged.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import networkx as nx

from fxsum.views.diagram.boxes import PLUMBING, Box, Frame, Link, ranks_of, targets_of
from fxsum.views.diagram.streams import ARITHMETIC
from fxsum.views.outline.parts import MACS, PARAMS

Loop: TypeAlias = tuple[Box, Box, Link]

_JOINS_AFTER = {
    "convolution": ("normalization", "elementwise"),
    "linear": ("elementwise",),
    "normalization": ("elementwise",),
}
_LONGEST_CHAIN = 3
_LEAST_TANGLE = 3
_LEAST_BROADCAST = 3
_LEAST_TAPS = 5
_SLIGHT = 16  # an input this many times smaller than a box's largest counts as conditioning
_SKIP_WINDOW = 512  # boxes; bounds the search for a longer path, which keeps it linear


def _maker(box: Box) -> Box:
    """Follow reshapes and slices back to the box that computed the tensor."""
    while box.kind == "function" and box.family in PLUMBING and len(box.sources) == 1:
        (box,) = box.sources
    return box


def needed_loops(boxes: Sequence[Box], carried: Sequence[Loop]) -> list[Loop]:
    """Return the arrows between repeats that some box needs in order to reach an output.

    The usual arrow, from a block's last box to its first, is implied by the count on its frame.
    """
    if not carried:
        return []
    graph: nx.DiGraph[Box] = nx.DiGraph()
    graph.add_nodes_from(boxes)
    graph.add_edges_from((source, box) for box in boxes for source in box.sources)
    outputs = [box for box in boxes if box.kind == "output"]
    results = [box for box in outputs if box.end and not box.end.is_cache] or outputs
    loops: list[Loop] = []
    while True:
        upstreams = [nx.ancestors(graph, result) | {result} for result in results]
        missing = [
            (source, target, link)
            for source, target, link in carried
            if any(target in upstream and _maker(source) not in upstream for upstream in upstreams)
        ]
        if not missing:
            return loops
        loops += missing
        graph.add_edges_from(loop[:2] for loop in missing)


def _is_plumbing(box: Box) -> bool:
    """Whether a box only reshapes or scales the data, or only builds a mask or a constant."""
    if box.end or box.is_idle or box.part.figures[PARAMS] or box.part.figures[MACS]:
        return False
    if box.adds_positions:
        return False
    if not box.is_signal:
        return box.kind == "function" or box.family in PLUMBING
    if box.is_join or sum(source.is_signal or source.kind == "layer" for source in box.sources) > 1:
        return False
    return box.family in PLUMBING or (box.kind == "function" and box.part.label in ARITHMETIC)


def without_plumbing(boxes: Sequence[Box], pinned: Collection[Box]) -> list[Box]:
    """Drop reshapes, masks, scalings and checks, and link their sources to their targets."""
    targets = targets_of(boxes)
    idle_ends: set[Box] = set()
    for box in reversed(boxes) if boxes and boxes[-1].kind == "output" else ():
        if box.kind == "function" and box not in pinned and idle_ends.issuperset(targets[box]):
            idle_ends.add(box)
    kept: dict[Box, None] = {}
    for box in boxes:
        sources: dict[Box, Link] = {}
        for source, link in box.sources.items():
            for origin, first in ({source: link} if source in kept else source.sources).items():
                is_joined = first.is_joined or link.is_joined
                sources.setdefault(origin, first._replace(is_joined=is_joined))
        box.sources = sources
        if box in pinned or not (box in idle_ends or _is_plumbing(box)):
            kept[box] = None
    return list(kept)


def _merged(boxes: Sequence[Box], heads: Mapping[Box, Box]) -> list[Box]:
    """Merge each key of `heads` into its value, an earlier box, and return the boxes left."""
    for box in boxes:
        head = heads.get(box, box)
        sources, box.sources = box.sources, {}
        for source, link in sources.items():
            if (origin := heads.get(source, source)) is not head:
                head.sources.setdefault(origin, link)
        if head is not box:
            head.rows += box.rows
    return [box for box in boxes if box not in heads]


def with_tangles_merged(boxes: Sequence[Box], pinned: Collection[Box]) -> list[Box]:
    """Merge each group of connected functions, such as a rotary embedding, into one box."""
    functions = {box: at for at, box in enumerate(boxes) if box.kind == "function"}
    graph: nx.Graph[Box] = nx.Graph()
    graph.add_edges_from(
        (source, box)
        for box in functions
        for source in box.sources
        if source in functions and source.stretch == box.stretch
    )
    tangles = [sorted(group, key=functions.__getitem__) for group in nx.connected_components(graph)]
    heads = {
        box: tangle[0]
        for tangle in tangles
        if len(tangle) >= _LEAST_TANGLE and not any(box in pinned for box in tangle)
        for box in tangle[1:]
    }
    return _merged(boxes, heads)


def with_chains_merged(boxes: Sequence[Box], pinned: Collection[Box]) -> list[Box]:
    """Merge a norm or an activation into the layer before it, if that feeds nothing else."""
    targets = targets_of(boxes)
    heads: dict[Box, Box] = {}
    lengths: dict[Box, int] = defaultdict(lambda: 1)
    for box in boxes:
        if len(box.sources) != 1 or not box.is_single or box in pinned:
            continue
        (source,) = box.sources
        head = heads.get(source, source)
        if (
            source.is_single
            and box.family in _JOINS_AFTER.get(source.family, ())
            and source.frame is box.frame
            and len(targets[source]) == 1
            and lengths[head] < _LONGEST_CHAIN
            and source not in pinned
        ):
            heads[box] = head
            lengths[head] += 1
    return _merged(boxes, heads)


def mark_roles(boxes: Sequence[Box]) -> None:
    """Mark arrows that bypass a longer path and rejoin it as "skip", and conditioning as "side"."""
    # nx.transitive_reduction would find the skips too, but in quadratic time.
    position = {box: at for at, box in enumerate(boxes)}
    window = (1 << _SKIP_WINDOW) - 1
    ancestors: dict[Box, int] = {}  # bit n stands for the box n places earlier
    skips: dict[Box, list[Box]] = defaultdict(list)
    for box in boxes:
        direct = indirect = 0
        distances = {source: position[box] - position[source] for source in box.sources}
        for source, distance in distances.items():
            if distance < _SKIP_WINDOW:
                direct |= 1 << distance
                indirect |= ancestors[source] << distance
        ancestors[box] = (direct | indirect) & window
        for source, distance in distances.items():
            if indirect >> distance & 1 or (distance >= _SKIP_WINDOW and len(distances) > 1):
                skips[source].append(box)
    for box in boxes:
        has_data = any(source.is_signal and not source.is_idle for source in box.sources)
        is_cache = box.end is not None and box.end.is_cache
        for source, link in box.sources.items():
            if (
                is_cache
                or link.is_condition
                or source.is_idle
                or (has_data and not source.is_signal)
            ):
                box.sources[source] = link._replace(role="side")
    largest = {box: max(map(_size, box.sources.values()), default=0) for box in boxes}
    trunk = _trunk(boxes, skips)
    for source, bypassed in skips.items():
        is_broadcast = len(bypassed) >= _LEAST_BROADCAST and source not in trunk
        for box in bypassed:
            link = box.sources[source]
            is_slight = _size(link) * _SLIGHT <= largest[box]
            if link.is_joined and link.role == "main" and not (is_slight and is_broadcast):
                box.sources[source] = link._replace(role="skip")
            elif is_broadcast or is_slight:
                box.sources[source] = link._replace(role="side")
    _mark_shortcuts(boxes)
    for source, targets in targets_of(boxes).items():
        if sum(box.sources[source].role == "side" and not box.end for box in targets) > 1:
            for box in targets:
                if _size(box.sources[source]) * _SLIGHT <= largest[box]:
                    box.sources[source] = box.sources[source]._replace(role="side")


def _mark_shortcuts(boxes: Sequence[Box]) -> None:
    """Mark a skip through one projection, as a ResNet has where the shape changes."""
    ranks = ranks_of({box: box.sources for box in boxes})
    for box in boxes:
        if box.kind == "function" and box.part.label.rstrip("_") == "add" and len(box.sources) == 2:
            short, long = sorted(box.sources, key=lambda each: (ranks[each], not each.is_single))
            is_projection = short.family in ("convolution", "linear") and len(short.sources) == 1
            # A whole network beside the main one, such as a shared expert, is a branch.
            is_projection &= short.products == 1
            is_shorter = ranks[short] < ranks[long] or short.is_single > long.is_single
            if is_projection and is_shorter and box.sources[short].role == "main":
                (start,), bypassed = short.sources, 0
                while ranks[long] > ranks[start] and long.sources:
                    bypassed += long.figures[MACS]
                    long = max(long.sources, key=ranks.__getitem__)
                # A costlier projection is the main path, as a layer is beside its adapter.
                if long is start and short.figures[MACS] < bypassed:
                    for target, source in (box, short), (short, start):
                        target.sources[source] = target.sources[source]._replace(role="skip")


def _trunk(boxes: Sequence[Box], skips: Mapping[Box, Sequence[Box]]) -> set[Box]:
    """Return the boxes on the longest path that are the only main source of the next box.

    This tells a residual stream from conditioning, which also feeds many boxes but is never their
    only source.
    """
    ranks = ranks_of({box: box.sources for box in boxes})
    trunk: set[Box] = set()
    last = max(boxes, key=ranks.__getitem__, default=None)
    while last is not None and last.sources:
        before = max(last.sources, key=ranks.__getitem__)
        if all(
            source is before or link.role == "side" or last in skips.get(source, ())
            for source, link in last.sources.items()
        ):
            trunk.add(before)
        last = before
    return trunk


def _size(link: Link) -> int:
    return link.tensor.nbytes if link.tensor else 0


def add_control(boxes: Sequence[Box], first_uses: Mapping[Box, Box]) -> None:
    """Add a control arrow from each input that is only inspected, such as a mask of all ones."""
    targets = targets_of(boxes)
    layers = [box for box in boxes if box.kind == "layer" and targets[box] and not box.is_idle]
    for box in boxes:
        if box.kind == "input" and not targets[box] and box in first_uses and layers:
            read_at = first_uses[box].nodes[0]
            later = [layer for layer in layers if layer.nodes[0] > read_at] or layers[-1:]
            steered = next((layer for layer in later if layer.family == "attention"), later[0])
            steered.sources[box] = Link(None, "control")


def drop_lone_frames(boxes: Sequence[Box]) -> None:
    """Replace each module frame that holds one box, or one frame, with a prefix on its name."""
    held: dict[Frame, set[Box | Frame]] = defaultdict(set)
    for box in boxes:
        chain: list[Box | Frame] = [*box.frames, box]
        for frame, child in zip(box.frames, chain[1:], strict=True):
            held[frame].update([] if child is box and box.kind == "function" else [child])
    for frame, children in held.items():  # the outer ones first
        only = next(iter(children), None)
        if len(children) == 1 and isinstance(only, Frame) and frame.part.kind == "module":
            only.label, only.parent = f"{frame.label}.{only.label}", frame.parent
            for box in boxes:
                box.frame = frame.parent if box.frame is frame else box.frame
    sizes = Counter(frame for box in boxes for frame in box.frames)
    for box in boxes:
        while box.frame and sizes[box.frame] == 1 and box.frame.part.kind == "module":
            if box.part.kind == "operation":
                break
            box.prefix, box.frame = f"{box.frame.label}.{box.prefix}", box.frame.parent


def with_forks(boxes: Sequence[Box]) -> list[Box]:
    """Add a fork where several boxes in a frame use one outside tensor, so that it enters once.

    A block's residual connection then starts inside the block, as it does in every repeat.
    """
    before: dict[Box, list[Box]] = defaultdict(list)
    pending = [entry for entry in targets_of(boxes).items() if len(entry[1]) > 1]
    while pending:
        source, targets = pending.pop()
        around = set(source.frames)
        groups: dict[tuple[Frame, object], list[Box]] = defaultdict(list)
        for target in targets:
            if entered := [frame for frame in target.frames if frame not in around]:
                groups[entered[0], target.sources[source].tensor].append(target)
        for group in groups.values():
            if len(group) < 2:
                continue
            levels = zip(*(target.frames for target in group), strict=False)
            shared = [frames[0] for frames in levels if len(set(frames)) == 1]
            links = [target.sources.pop(source) for target in group]
            trunk = next((link for link in links if link.role == "main"), links[0])
            fork = Box("fork", frame=shared[-1], sources={source: trunk})
            for target, link in zip(group, links, strict=True):
                target.sources[fork] = link
            before[group[0]].append(fork)
            pending.append((fork, group))
    return [placed for box in boxes for placed in (*before[box], box)]


def with_buses(boxes: Sequence[Box]) -> list[Box]:
    """Replace the many side arrows from one box with a single line that forks at each target."""
    before: dict[Box, list[Box]] = defaultdict(list)
    for source, targets in targets_of(boxes).items():
        tapping = [
            target
            for target in targets
            if target.sources[source].role == "side" and target.frame is source.frame
        ]
        if len(tapping) < _LEAST_TAPS:
            continue
        line = source
        for target in tapping:
            link = target.sources.pop(source)
            line = Box("fork", frame=source.frame, sources={line: link})
            target.sources[line] = link
            before[target].append(line)
    return [placed for box in boxes for placed in (*before[box], box)]
