"""The command's jobs: a report of one model, a diff of two, and a table of several."""

from __future__ import annotations

import codecs
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

from fxsum._utils.units import format_bytes
from fxsum.cli import flags
from fxsum.cli.budgets import BUDGETS, Verdict, judged
from fxsum.cli.messages import WHERE_NOTES_ARE
from fxsum.cli.sources import Sources
from fxsum.cli.streams import Backstage
from fxsum.dag.measurements import Measurements
from fxsum.dag.saved import as_path, to_data
from fxsum.errors import FxsumError, flag_of, printable
from fxsum.report import Report, measurements_of, memory_of
from fxsum.studies import comparison_views, model_table
from fxsum.studies.comparison import Comparison, Side
from fxsum.studies.ways import Fit, described, rows_of, verdict_of
from fxsum.views import files
from fxsum.views.charts import plots
from fxsum.views.options import View, checked
from fxsum.views.outline import facts
from fxsum.views.text import tables, terminal
from fxsum.views.text.exports import markdown_table, markdown_text
from fxsum.views.text.grid import Line, Page

_DIFF_OPTIONS = {"txt": ("fold", "rounded", "width"), "md": ("fold", "rounded"), "json": ()}


class Outcome(NamedTuple):
    """`show` prints the answer, and the remarks follow it on standard error."""

    show: Callable[[], None]
    remarks: list[str]
    status: int


def run(given: Namespace, stage: Backstage) -> Outcome:
    """Do all the work, and write the files, before anything is printed."""
    sources = Sources(given, stage.announce)
    job = {"": _summarise, "diff": _diff, "compare": _tabulate}[given.job]
    show, verdict = job(given, sources, stage)
    remarks = [*(f"note: {caution}" for caution in sources.cautions), *verdict.remarks]
    return Outcome(show, remarks, 0 if verdict.passes else 1)


def _printed_format(given: Namespace) -> str:
    return "json" if given.json else "md" if given.markdown else "txt"


def _view_options(
    given: Namespace, suffix_of: Callable[[str], str], taken: Mapping[str, Collection[str]]
) -> dict[str, Any]:
    """Find what is wrong with the outputs before the slow work, not after it."""
    formats = [_printed_format(given), *map(suffix_of, given.outputs or ())]
    options = flags.chosen(given, flags.VIEW_OPTIONS)
    plotted = [option for chart, _ in given.plot or () for option in plots.options_of(chart)]
    for option in options:
        if not (option in plotted or any(option in taken[format] for format in formats)):
            others = ", ".join(f".{format}" for format in taken if option in taken[format])
            job = "a diff" if given.job == "diff" else "a table of models"
            remedy = f"It applies to -o with {others}" if others else f"Leave it out of {job}"
            raise FxsumError(f"{flag_of(option)} changes none of the outputs. {remedy}.")
    for _, path in given.plot or ():
        plots.format_of(path)
        _check_destination(path, given.names)
    for path in given.outputs or ():
        _check_destination(path, given.names)
    return options


def _check_destination(path: str, names: Sequence[str]) -> None:
    target = as_path(path)
    if os.path.isdir(target) or not os.path.isdir(target.parent):
        raise FxsumError(f"Cannot write {path}. Pass a file's path in a folder that exists.")
    for name in map(as_path, names):
        for source in (name, name / "config.json", name / "model_index.json"):
            if os.path.exists(target) and os.path.exists(source) and target.samefile(source):
                raise FxsumError(f"-o would overwrite {source}, which is read. Pass another path.")


def _judged(report: Report, given: Namespace) -> Verdict:
    return judged(report, flags.chosen(given, list(BUDGETS)), bool(given.strict))


def _on_screen(view: View) -> View:
    return replace(view, width=view.width or terminal.terminal_width())


def _print_document(document: str) -> None:
    """Markdown has a spelling in ASCII for every character, and the json is ASCII already."""
    if codecs.lookup(getattr(sys.stdout, "encoding", None) or "utf-8").name != "utf-8":
        document = document.encode("ascii", "xmlcharrefreplace").decode()
    print(document, end="")


def _diff(
    given: Namespace, sources: Sources, stage: Backstage
) -> tuple[Callable[[], None], Verdict]:
    view = View(**_view_options(given, comparison_views.suffix_of, _DIFF_OPTIONS))
    reports = [sources.report(name) for name in given.names]
    verdict = _judged(reports[1], given)
    if given.strict and reports[1].exact:
        first = judged(reports[0], {}, strict=True)
        verdict = Verdict(verdict.passes and first.passes, verdict.remarks + first.remarks)
    comparison = Comparison(*map(Side, map(measurements_of, reports), given.names))
    for path in given.outputs or ():
        stage.announce_writing(path)
        content = comparison_views.FORMATS[comparison_views.suffix_of(path)]
        files.write_whole(path, content(comparison, view))

    def show() -> None:
        if (format := _printed_format(given)) == "txt":
            terminal.print_lines(comparison_views.text_lines(comparison, _on_screen(view)))
        else:
            _print_document(comparison_views.FORMATS[format](comparison, view))

    return show, verdict


def _row_names(names: Sequence[str]) -> Sequence[str]:
    """Shorten "timm:resnet50" and "runs/a.json" to their last words, unless two would be alike."""
    short = [re.split(r"[:/\\]", name.rstrip("/\\"))[-1].removesuffix(".json") for name in names]
    return short if all(short) and len(set(short)) == len(short) else names


def _tabulate(
    given: Namespace, sources: Sources, stage: Backstage
) -> tuple[Callable[[], None], Verdict]:
    _view_options(given, model_table.suffix_of, dict.fromkeys(model_table.FORMATS, ("columns",)))
    rows = list(zip(_row_names(given.names), map(sources.report, given.names), strict=True))
    verdicts = [(name, _judged(report, given)) for name, report in rows]
    remarks = [f"{name}: {remark}" for name, verdict in verdicts for remark in verdict.remarks]
    table = model_table.ModelTable(rows, given.columns)
    for path in given.outputs or ():
        stage.announce_writing(path)
        table.save(path)

    def show() -> None:
        _print_document(model_table.FORMATS[_printed_format(given)](table))

    return show, Verdict(all(verdict.passes for _, verdict in verdicts), remarks)


def _summarise(
    given: Namespace, sources: Sources, stage: Backstage
) -> tuple[Callable[[], None], Verdict]:
    taken = {suffix: format.options for suffix, format in files.FORMATS.items()}
    options = _view_options(given, files.suffix_of, taken)
    batch = fit = None
    if given.fit:
        fit = sources.fit(given.names[0])
        report = fit.report
    elif given.largest_batch:
        batch, report = sources.largest_batch(given.names[0], given.largest_batch)
    else:
        report = sources.report(given.names[0])
    measurements, verdict = measurements_of(report), _judged(report, given)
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
        _show_report, given, measurements, view, _answer(given, report, batch, fit)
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
    markdown = f"**{markdown_text(verdict_of(fit))}**" + f"\n\n{table}" * bool(ways)
    return _Answer("\n" + described(fit, as_flags=True), markdown, {"ways_to_fit": ways})


def _show_report(
    given: Namespace, measurements: Measurements, view: View, answer: _Answer | None
) -> None:
    if given.json and answer:
        print(json.dumps(answer.data | to_data(measurements)))
    elif given.json or given.markdown:
        document = files.FORMATS[_printed_format(given)].content(measurements, view)
        _print_document(f"{document!s}" + (f"\n{answer.markdown}\n" if answer else ""))
    else:
        view = _on_screen(view)
        lines = (_table_lines if given.table else tables.summary_lines)(measurements, view)
        lines = [
            [(words.replace(*WHERE_NOTES_ARE), style) for words, style in line] for line in lines
        ]
        found = answer.text.split("\n") if answer else []
        terminal.print_lines([*lines, *([(line, "bold")] for line in found)])


def _table_lines(measurements: Measurements, view: View) -> list[Line]:
    """The table, under the inputs that were chosen for it."""
    setting = ", ".join(facts.setting_phrases(measurements))
    words = [f"{printable(measurements.name)}  ", *setting.split()]
    heading: list[Line] = [[(line, "")] for line in Page(view.width).wrapped(words, 0, most=3)]
    return [*heading, [], *tables.table_lines(measurements, view)]
