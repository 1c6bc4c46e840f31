"""`fxsum MODEL`: the report of one model, with the answer of a search if one is asked for."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from fxsum._utils.units import format_bytes
from fxsum.cli import flags
from fxsum.cli.budgets import Verdict
from fxsum.cli.messages import WHERE_NOTES_ARE
from fxsum.cli.outputs import (
    Result,
    on_screen,
    print_document,
    printed_format,
    verdict_on,
    view_options,
)
from fxsum.cli.sources import Sources
from fxsum.cli.streams import Backstage
from fxsum.dag.measurements import Measurements
from fxsum.dag.saved import to_data
from fxsum.errors import printable
from fxsum.report import Report, measurements_of, memory_of
from fxsum.studies.ways import Fit, described, rows_of, verdict_of
from fxsum.views import files
from fxsum.views.charts import plots
from fxsum.views.options import View, checked
from fxsum.views.outline import facts
from fxsum.views.text import tables, terminal
from fxsum.views.text.exports import markdown_table, markdown_text
from fxsum.views.text.grid import Line, Page

_ENGINES = "These figures are for generate. For an engine such as vLLM, run fxsum serving."


def run(
    given: Namespace,
    sources: Sources,
    stage: Backstage,
    measure: Callable[[str], Report] | None = None,
) -> Result:
    taken = {suffix: format.options for suffix, format in files.FORMATS.items()}
    options = view_options(given, files.suffix_of, taken)
    batch = fit = None
    if given.fit:
        fit = sources.fit(given.names[0])
        report = fit.report
    elif given.largest_batch:
        batch, report = sources.largest_batch(given.names[0], given.largest_batch)
    else:
        report = (measure or sources.report)(given.names[0])
    measurements, verdict = measurements_of(report), verdict_on(report, given)
    if batch == 0:
        needed, typed = (
            format_bytes(given.largest_batch.needed_by(report) or 0),
            given.largest_batch.typed,
        )
        remark = f"over budget: the smallest batch needs {needed}, more than {typed}."
        verdict = Verdict(False, [*verdict.remarks, remark])
    view = checked(measurements, options, flags.VIEW_OPTIONS, "fxsum")
    for chart, path in given.plot or ():
        stage.announce_writing(path)
        plots.save(report.plot(chart, **flags.chosen(given, plots.options_of(chart))), path)
    for path in given.outputs or ():
        stage.announce_writing(path)
        known = taken[files.suffix_of(path)]
        report.save(path, **{name: value for name, value in options.items() if name in known})
    return partial(
        show_report, given, measurements, view, _answer(given, report, batch, fit)
    ), verdict


class _Answer(NamedTuple):
    """What a search found, to go with the report in each format that is printed."""

    text: str
    markdown: str
    data: dict[str, Any]


def _answer(given: Namespace, report: Report, batch: int | None, fit: Fit | None) -> _Answer | None:
    if batch is not None:
        doubt = "" if report.exact else " (not exact)"
        text = f"Largest batch in {printable(given.largest_batch.typed)}: {batch}{doubt}"
        return _Answer(text, f"**{text}**", {"largest_batch": batch})
    if fit is None:
        return None
    table = markdown_table(rows_of(fit, as_flags=True), [True, True, True, False])
    ways = [
        {
            "options": options,
            "peak_bytes": memory_of(found),
            "estimate": found.estimate and asdict(found.estimate),
        }
        for options, found in fit.ways
    ]
    markdown = f"**{markdown_text(verdict_of(fit))}**" + (f"\n\n{table}" if ways else "")
    return _Answer("\n" + described(fit, as_flags=True), markdown, {"ways_to_fit": ways})


def show_report(
    given: Namespace, measurements: Measurements, view: View, answer: _Answer | None
) -> None:
    if given.json and answer:
        print(json.dumps(answer.data | to_data(measurements)))
    elif given.json or given.markdown:
        document = files.FORMATS[printed_format(given)].content(measurements, view)
        print_document(f"{document!s}" + (f"\n{answer.markdown}\n" if answer else ""))
    else:
        view = on_screen(view)
        lines = (_table_lines if given.table else tables.summary_lines)(measurements, view)
        lines = [
            [(words.replace(*WHERE_NOTES_ARE), style) for words, style in line] for line in lines
        ]
        found = answer.text.split("\n") if answer else []
        if measurements.generation:
            pointer = Page(view.width).wrapped(_ENGINES.split(), 0, most=3)
            lines += [[(line, "dim")] for line in pointer]
        terminal.print_lines([*lines, *([(line, "bold")] for line in found)])


def _table_lines(measurements: Measurements, view: View) -> list[Line]:
    """The table, under the inputs that were chosen for it."""
    setting = ", ".join(facts.setting_phrases(measurements))
    words = [f"{printable(measurements.name)}  ", *setting.split()]
    heading: list[Line] = [[(line, "")] for line in Page(view.width).wrapped(words, 0, most=5)]
    return [*heading, [], *tables.table_lines(measurements, view)]
