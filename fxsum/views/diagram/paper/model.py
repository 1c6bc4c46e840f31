"""A report as a paper describes it: named layers, the blocks that they form, and a caption."""

from __future__ import annotations

from collections.abc import Sequence

from fxsum.dag.measurements import Measurements
from fxsum.errors import bad_option
from fxsum.views.diagram.paper.compounds import with_compounds
from fxsum.views.diagram.paper.followers import captioned, with_followers_folded
from fxsum.views.diagram.paper.grouping import (
    block_calls,
    block_of,
    layers_by_call,
    with_loops_as_blocks,
)
from fxsum.views.diagram.paper.layers import Layer, merged, targets_of, whole
from fxsum.views.diagram.paper.naming import call_names
from fxsum.views.diagram.paper.reading import Reader
from fxsum.views.options import View, labels_by_module


class Model:
    """`layers` lists every layer, and `blocks` the same with each block's layers as one."""

    def __init__(self, measurements: Measurements, view: View) -> None:
        self.measurements, self.names = measurements, call_names(measurements)
        labels = dict(view.labels or {})
        by_module = labels_by_module(measurements, labels)
        self.titles = {
            number: by_module[call.module]
            for number, call in enumerate(measurements.calls)
            if call.module in by_module
        }
        span, self.depth = _focused(measurements, view.focus)
        reader = Reader(measurements, span, labels)
        layers = reader.layers()
        if not layers:
            expected = "'detailed', as nothing here depends on an input"
            raise bad_option("style", view.style, "has no data flow to draw", expected)
        layers = with_compounds(layers, reader)
        layers = with_followers_folded(layers, lambda layer: layer.path[-1] in self.titles)
        self.layers = self._renamed(layers)
        calls = block_calls(self.layers, measurements, self.names)
        self._rules = captioned(self.layers, calls.values())
        targets, blocks = targets_of(self.layers), {}
        for call, group in calls.items():
            block = block_of(group, self.names[call], targets)
            # A label for the module around some blocks, such as an encoder, names them.
            named = [self.titles[outer] for outer in block.path if outer in self.titles and outer]
            block.text = named[-1] if named else None
            blocks[block] = group
        self.blocks = with_loops_as_blocks(merged(self.layers, blocks), self.names)
        self._conditioning = reader.names_of(reader.conditioning)

    def caption(self, shown: Sequence[Layer]) -> list[str]:
        """Return the sentences that apply to the layers on a page."""
        kinds, asides = {layer.kind for layer in shown}, {layer.aside for layer in shown}
        sentences = [rule for kind, rule in self._rules.items() if rule and kind in kinds]
        if any(layer.kind == "concatenate" and not layer.aside for layer in shown):
            sentences.append("Concatenation is written ‖.")
        if self._conditioning and any(aside and aside in self._conditioning for aside in asides):
            names = " and ".join(self._conditioning.rsplit(", ", 1))
            sentences.append(f"The embedding of {names} is not drawn.")
        return sentences

    def _renamed(self, layers: list[Layer]) -> list[Layer]:
        """Give the user's label to a module's layer. Several that form no block become one."""
        if not self.titles:
            return layers
        blocks = block_calls(layers, self.measurements, self.names)
        holders = {
            outer for call, group in blocks.items() for outer in group[0].path if outer <= call
        }
        groups, taken = {}, set[Layer]()
        for call, group in layers_by_call(layers).items():
            if call in self.titles and call and call not in holders and taken.isdisjoint(group):
                layer = whole(group, "other", "") if group[1:] else group[0]
                layer.text = self.titles[call]
                groups[layer] = group
                taken.update(group)
        return merged(layers, groups)


def _focused(measurements: Measurements, focus: str | None) -> tuple[range, int]:
    """Return the nodes to draw, and how many calls deep they are."""
    if not focus:
        return range(len(measurements.nodes)), 0
    calls = measurements.calls
    found = [call for call in calls if call.module == focus][:1]
    # A container such as a ModuleList is never called itself.
    found = found or [call for call in calls if call.module.startswith(f"{focus}.")]
    span = range(found[0].start, max(call.stop for call in found)) if found else range(0)
    if not span:
        raise bad_option("focus", focus, "ran no operation", "a module that did")
    depth, parent = -(found[0].module != focus), found[0].parent
    while parent is not None:
        depth, parent = depth + 1, calls[parent].parent
    return span, depth
