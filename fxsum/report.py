"""`Report`: the public face of an analysis."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import attrgetter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from fxsum._utils.units import format_count
from fxsum.checks.waste import advice_on
from fxsum.dag.graph import Attributes, watched
from fxsum.dag.measurements import SUMMED, Measurements
from fxsum.dag.records import (
    Advice,
    Estimate,
    Generation,
    Measured,
    ModuleTotals,
    Note,
    Peak,
    Training,
)
from fxsum.errors import printable
from fxsum.hardware.gpus import Gpu, as_gpu
from fxsum.memory.tensors import tensors_at_peak
from fxsum.spec import Spec, spec_of
from fxsum.views.options import (
    DiagramOptions,
    PlotOptions,
    RecordOptions,
    SaveOptions,
    TreeOptions,
    View,
    checked,
)
from fxsum.views.outline.receptive import fields_of_modules
from fxsum.views.text import tables, terminal
from fxsum.views.text.grid import plain

if TYPE_CHECKING:
    import os

    import graphviz
    import networkx as nx
    from matplotlib.figure import Figure
    from typing_extensions import Unpack

    from fxsum.views.text.exports import Record

_T = TypeVar("_T")


class Report:
    """What a model holds and what one call of it costs. Made by `analyze`, `summary` or `load`."""

    def __init__(self, measurements: Measurements, gpu: Gpu | None = None) -> None:
        self._cached, self._cached_at = measurements, (Attributes.edits, len(measurements.graph))
        self._gpu = gpu  # of its estimate; a saved report has only the name
        self._derived: dict[str, Any] = {}
        self._shown_in_cell: int | None = None

    @property
    def _measurements(self) -> Measurements:
        """The data, with no sum that is older than the last edit of the graph."""
        now = Attributes.edits, len(self._cached.graph)
        if now != self._cached_at:
            self._cached, self._cached_at = replace(self._cached), now
            self._derived = {}
        return self._cached

    def _once(self, name: str, derive: Callable[[Measurements], _T]) -> _T:
        """Work something out when it is first asked for, and again after an edit of the graph."""
        measurements = self._measurements
        if name not in self._derived:
            self._derived[name] = derive(measurements)
        return self._derived[name]  # type: ignore[no-any-return]

    def _if_traced(self, number: int) -> int | None:
        return number if self._measurements.traced else None

    @property
    def params(self) -> int:
        """Elements of each distinct parameter, called or not."""
        return self._measurements.totals.params

    @property
    def trainable_params(self) -> int:
        """The part of `params` that requires a gradient."""
        return self._measurements.totals.trainable_params

    @property
    def active_params(self) -> int:
        """`params`, less the experts that a router does not pick for one token."""
        return self._measurements.active_params

    @property
    def param_bytes(self) -> int:
        """The storage of the parameters."""
        return self._measurements.totals.param_bytes

    @property
    def param_bytes_by_dtype(self) -> dict[str, int]:
        """`param_bytes` by the dtype's name, the largest share first."""
        return self._measurements.param_bytes_by_dtype

    @property
    def buffer_bytes(self) -> int:
        """The storage of the registered buffers."""
        return self._measurements.buffer_bytes

    @property
    def macs(self) -> int | None:
        """Multiply-accumulates of matrix products, for the whole batch."""
        return self._if_traced(self._measurements.totals.macs)

    @property
    def flops(self) -> int | None:
        """Twice `macs`, plus all other arithmetic."""
        return self._if_traced(self._measurements.totals.flops)

    @property
    def flops_per_token(self) -> int | None:
        """`flops` over the tokens, less a tower that sees none; None if the model takes none."""
        return self._measurements.flops_per_token

    @property
    def activation_bytes(self) -> int | None:
        """New storage that the operations' outputs take, summed over the call."""
        return self._if_traced(self._measurements.totals.activation_bytes)

    @property
    def peak_bytes(self) -> int | None:
        """The most tensor storage alive at once in the forward pass, weights included."""
        peak = self._measurements.peak
        return None if peak is None else peak.total

    @property
    def peak(self) -> Peak | None:
        """The module where `peak_bytes` falls, what it is made of, and its largest `tensors`."""
        return self._once("peak", _peak_of)

    @property
    def cache_bytes(self) -> int | None:
        """The key-value cache or recurrent state that the call returns."""
        return self._if_traced(self._measurements.cache_bytes)

    @property
    def training(self) -> Training | None:
        """The cost of a training step, with `mode="train"`."""
        return self._once("training", _training_of)

    @property
    def generation(self) -> Generation | None:
        """The steps after the prefill, and the memory of the whole call, with `generate=`."""
        return self._measurements.generation

    @property
    def estimate(self) -> Estimate | None:
        """Whether it fits on a GPU and how long it takes there, with `gpu=`."""
        return self._measurements.estimate

    def on(self, gpu: str | os.PathLike[str] | Gpu) -> Report:
        """Return this report with an estimate for a GPU. It needs neither the model nor torch."""
        from fxsum.simulate.cluster.estimate import estimated_on_devices

        described = as_gpu(gpu)
        return Report(estimated_on_devices(self._measurements, described), described)

    @property
    def measured(self) -> Measured | None:
        """The time and the peak of a real run, if `profile` made the report."""
        return self._measurements.measured

    @property
    def advice(self) -> list[Advice]:
        """Waste, each with what mending it would save, the most first. Seconds need `gpu=`."""
        return list(self._once("advice", lambda measurements: advice_on(measurements, self._gpu)))

    @property
    def inputs(self) -> tuple[Spec, ...]:
        """The input tensors, depth first."""
        return tuple(spec_of(*node["outputs"][0][:2]) for node in self._measurements.inputs)

    @property
    def outputs(self) -> tuple[Spec, ...]:
        """The output tensors, depth first."""
        return tuple(spec_of(*node["outputs"][0][:2]) for node in self._measurements.outputs)

    @property
    def modules(self) -> Mapping[str, ModuleTotals]:
        """Each module's sums, children included, by qualified name. The root's name is ""."""
        return MappingProxyType(self._once("modules", _modules_of))

    @property
    def graph(self) -> nx.DiGraph[int]:
        """The operations and the tensors between them. Every total is a sum over its nodes."""
        return watched(self._cached.graph)

    @property
    def notes(self) -> tuple[Note, ...]:
        """Remarks and mistakes, each with a `code`, a `place`, a `message` and a `source`."""
        return self._measurements.notes

    @property
    def exact(self) -> bool:
        """False if a drawn value steered the run or an operation went uncounted."""
        return self._measurements.exact

    def tree(self, **options: Unpack[TreeOptions]) -> str:
        """The module hierarchy, with runs of alike blocks folded and the costliest parts open.

        `depth` opens that many levels, `expand` lists modules to open, `fold=False` lists every
        block, and `focus` names one module to show.
        `columns` chooses the columns, `sort` puts the costliest first, `rounded=False`
        prints every digit, and `width` is the most characters in a line.
        """
        view = checked(self._measurements, options, TreeOptions.__annotations__, "tree()")
        return plain(tables.tree_lines(self._measurements, view))

    def table(self, **options: Unpack[TreeOptions]) -> str:
        """The operations in the order they ran. It takes the options of `tree`."""
        view = checked(self._measurements, options, TreeOptions.__annotations__, "table()")
        return plain(tables.table_lines(self._measurements, view))

    def records(self, **options: Unpack[RecordOptions]) -> list[Record]:
        """The table's rows as dictionaries, as `pandas.DataFrame` takes them.

        Here `fold` is False unless you pass it, so each operation has a record.
        """
        from fxsum.views.text import exports

        given = {"fold": False, **options}
        view = checked(self._measurements, given, RecordOptions.__annotations__, "records()")
        return exports.records(self._measurements, view)

    def diagram(self, **options: Unpack[DiagramOptions]) -> graphviz.Digraph:
        """The data flow, with modules as frames. `depth`, `fold` and `focus` are as in `tree`.

        `style="paper"` draws a figure that fits a page, with each block once and layers named as
        papers name them. `labels` renames boxes, as in `{"Bottleneck": "Residual block"}`.
        `direction` is "down", "up" or "right". `heat` names a cost to colour the boxes by.
        `frames=False` leaves frames only around repeats, and `aspect` is the shape to aim for, as a
        width over a height.
        """
        from fxsum.views.diagram.drawing import diagram_of

        view = checked(self._measurements, options, DiagramOptions.__annotations__, "diagram()")
        return diagram_of(self._measurements, view)

    def plot(self, chart: str, /, **options: Unpack[PlotOptions]) -> Figure:
        """A matplotlib figure, as wide as a paper's column.

        `chart` is "memory", "roofline", "pipeline", or a cost such as "macs" or "seconds" for a bar
        for each layer. The bars take `depth`, `expand`, `fold` and `focus`, as in `tree`.
        """
        from fxsum.views.charts.plots import figure_of

        return figure_of(self._measurements, chart, options)

    def save(self, path: str | os.PathLike[str], **options: Unpack[SaveOptions]) -> None:
        """Write json, csv, md, tex, txt, html, graphml, dot, svg, png or pdf, by the path's suffix.

        The options are those of the view that the format holds. `load` reads the json back.
        A ".pickle" is a snapshot for torch's memory viewer, and a ".trace.json" the estimated
        timeline for Perfetto.
        """
        from fxsum.views import files

        files.save(self._measurements, path, options)

    def show(self, **options: Unpack[TreeOptions]) -> None:
        """Print the tree and the totals, or display them in a notebook. See `tree` for options."""
        view = checked(self._measurements, options, TreeOptions.__annotations__, "show()")
        if shell := terminal.notebook_shell():
            self._display(view)
            self._shown_in_cell = shell.execution_count
        else:
            view = replace(view, width=view.width or terminal.terminal_width())
            terminal.print_lines(tables.summary_lines(self._measurements, view))

    def _display(self, view: View) -> None:
        from fxsum.views.html import notebook

        notebook.display(self._measurements, view)

    def _ipython_display_(self) -> None:
        # A cell that ends in `summary(...)` has shown this report, and now has it as its value.
        shell = terminal.notebook_shell()
        shown_in_cell, self._shown_in_cell = self._shown_in_cell, None
        if shell is None or shown_in_cell != shell.execution_count:
            self._display(View())

    def _repr_html_(self) -> str:
        from fxsum.views.html import notebook

        return notebook.notebook_html(self._measurements, View())

    def __str__(self) -> str:
        return plain(tables.summary_lines(self._measurements, View()))

    def __repr__(self) -> str:
        figures = [f"{format_count(self.params)} params"]
        figures += [] if self.macs is None else [f"{format_count(self.macs)} MACs"]
        figures += [] if self.exact else ["not exact"]
        return f"<Report of {printable(self._measurements.name)[:40]}: {', '.join(figures)}>"

    def __eq__(self, other: object) -> bool:
        from fxsum.dag.saved import to_data

        if not isinstance(other, Report):
            return NotImplemented
        return to_data(self._measurements) == to_data(other._measurements)

    def __hash__(self) -> int:
        return hash((self._measurements.name, self._measurements.totals))

    def __reduce__(self) -> tuple[type[Report], tuple[Measurements, Gpu | None]]:
        # `replace` leaves the cached sums behind.
        return Report, (replace(self._measurements), self._gpu)


def _peak_of(measurements: Measurements) -> Peak | None:
    peak = measurements.peak
    return peak and peak._with_tensors(tensors_at_peak(measurements, is_forward=True))


def _training_of(measurements: Measurements) -> Training | None:
    step = measurements.training
    if step is None or step.peak is None:
        return step
    tensors = tensors_at_peak(measurements, is_forward=False)
    return replace(step, peak=step.peak._with_tensors(tensors))


def _modules_of(measurements: Measurements) -> dict[str, ModuleTotals]:
    fields = fields_of_modules(measurements)
    return {
        name: ModuleTotals(*attrgetter(*SUMMED)(totals), receptive_field=fields.get(name))  # type: ignore[misc]
        for name, totals in measurements.module_totals.items()
    }


def load(path: str | os.PathLike[str]) -> Report:
    """The report that `Report.save` wrote to a json file."""
    from fxsum.dag.saved import read

    return Report(read(path))


def measurements_of(report: Report) -> Measurements:
    """Return the data behind a report, for fxsum's own layers."""
    return report._measurements


def memory_of(report: Report) -> int | None:
    """Return the bytes that have to fit: the peak of the whole call, step or generation."""
    return report._measurements.memory_bytes
