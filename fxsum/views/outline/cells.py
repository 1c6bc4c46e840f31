"""The text of a row's cells, shared by the terminal, Markdown, LaTeX and HTML."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache

from fxsum._utils.units import format_bytes, format_count, format_seconds, format_shape
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import TensorInfo
from fxsum.errors import printable
from fxsum.views.options import View, measured
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT, PARAMS, Part, whole
from fxsum.views.outline.receptive import Field, receptive_fields
from fxsum.views.outline.rows import Row

HEADINGS = {
    "input": "Input",
    "output": "Output",
    "weight": "Weight",
    "kernel": "Kernel",
    "params": "Params",
    "trainable_params": "Trainable",
    "param_bytes": "Weight bytes",
    "macs": "MACs",
    "flops": "FLOPs",
    "activation_bytes": "Activations",
    "backward_macs": "Backward MACs",
    "backward_flops": "Backward FLOPs",
    "saved_bytes": "Saved",
    "seconds": "Est. time",
    "measured_seconds": "Measured",
    "bound": "Bound by",
    "receptive_field": "Receptive field",
}
ZERO = "·"


@lru_cache(maxsize=1024)  # a tree repeats a few figures many times
def format_figure(column: str, figure: int, rounded: bool = True) -> str:
    figure = whole(figure)
    if column.endswith("seconds"):
        return format_seconds(figure) if rounded else f"{figure:.9f}"
    if not rounded:
        return f"{figure:,}"
    return format_bytes(figure) if column.endswith("_bytes") else format_count(figure)


def format_share(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else "100%" if share >= 0.9995 else f"{share:.1%}"


def format_shapes(tensors: Sequence[TensorInfo]) -> str:
    """Format the first tensor's shape, with "+n" if n more tensors follow."""
    more = f" +{len(tensors) - 1}" if len(tensors) > 1 else ""
    return format_shape(tensors[0].shape) + more if tensors else ""


def is_inference(measurements: Measurements) -> bool:
    """Whether a report is of a call in eval mode, where it does not matter what is trainable."""
    return measurements.traced and measurements.settings["mode"] != "train"


def counted_type(part: Part) -> str:
    return f"{part.type} ×{part.count}" if part.count > 1 else part.type


def bound_of(outline: Outline, part: Part) -> str:
    """Name what most of a part's estimated time goes to."""
    seconds: dict[str, float] = defaultdict(float)
    for piece in part.pieces():
        for node in outline.measurements.nodes[piece.span.start : piece.span.stop]:
            seconds[node["bound"]] += node["seconds"]
    return max(seconds, key=seconds.__getitem__, default="")


def table_name(outline: Outline, part: Part) -> tuple[str, str, str]:
    """Return a row's module, type, and operation or parameter. A run uses its first repeat's."""
    measurements = outline.measurements
    first = next(part.pieces())
    if part.kind == "bundle" or (part.kind == "run" and not part.is_functional and part.period[1:]):
        return part.module, part.type, ""
    kind = measurements.modules[part.module].type if part.module else measurements.name
    if first.kind == "parameter":
        return part.module, kind, first.label.rpartition(".")[2]
    return part.module, kind, part.label if first.kind == "operation" else ""


class Cells:
    """Formats the rows of one view."""

    def __init__(self, outline: Outline, view: View) -> None:
        self.outline = outline
        self.rounded = view.rounded
        self.cost = view.sort or outline.main_cost
        self.columns = list(self._usual(view) if view.columns is None else view.columns)

    def _usual(self, view: View) -> list[str]:
        """Return the default columns for this report."""
        measurements, total = self.outline.measurements, self.outline.root.figures
        wanted = ["output" if measurements.traced else "weight", "params"]
        if 0 < total[AT["trainable_params"]] < total[PARAMS] and not is_inference(measurements):
            wanted.append("trainable_params")
        if measurements.traced:
            wanted.append("flops" if total[AT["flops"]] and not total[AT["macs"]] else "macs")
            wanted.append("saved_bytes" if measurements.training else "activation_bytes")
            wanted += ["seconds", "measured_seconds", "bound"]
        else:
            wanted.append("param_bytes")
        return measured(measurements, [*dict.fromkeys([*wanted, self.cost]), "share"])

    def dispensable(self) -> list[str]:
        """Return the columns that a narrow page may drop, in order: words go before figures."""
        memory = ["activation_bytes", "saved_bytes"]
        order = [*memory, "share"] if "seconds" in self.columns else ["share", *memory]
        order = ["bound", "type", *order, "param_bytes", "trainable_params", "weight", "output"]
        present = {*self.columns, "type"} - {self.cost}
        return [name for name in order if name in present]

    @property
    def total_label(self) -> str:
        root = self.outline.root
        return f"Total of {printable(root.module)}" if root.module else "Total"

    def total(self, column: str) -> str:
        if column not in AT:
            return ""
        return format_figure(column, self.outline.root.figures[AT[column]], self.rounded)

    def table_names(self, rows: Sequence[Row]) -> list[list[str]]:
        """Return a table's name columns, each as its heading, its rows and its total cell."""
        names = [table_name(self.outline, row.part) for row in rows]
        modules, types, operations = ([printable(name[at]) for name in names] for at in range(3))
        modules = [module or "(model)" for module in modules]
        columns = [["Module", *modules, self.total_label], ["Type", *types, ""]]
        if any(operations):
            heading = "Operation" if self.outline.measurements.traced else "Parameter"
            columns.append([heading, *operations, ""])
        return columns

    def heading(self, column: str) -> str:
        if column != "share":
            return HEADINGS[column]
        cost = "Time" if self.cost.endswith("seconds") else HEADINGS[self.cost]
        return f"Share of {cost if cost[1].isupper() else cost.lower()}"

    def label(self, row: Row) -> str:
        if not row.is_each:
            return printable(row.part.label)
        return "each call" if row.part.shares_weights else f"each of {row.part.count}"

    def type(self, row: Row) -> str:
        if row.is_each:
            return "(weights shared)" if row.part.shares_weights else ""
        remark = " (not called)" if self.outline.is_uncalled(row.part) else ""
        return printable(counted_type(row.part)) + remark

    def share(self, row: Row) -> float:
        """Return a row's fraction of the root's cost, counting all its repeats."""
        at = AT[self.cost]
        if row.is_each or not row.figures[at]:
            return 0.0
        return row.in_all[at] / self.outline.root.figures[at]

    def text(self, row: Row, column: str) -> str:
        if column == "share":
            share = self.share(row)
            return format_share(share) if share else ""
        if column not in AT:
            return "" if row.is_each else self.description(row.part, column)
        figure = row.figures[AT[column]]
        if figure:
            return format_figure(column, figure, self.rounded)
        return "shared" if column == "params" and self._owns_weights(row.part) else ZERO

    def _owns_weights(self, part: Part) -> bool:
        owned = self.outline.weights.get(part.module, ()) if part.kind == "module" else ()
        return any(weight.numel for weight in owned)

    @cached_property
    def _fields(self) -> list[Field]:
        return receptive_fields(self.outline.measurements)

    def description(self, part: Part, column: str) -> str:
        """Return the text of a cell that holds no sum, such as a shape."""
        if column == "receptive_field":
            last = max((piece.span[-1] for piece in part.pieces() if piece.span), default=None)
            field = None if last is None else self._fields[last]
            return format_shape(field) if field else ""
        if column == "bound":
            return bound_of(self.outline, part)
        if column == "input":
            return format_shapes(self.outline.inputs(part))
        if column == "output" or (column == "weight" and part.kind == "parameter"):
            return format_shapes(self.outline.outputs(part))
        if part.kind == "bundle" or (part.kind == "run" and len(part.period) > 1):
            return ""
        if part.kind == "operation" and not part.figures[PARAMS]:
            return ""
        if column == "kernel":
            kernel = self.outline.measurements.modules[part.module].kernel
            return format_shape(kernel) if kernel else ""
        weights = self.outline.weights.get(part.module)
        return format_shape(max(weights, key=lambda w: w.numel).shape) if weights else ""


def legend(rows: Sequence[Row]) -> str:
    """Return the sentence that explains a tree's ×n rows, or "" if it has none."""
    if any(row.is_each for row in rows):
        return "Shares and ×n rows count every repeat. The rows under a ×n row count one."
    return "A ×n row counts every repeat." if any(row.part.count > 1 for row in rows) else ""
