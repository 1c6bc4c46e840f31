"""`compare` and `ModelTable`: the table that papers have, with a row for each model."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from fxsum._utils.units import format_rate, format_shape, unit_for
from fxsum.dag.saved import as_path
from fxsum.errors import FxsumError, bad_option, did_you_mean, named, printable, train_mode
from fxsum.hardware.gpus import Gpu
from fxsum.report import Report, load, measurements_of
from fxsum.views.files import suffix_among, write_whole
from fxsum.views.outline import facts
from fxsum.views.outline.cells import HEADINGS, format_figure, is_inference
from fxsum.views.text import exports
from fxsum.views.text.grid import Column, Page, plain

Source: TypeAlias = "Report | str | os.PathLike[str]"

COLUMNS = (
    *("model", "input", "setting", "params", "trainable_params", "active_params", "param_bytes"),
    *("macs", "flops", "activation_bytes", "backward_macs", "backward_flops", "saved_bytes"),
    *("decoding_flops", "peak_bytes", "seconds", "compiled_seconds", "fits"),
)
_HEADINGS = HEADINGS | {
    "model": "Model",
    "setting": "Setting",
    "active_params": "Active",
    "decoding_flops": "Decoding FLOPs",
    "peak_bytes": "Peak",
    "seconds": "Eager",
    "compiled_seconds": "Compiled",
    "fits": "Fits",
}
_ON_REQUEST = ("param_bytes", "activation_bytes", "backward_macs", "saved_bytes")
_WORDS = ("model", "input", "setting", "fits")
_NEEDS = {
    **dict.fromkeys(("backward_macs", "backward_flops", "saved_bytes"), "mode"),
    **dict.fromkeys(("seconds", "compiled_seconds", "fits"), "gpu"),
    "decoding_flops": "generate",
}
_LEAST_IN_A_UNIT = 0.01


def _record(name: str, report: Report) -> dict[str, Any]:
    measurements, estimate = measurements_of(report), report.estimate
    inputs = [node["outputs"][0] for node in measurements.inputs if not node["is_cache"]]
    shapes = list(dict.fromkeys(format_shape(tensor.shape) for tensor in inputs))
    options = [*facts.option_phrases(measurements), measurements.settings["optimizer"]]
    return {
        "model": name,
        "input": ", ".join(shapes[:3] + ["…"] * (len(shapes) > 3)),
        "setting": ", ".join(filter(None, options)) if measurements.traced else "",
        "params": report.params,
        "trainable_params": report.trainable_params,
        "active_params": report.active_params,
        "param_bytes": measurements.totals.param_bytes,
        "macs": report.macs,
        "flops": report.flops,
        "activation_bytes": report.activation_bytes,
        "backward_macs": report.training and report.training.backward_macs,
        "backward_flops": report.training and report.training.backward_flops,
        "saved_bytes": report.training and report.training.saved_bytes,
        "decoding_flops": report.generation and report.generation.flops,
        "peak_bytes": measurements.memory_bytes,
        "seconds": estimate and estimate.seconds,
        "compiled_seconds": estimate and estimate.compiled_seconds,
        "fits": estimate and estimate.fits,
        "exact": report.exact,
    }


def _with_units(column: str, figures: Sequence[Any], beside: Sequence[Any]) -> list[str]:
    """Return a heading and cells of three digits, in the unit of the largest figure.

    Figures that stand `beside` them count too, so that two columns of times have one unit.
    If that unit is much too large for another figure, each cell has its own.
    """
    sizes = [figure for figure in (*figures, *beside) if figure] or [0]
    factor, unit = unit_for(column, max(sizes))
    is_shared = unit not in ("", "B") and min(sizes) >= _LEAST_IN_A_UNIT * factor

    def cell(figure: Any) -> str:
        if is_shared:
            return format_rate(figure / factor)
        return format_figure(column.removeprefix("compiled_"), figure)

    heading = f"{_HEADINGS[column]} ({unit})" if is_shared else _HEADINGS[column]
    return [heading, *("–" if figure is None else cell(figure) for figure in figures)]


def _points_aligned(cells: Sequence[str], blank: Callable[[str], str]) -> list[str]:
    """Pad bare numbers so that their decimal points line up. `blank` makes a text's space."""
    tails = [re.fullmatch(r"[\d,]+(\.\d+|)", cell) for cell in cells]
    longest = re.sub(r"\d", "0", max((tail[1] for tail in tails if tail), key=len, default=""))
    return [
        cell + blank(longest[len(tail[1]) :]) if tail and len(tail[1]) < len(longest) else cell
        for cell, tail in zip(cells, tails, strict=True)
    ]


def _check_columns(columns: Sequence[str]) -> None:
    """Raise unless `columns` is a list of the columns that a table of models can have."""
    if isinstance(columns, str) or not isinstance(columns, Sequence):
        raise bad_option("columns", columns, "is not a list", "one such as ['params', 'macs']")
    for column in columns:
        if column not in COLUMNS:
            expected, hint = f"any of {', '.join(COLUMNS)}", did_you_mean(str(column), COLUMNS)
            raise bad_option("columns", column, "is no column of a table of models", expected, hint)


class ModelTable:
    """Several models' totals, side by side. Made by `compare`; print it for a table of text."""

    def __init__(
        self, reports: Sequence[tuple[str, Report]], columns: Sequence[str] | None = None
    ) -> None:
        self._records = [_record(name, report) for name, report in reports]
        if columns is None:
            self._recorded = [column for column in COLUMNS if column not in _ON_REQUEST]
            self._shown = list(filter(self._says_something, self._recorded))
            if all(is_inference(measurements_of(report)) for _, report in reports):
                self._shown = [column for column in self._shown if column != "trainable_params"]
            return
        _check_columns(columns)
        self._recorded = self._shown = list(dict.fromkeys(["model", *columns]))
        for column in columns:
            if all(record[column] is None for record in self._records):
                raise FxsumError(
                    f"None of the reports has {column!r}. Make them with an input"
                    + (f" and {_typed(_NEEDS[column])}." if column in _NEEDS else "."),
                    option="columns",
                    got=column,
                )

    def _says_something(self, column: str) -> bool:
        values = [record[column] for record in self._records]
        if column == "setting":
            return len(set(filter(None, values))) > 1
        if column.endswith("_params"):
            return values != [record["params"] for record in self._records]
        return any(value not in (None, "") for value in values)

    def _cells(self, column: str) -> list[str]:
        values = [record[column] for record in self._records]
        if column == "fits":
            values = [{True: "yes", False: "no", None: "–"}[value] for value in values]
        elif column == "model":
            values = [record["model"] + "*" * (not record["exact"]) for record in self._records]
        elif column not in _WORDS:
            times = filter(self._records[0].__contains__, ("seconds", "compiled_seconds"))
            beside = [record[time] for time in times for record in self._records]
            return _with_units(column, values, beside if column.endswith("seconds") else ())
        return [_HEADINGS[column], *map(printable, values)]

    def _sheet(
        self, escape: Callable[[str], str], blank: Callable[[str], str]
    ) -> tuple[list[list[str]], list[bool]]:
        """Return the escaped rows, headings first, and whether each column holds numbers."""
        columns = []
        for name in self._shown:
            cells = list(map(escape, self._cells(name)))
            columns.append(cells if name in _WORDS else _points_aligned(cells, blank))
        rows = [list(row) for row in zip(*columns, strict=True)]
        return rows, [name not in _WORDS for name in self._shown]

    def _remarks(self) -> list[str]:
        settings = {record["setting"] for record in self._records} - {""}
        remarks = [f"All in {setting}." for setting in settings if len(settings) == 1]
        if {"seconds", "compiled_seconds"} & {*self._shown}:
            remarks.append("Times are estimates.")
        if self._says_something("decoding_flops") and {"macs", "flops"} & {*self._shown}:
            remarks.append("MACs and FLOPs are the prefill's.")
        is_exact = all(record["exact"] for record in self._records)
        return remarks + ["* Not exact: see its report's notes."] * (not is_exact)

    def records(self) -> list[dict[str, Any]]:
        """Return a dict for each model, unrounded, as `pandas.DataFrame` takes them."""
        keys = [*self._recorded, "exact"]
        return [{key: record[key] for key in keys} for record in self._records]

    def markdown(self) -> str:
        """Return the table as Markdown."""
        remarks = exports.markdown_text(" ".join(self._remarks()))
        table = exports.markdown_table(*self._sheet(exports.markdown_text, lambda _: ""))
        return f"{table}\n\n{remarks}".rstrip() + "\n"

    def latex(self) -> str:
        """Return the table as a LaTeX `tabular`, which needs the booktabs package."""
        rows, is_number = self._sheet(exports.latex_text, r"\phantom{{{}}}".format)
        return exports.latex_table([rows[:1], rows[1:]], is_number, self._remarks())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a txt, md, tex, csv or json file, by the path's suffix."""
        write_whole(path, FORMATS[suffix_of(path)](self))

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def __str__(self) -> str:
        rows, is_number = self._sheet(str, lambda text: " " * len(text))
        columns = list(map(Column, map(list, zip(*rows, strict=True)), is_number))
        page = Page(None)
        table = plain(page.grid(columns, page.widths(columns)))
        return f"{table}\n{page.safe(' '.join(self._remarks()))}".rstrip()

    __repr__ = __str__


def _as_csv(table: ModelTable) -> str:
    out, records = io.StringIO(), table.records()
    writer = csv.writer(out)
    writer.writerow(records[0])
    for record in records:
        if "input" in record:
            record["input"] = record["input"].replace("×", "x")
        writer.writerow(map(exports.csv_cell, record.values()))
    return out.getvalue()


FORMATS: dict[str, Callable[[ModelTable], str]] = {
    "txt": lambda table: f"{table}\n",
    "md": ModelTable.markdown,
    "tex": ModelTable.latex,
    "csv": _as_csv,
    "json": lambda table: json.dumps(table.records()) + "\n",
}


def suffix_of(path: str | os.PathLike[str]) -> str:
    """Return a path's suffix as a key of `FORMATS`, or raise if it names no format."""
    return suffix_among(path, FORMATS, "A table of models")


def _typed(option: str) -> str:
    return train_mode() if option == "mode" else named(option)


def _named(source: object) -> tuple[str, Report]:
    if isinstance(source, Report):
        return measurements_of(source).name, source
    if isinstance(source, str | os.PathLike):
        return as_path(source).stem, load(source)
    raise FxsumError(
        f"compare takes reports, and got a {type(source).__name__}. Pass what fxsum.analyze "
        "returns, or the path of a saved report."
    )


def compare(
    *reports: Source | Sequence[Source] | Mapping[str, Source],
    gpu: str | os.PathLike[str] | Gpu | None = None,
    columns: Sequence[str] | None = None,
) -> ModelTable:
    """Put reports, or the paths of saved ones, in one table. A dict gives the rows their names.

    With `gpu`, the table has each model's estimated time on it. `columns` chooses those after the
    name, and their order, as in `["params", "macs", "peak_bytes"]`.
    """
    rows: list[tuple[str, Report]] = []
    for given in reports:
        if isinstance(given, Mapping):
            rows += [(str(name), _named(source)[1]) for name, source in given.items()]
        else:
            rows += map(_named, given if isinstance(given, list | tuple) else [given])
    if not rows:
        raise FxsumError("compare needs at least one report.")
    uses = Counter(name for name, _ in rows)
    return ModelTable(
        [
            (name + f" ({at})" * (uses[name] > 1), report if gpu is None else report.on(gpu))
            for at, (name, report) in enumerate(rows, 1)
        ],
        columns,
    )
