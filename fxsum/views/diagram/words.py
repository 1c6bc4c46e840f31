"""The lines of text in the boxes and frames of a detailed diagram."""

from __future__ import annotations

import re
from itertools import takewhile

from fxsum._utils.units import format_count, format_shape
from fxsum.dag.measurements import Measurements
from fxsum.views.diagram.boxes import PLUMBING, Box, Frame
from fxsum.views.diagram.lettering import SIZE, SMALL, broken_at_dots, styled, uncapitalised
from fxsum.views.diagram.palette import MUTED
from fxsum.views.options import View, labels_by_module
from fxsum.views.outline import facts
from fxsum.views.outline.cells import HEADINGS, counted_type, format_figure, format_shapes
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT, MACS, PARAMS, Figures, Part
from fxsum.views.outline.runs import is_parallel

CONTAINERS = ("Sequential", "ModuleList", "ModuleDict")
_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z][a-z]+\d*|.")


def shared_prefix(measurements: Measurements) -> str:
    """Return the words that begin the type of every module with submodules, such as "Llama"."""
    modules = measurements.modules
    parents = {module.parent for module in modules.values() if module.parent is not None}
    types = {modules[name].type for name in parents}.difference(CONTAINERS)
    if len(types) < 2:
        return ""
    columns = zip(*(_WORD.findall(kind)[:-1] for kind in types), strict=False)  # each keeps a word
    return "".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, columns))


class Words:
    """Writes the labels of one diagram, as lines of Graphviz's HTML-like text."""

    def __init__(self, outline: Outline, view: View) -> None:
        self._outline, self._view = outline, view
        self._labels = labels_by_module(outline.measurements, view.labels or {})
        prefix = shared_prefix(outline.measurements)
        self._prefix = re.compile(rf"\b{re.escape(prefix)}(?=[A-Z])" if prefix else "$^")

    def costs(self, figures: Figures) -> list[str]:
        words = {PARAMS: "param", MACS: "MAC"}
        costs = [
            f"{format_count(figures[at])} {word}{'s' * (figures[at] > 1)}"
            for at, word in words.items()
            if figures[at]
        ]
        heat = self._view.heat
        if heat and AT[heat] not in words and figures[AT[heat]]:
            costs.append(
                f"{format_figure(heat, figures[AT[heat]])} {uncapitalised(HEADINGS[heat])}"
            )
        return costs

    def _remarks(self, part: Part) -> list[str]:
        """Return "in parallel" and "weights shared", where they apply to a part."""
        outline = self._outline
        remarks = ["in parallel"] if is_parallel(outline.measurements, part) else []
        totals = outline.measurements.module_totals
        is_reused = not part.figures[PARAMS] and any(
            totals[piece.module].params
            or any(weight.numel for weight in outline.weights.get(piece.module, ()))
            for piece in part.pieces()
            if piece.kind == "module"
        )
        return [*remarks, "weights shared"] if part.shares_weights or is_reused else remarks

    def _name(self, part: Part, name: str, frame: Frame | None) -> str:
        """Return the user's label, or else a name in which "0" reads "layers.0"."""
        is_module = part.kind != "bundle" and all(p.kind == "module" for p in part.first_pieces())
        if is_module and part.module in self._labels:
            return self._labels[part.module]
        is_bare = name[:1].isdigit() and frame is not None and frame.part.kind == "module"
        return f"{frame.label.rpartition('.')[2]}.{name}" if frame and is_bare else name

    def of_frame(self, frame: Frame) -> list[str]:
        """Return a frame's title. Short lines stay in the corner, clear of arrows that enter."""
        part, is_run = frame.part, frame.part.kind == "run"
        lines = [styled(f"×{part.count}", SIZE + 4, bold=True) if is_run else ""]
        lines += [styled(words, SMALL) for words in self._remarks(part)] if is_run else []
        pieces = broken_at_dots(self._name(part, frame.label, frame.parent))
        lines += [styled(piece, SMALL + 1, bold=True) for piece in pieces]
        if part.type != "Sequential":
            lines.append(styled(self._prefix.sub("", part.type), SMALL, MUTED))
        if is_run:
            lines += [styled(f"{cost} in all", SMALL, MUTED) for cost in self.costs(part.figures)]
        return lines

    def of_end(self, box: Box, is_used: bool, is_shared: bool) -> list[str]:
        assert box.end is not None
        tensors = box.end.tensors
        if len(tensors) == 1:
            detail = str(tensors[0])
        else:
            size = format_figure("_bytes", sum(tensor.nbytes for tensor in tensors))
            detail = (
                f"{len(tensors)} tensors, {size}" if len(tensors) > 2 else format_shapes(tensors)
            )
        name = "input" if is_shared and box.kind == "input" else box.end.label
        name = (self._view.labels or {}).get(name, name)
        lines = [styled(name, bold=True), styled(detail, SMALL, MUTED)]
        if box.kind == "input" and not is_used:
            is_partial = facts.is_partial(self._outline.measurements)
            words = "unused before the failure" if is_partial else "no operation uses it"
            lines.append(styled(words, SMALL, MUTED))
        return lines

    def of_layer(self, box: Box, is_used: bool) -> list[str]:
        part, modules = box.part, self._outline.measurements.modules
        types = []
        for row in box.rows:
            kernel = modules[row.part.module].kernel if row.part.kind == "module" else None
            types.append(
                self._prefix.sub("", counted_type(row.part))
                + (f" {format_shape(kernel)}" if kernel and kernel[1:] else "")
            )
        name = styled(self._name(part, box.prefix + part.label, box.frame), bold=True)
        kind = " + ".join(types) if part.kind != "operation" or part.type != "(function)" else ""
        if part.kind == "operation" and box.family in PLUMBING and kind.startswith("(with "):
            name, kind = styled(kind[len("(with ") : -1], bold=True), "(parameter)"
        costs = " · ".join(self.costs(box.figures))
        if costs and part.kind == "run":
            costs += " in all"
        if self._outline.is_uncalled(part):
            costs += " · weights used elsewhere" if is_used else " · not called"
        costs = " · ".join(filter(None, [costs, *self._remarks(part)]))
        detail = styled(costs, SMALL, MUTED) if costs else ""
        if not kind:
            return [name, detail]
        if self._view.direction != "right":
            return [name + styled(f"  {kind}"), detail]
        return [name, styled(kind, SMALL), detail]
