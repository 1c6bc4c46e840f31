"""`compare` and `ModelTable`: the table that papers have, with a row for each model."""

from __future__ import annotations

import csv
import io
import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import floor, log10
from typing import Any, TypeAlias

from fxsum._utils.units import format_shape, unit_for
from fxsum.dag.saved import as_path
from fxsum.errors import FxsumError, printable
from fxsum.hardware.gpus import Gpu
from fxsum.report import Report, load, measurements_of
from fxsum.views.files import suffix_among, write_whole
from fxsum.views.outline import facts
from fxsum.views.text import exports
from fxsum.views.text.grid import Column, Page, plain

Source: TypeAlias = "Report | str | os.PathLike[str]"

_HEADINGS = {
    "model": "Model",
    "input": "Input",
    "setting": "Setting",
    "params": "Params",
    "trainable_params": "Trainable",
    "active_params": "Active",
    "macs": "MACs",
    "flops": "FLOPs",
    "backward_flops": "Backward FLOPs",
    "decoding_flops": "Decoding FLOPs",
    "peak_bytes": "Peak",
    "seconds": "Eager",
    "compiled_seconds": "Compiled",
    "fits": "Fits",
}
_WORDS = ("model", "input", "setting", "fits")
_ONE_UNIT = (("macs", "flops"), ("seconds", "compiled_seconds"))
_LARGEST_CELL = 100_000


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
        "macs": report.macs,
        "flops": report.flops,
        "backward_flops": report.training and report.training.backward_flops,
        "decoding_flops": report.generation and report.generation.flops,
        "peak_bytes": measurements.memory_bytes,
        "seconds": estimate and estimate.seconds,
        "compiled_seconds": estimate and estimate.compiled_seconds,
        "fits": estimate and estimate.fits,
        "exact": report.exact,
    }


def _in_one_unit(
    column: str, figures: Sequence[float | None], like: Sequence[float | None]
) -> list[str]:
    """Return a heading and cells, in a unit and with decimals that suit all of `like`."""
    sizes = [figure for figure in like if figure] or [1]
    factor, unit = unit_for(column, min(sizes))
    if max(sizes) / factor >= _LARGEST_CELL:
        factor, unit = unit_for(column, max(sizes) / 1000)
    digits = 3 if max(sizes) < 100 * min(sizes) else 2
    decimals = max(digits - 1 - floor(log10(min(sizes) / factor)), 0) * (unit not in ("", "B"))
    cells = ["–" if figure is None else f"{figure / factor:,.{decimals}f}" for figure in figures]
    return [_HEADINGS[column] + f" ({unit})" * bool(unit), *cells]


class ModelTable:
    """Several models' totals, side by side. Made by `compare`; print it for a table of text."""

    def __init__(self, reports: Sequence[tuple[str, Report]]) -> None:
        self._records = [_record(name, report) for name, report in reports]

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
            peers = next((group for group in _ONE_UNIT if column in group), (column,))
            like = [record[peer] for record in self._records for peer in peers]
            return _in_one_unit(column, values, like)
        return [_HEADINGS[column], *map(printable, values)]

    def _sheet(self, escape: Callable[[str], str]) -> tuple[list[list[str]], list[bool]]:
        """Return the escaped rows, headings first, and whether each column holds numbers."""
        columns = list(filter(self._says_something, _HEADINGS))
        rows = zip(*map(self._cells, columns), strict=True)
        return [list(map(escape, row)) for row in rows], [name not in _WORDS for name in columns]

    def _remarks(self) -> list[str]:
        settings = {record["setting"] for record in self._records} - {""}
        remarks = [f"All in {setting}." for setting in settings if len(settings) == 1]
        remarks += ["Times are estimates."] * self._says_something("seconds")
        if self._says_something("decoding_flops"):
            remarks.append("MACs and FLOPs are the prefill's.")
        is_exact = all(record["exact"] for record in self._records)
        return remarks + ["* Not exact: see its report's notes."] * (not is_exact)

    def records(self) -> list[dict[str, Any]]:
        """Return a dict for each model, unrounded, as `pandas.DataFrame` takes them."""
        return [dict(record) for record in self._records]

    def markdown(self) -> str:
        """Return the table as Markdown."""
        remarks = exports.markdown_text(" ".join(self._remarks()))
        table = exports.markdown_table(*self._sheet(exports.markdown_text))
        return f"{table}\n\n{remarks}".rstrip() + "\n"

    def latex(self) -> str:
        """Return the table as a LaTeX `tabular`, which needs the booktabs package."""
        rows, is_number = self._sheet(exports.latex_text)
        return exports.latex_table([rows[:1], rows[1:]], is_number, self._remarks())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a txt, md, tex, csv or json file, by the path's suffix."""
        write_whole(path, FORMATS[suffix_of(path)](self))

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def __str__(self) -> str:
        rows, is_number = self._sheet(str)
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
) -> ModelTable:
    """Put reports, or the paths of saved ones, in one table. A dict gives the rows their names.

    With `gpu`, the table has each model's estimated time on it.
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
        ]
    )
