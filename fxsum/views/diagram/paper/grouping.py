"""Groups layers into blocks, and blocks that follow each other into runs."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import groupby

from fxsum.dag.blocks import Blocks
from fxsum.dag.measurements import Measurements
from fxsum.views.diagram.paper.layers import (
    ENDS,
    Layer,
    Targets,
    merged,
    sources_of,
    stride_between,
    targets_of,
    whole,
)
from fxsum.views.diagram.paper.naming import UNNAMED
from fxsum.views.outline.repeats import repeats

_LONGEST_BLOCK, _LEAST_PLAIN_BLOCK = 26, 4


def layers_by_call(layers: Sequence[Layer]) -> dict[int, list[Layer]]:
    """Return the layers of each module call, the outer calls first."""
    found = defaultdict(list)
    for layer in layers:
        for call in layer.path:
            found[call].append(layer)
    return found


def _exits(group: Sequence[Layer], targets: Targets) -> list[Layer]:
    inside = set(group)
    return [layer for layer in group if not inside.issuperset(targets[layer])]


def _is_closed(group: Sequence[Layer], targets: Targets) -> bool:
    """Whether as many streams enter a group as leave it, besides an attention's context."""
    data = {
        source
        for layer in group
        for source in (layer.sources[:1] if layer.name == "cross-attention" else layer.sources)
    }
    most = 2 if any(layer.kind == "attention" for layer in group) else 1
    return len(data - set(group)) == len(_exits(group, targets)) <= most


def _is_rich(group: Sequence[Layer]) -> bool:
    """Whether a group is worth a drawing of its own."""
    has_join = any(layer.is_join and layer.sources[1:] for layer in group)
    return len(group) >= _LEAST_PLAIN_BLOCK or (has_join and len(group) > 1)


def block_calls(
    layers: Sequence[Layer], measurements: Measurements, names: Sequence[str]
) -> dict[int, list[Layer]]:
    """Choose the calls to draw as blocks: the outermost that repeat and are no stage of blocks."""
    targets, calls = targets_of(layers), measurements.calls
    position = {layer: at for at, layer in enumerate(layers)}
    groups = {
        call: group
        for call, group in layers_by_call(layers).items()
        if position[group[-1]] - position[group[0]] + 1 == len(group) > 1
        and len(group) <= _LONGEST_BLOCK
        and _is_closed(group, targets)
    }
    # Of a module and the wrapper around it, the inner one is the block, unless it has no name.
    alike = defaultdict(list)
    for call, group in groups.items():
        alike[group[0], group[-1]].append(call)
    chosen = [max(same, key=lambda c: (names[c] != UNNAMED, c)) for same in alike.values()]
    designs = Blocks(measurements).repeated
    # A class's other instances are variants of its block, as the first of a stage is.
    kinds: dict[int, Hashable] = {
        call: designs.get(call, ~call) if names[call] == UNNAMED else names[call] for call in chosen
    }
    uses = Counter(kinds.values())
    rich = {kinds[call] for call in chosen if _is_rich(groups[call]) and uses[kinds[call]] > 1}
    candidates = [call for call in sorted(chosen) if kinds[call] in rich]
    held: dict[int, Counter[Hashable]] = defaultdict(Counter)
    for call in candidates:
        outer = calls[call].parent
        while outer is not None:
            held[outer][kinds[call]] += 1
            outer = calls[outer].parent
    stages = {kinds[call] for call in candidates if max(held[call].values(), default=0) > 1}
    blocks: dict[int, list[Layer]] = {}
    for call in candidates:
        if kinds[call] not in stages and blocks.keys().isdisjoint(groups[call][0].path):
            blocks[call] = groups[call]
    return blocks


def block_of(group: Sequence[Layer], name: str, targets: Targets) -> Layer:
    """Return a block that holds copies of a group's layers, between ends of its own."""
    sources = sources_of(group)
    entries = [Layer("input", "", text="", channels=s.channels, extent=s.extent) for s in sources]
    copies = dict(zip(sources, entries, strict=True))
    for layer in group:
        copies[layer] = replace(layer, sources=[copies[source] for source in layer.sources])
    exits = [Layer("output", "", text="", sources=[copies[e]]) for e in _exits(group, targets)]
    for entry in entries[1:] if len(exits) == 1 else ():
        entry.text = "context"
    block = whole(group, "block", name)
    block.inner, block.width = [*copies.values(), *exits], str(block.channels)
    block.stride = _stride_of(group)
    return block


def _stride_of(group: Sequence[Layer]) -> str:
    """Multiply the strides on the way from a group's first source to its last layer."""
    scales: dict[Layer, Fraction] = {}
    for layer in group:
        scale = scales.get(layer.sources[0], Fraction(1)) if layer.sources else Fraction(1)
        factor = Fraction(layer.stride[1:] or 1)
        scales[layer] = scale / factor if layer.stride.startswith("/") else scale * factor
    last = scales[group[-1]]
    return stride_between([last.denominator], [last.numerator])


def wiring_of(layers: Sequence[Layer], key: Callable[[Layer], Hashable]) -> Hashable:
    """Return a key that is equal for lists whose layers have equal keys and are wired alike."""
    position = {layer: at for at, layer in enumerate(layers)}
    return tuple((key(layer), *map(position.__getitem__, layer.sources)) for layer in layers)


def appearance(layer: Layer) -> Hashable:
    """Return a key that is equal for layers and blocks that would be drawn the same."""
    return layer.label, layer.aside, layer.count, wiring_of(layer.inner, appearance)


def _main_name(group: Sequence[Layer], names: Sequence[str]) -> str:
    """Name a group after the module that holds most of it, if one does."""
    outer = len(whole(group, "block", "").path)
    calls = Counter(call for layer in group for call in layer.path[outer : outer + 1])
    most = [call for call, held in calls.items() if 2 * held > len(group)]
    return names[most[0]] if most else UNNAMED


def with_loops_as_blocks(layers: Sequence[Layer], names: Sequence[str]) -> list[Layer]:
    """Make blocks of layers that repeat with no module around each repeat."""
    targets = targets_of(layers)
    position = {layer: at for at, layer in enumerate(layers)}
    numbers: dict[Hashable, int] = {}
    keys = []
    for at, layer in enumerate(layers):
        data = layer.sources[:1] if layer.name == "cross-attention" else layer.sources
        key = layer.label, layer.extent, *(at - position[source] for source in data)
        is_single = layer.kind not in (*ENDS, "block")
        keys.append(numbers.setdefault(key, len(numbers)) if is_single else ~at)
    groups: dict[Layer, Sequence[Layer]] = {}
    for start, period, count in repeats(keys, lambda *_: 2):
        if period == 1 or period > _LONGEST_BLOCK:
            continue
        # The repeats may have been found from the middle of a block.
        for first in range(start, start + period):
            whole_repeats = count - (first > start)
            found = [layers[first + n * period :][:period] for n in range(whole_repeats)]
            if all(_is_closed(g, targets) and len(_exits(g, targets)) == 1 for g in found):
                if found[1:] and (_is_rich(found[0]) or found[2:]):
                    name = _main_name(found[0], names)
                    groups |= {block_of(group, name, targets): group for group in found}
                break
    return merged(layers, groups)


def with_runs(layers: Sequence[Layer], *, by_stage: bool) -> list[Layer]:
    """Fold equal layers that follow each other.

    `by_stage` also folds a block's variants, for as long as the resolution and width stay.
    """
    targets = targets_of(layers)

    def continues(before: Layer, layer: Layer) -> bool:
        if targets[before] != [layer] or layer.kind in ENDS or layer.is_join:
            return False
        if not set(layer.sources) <= {before, *before.sources[1:]}:
            return False
        if by_stage and layer.kind == before.kind == "block":
            is_alike = (
                len({(each.name, each.text, not each.inner) for each in (before, layer)}) == 1
            )
            # A dense block grows with each repeat, as it keeps what it was given.
            is_dense = any(
                last.kind == "concatenate" and layer.inner[0] in last.sources
                for last in layer.inner[-2:]
            )
            return is_alike and not layer.stride and (layer.channels == before.channels or is_dense)
        return appearance(layer) == appearance(before)

    runs: dict[Layer, list[Layer]] = {}  # by the last layer of each
    for layer in layers:
        before = next((s for s in layer.sources if s in runs and continues(s, layer)), None)
        runs[layer] = [*runs.pop(before), layer] if before else [layer]
    groups = {}
    for run in runs.values():
        if run[1:] or run[0].kind == "block":
            joined, count = whole(run, run[0].kind, ""), sum(layer.count for layer in run)
            head = replace(run[0], nodes=joined.nodes, count=count, members=run)
            head.channels, head.extent = joined.channels, joined.extent
            groups[head] = run
    return merged(layers, groups)


def closed(
    layers: Sequence[Layer],
    calls: Collection[int],
    names: Sequence[str],
    labels: Mapping[int, str],
    *,
    has_insets: bool = False,
) -> list[Layer]:
    """Replace the layers of some calls with a box for each. A small one may get an inset."""
    targets = targets_of(layers)
    groups: dict[Layer, Sequence[Layer]] = {}
    for call, inside in groupby(
        layers, lambda each: next((c for c in each.path if c in calls), None)
    ):
        group = list(inside)
        if call is None or not group[1:]:
            continue
        name, is_closed = names[call], _is_closed(group, targets)
        if name == UNNAMED:
            name = f"{len(group)} layers"
        block = block_of(group, name, targets)
        if not (has_insets and is_closed and len(group) <= _LONGEST_BLOCK):
            block.inner = ()
        if not is_closed:
            block.width, block.stride, block.extent = "", "", ()
        block.text = labels.get(call)
        groups[block] = group
    return merged(layers, groups)


def blockless_calls(layers: Sequence[Layer], depth: int, names: Sequence[str]) -> list[list[int]]:
    """Group by type the outermost calls below `depth` that hold no block, the fullest first."""
    found: dict[int, int] = {}
    for call, group in layers_by_call(layers).items():
        path = group[0].path
        is_plain = len(group) > 2 and all(not each.inner or each.name == UNNAMED for each in group)
        if is_plain and path.index(call) > depth and found.keys().isdisjoint(path):
            found[call] = len(group)
    kinds: dict[Hashable, list[int]] = defaultdict(list)
    for call in sorted(found, key=lambda call: -found[call]):
        kinds[call if names[call] == UNNAMED else names[call]].append(call)
    return list(kinds.values())


def squeezed(layers: Sequence[Layer], room: int) -> list[Layer]:
    """Keep the first and the last layers, `room` in all, and put the rest in one box."""
    groups: dict[Layer, Sequence[Layer]] = {}
    for kind in ENDS:
        ends = [layer for layer in layers if layer.kind == kind]
        if len(ends) > 2:
            groups[Layer(kind, "", text=f"{len(ends)} {kind}s")] = ends
    middle = [layer for layer in layers if layer.kind not in ENDS]
    rest = middle[room // 2 : len(middle) - room // 2]
    if rest[1:]:
        groups[whole(rest, "block", f"{sum(layer.count for layer in rest)} more layers")] = rest
    return merged(layers, groups)
