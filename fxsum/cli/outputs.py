"""What every job does with its outputs: checks them early, and prints them."""

from __future__ import annotations

import codecs
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fxsum.cli import flags
from fxsum.cli.budgets import BUDGETS, Verdict, broken_budgets, judged
from fxsum.dag.saved import as_path
from fxsum.errors import FxsumError, flag_of
from fxsum.report import Report
from fxsum.views.charts import plots
from fxsum.views.options import View
from fxsum.views.text import terminal

Result = tuple[Callable[[], None], Verdict]  # a function that prints the answer, and the verdict


def printed_format(given: Namespace) -> str:
    return "json" if given.json else "md" if given.markdown else "txt"


def view_options(
    given: Namespace, suffix_of: Callable[[str], str], taken: Mapping[str, Collection[str]]
) -> dict[str, Any]:
    """Find what is wrong with the outputs before the slow work, not after it."""
    formats = [printed_format(given), *map(suffix_of, given.outputs or ())]
    options = flags.chosen(given, flags.VIEW_OPTIONS)
    plotted = [option for chart, _ in given.plot or () for option in plots.options_of(chart)]
    for option in options:
        if not (option in plotted or any(option in taken[format] for format in formats)):
            others = ", ".join(f".{format}" for format in taken if option in taken[format])
            job = f"fxsum {given.job}"
            remedy = f"It applies to -o with {others}" if others else f"Leave it out of {job}"
            raise FxsumError(f"{flag_of(option)} changes none of the outputs. {remedy}.")
    for _, path in given.plot or ():
        plots.format_of(path)
        check_destination(path, given.names)
    for path in given.outputs or ():
        check_destination(path, given.names)
    return options


def check_destination(path: str, names: Sequence[str]) -> None:
    target = as_path(path)
    if os.path.isdir(target) or not os.path.isdir(target.parent):
        raise FxsumError(f"Cannot write {path}. Pass a file's path in a folder that exists.")
    for name in map(as_path, names):
        for source in (name, name / "config.json", name / "model_index.json"):
            if os.path.exists(target) and os.path.exists(source) and target.samefile(source):
                raise FxsumError(f"-o would overwrite {source}, which is read. Pass another path.")


def verdict_on(report: Report, given: Namespace) -> Verdict:
    limits = flags.chosen(given, list(BUDGETS))
    failures = broken_budgets(report, limits)
    return judged([report], failures, has_limits=bool(limits), strict=bool(given.strict))


def on_screen(view: View) -> View:
    return replace(view, width=view.width or terminal.terminal_width())


def print_document(document: str) -> None:
    """Markdown has a spelling in ASCII for every character, and the json is ASCII already."""
    if codecs.lookup(getattr(sys.stdout, "encoding", None) or "utf-8").name != "utf-8":
        document = document.encode("ascii", "xmlcharrefreplace").decode()
    print(document, end="")
