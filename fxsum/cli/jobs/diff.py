"""`fxsum diff`: what changed between two models."""

from __future__ import annotations

from argparse import Namespace
from itertools import chain

from fxsum.cli.budgets import BUDGETS, broken_budgets, judged, outgrown
from fxsum.cli.flags import chosen
from fxsum.cli.outputs import (
    Result,
    on_screen,
    print_document,
    printed_format,
    view_options,
)
from fxsum.cli.sources import Sources
from fxsum.cli.streams import Backstage
from fxsum.report import measurements_of
from fxsum.studies import comparison_views
from fxsum.studies.comparison import Comparison, Side
from fxsum.views import files
from fxsum.views.options import View
from fxsum.views.text import terminal

_DIFF_OPTIONS = {"txt": ("fold", "rounded", "width"), "md": ("fold", "rounded"), "json": ()}


def run(given: Namespace, sources: Sources, stage: Backstage) -> Result:
    view = View(**view_options(given, comparison_views.suffix_of, _DIFF_OPTIONS))
    reports = [sources.report(name) for name in given.names]
    limits, growths = chosen(given, list(BUDGETS)), list(chain(*given.max_growth or ()))
    failures = chain(broken_budgets(reports[1], limits), outgrown(reports[0], reports[1], growths))
    relied_on = reports[::-1] if growths or given.strict else reports[1:]
    has_limits = bool(limits or growths)
    verdict = judged(relied_on, failures, has_limits=has_limits, strict=bool(given.strict))
    comparison = Comparison(*map(Side, map(measurements_of, reports), given.names))
    for path in given.outputs or ():
        stage.announce_writing(path)
        content = comparison_views.FORMATS[comparison_views.suffix_of(path)]
        files.write_whole(path, content(comparison, view))

    def show() -> None:
        if (format := printed_format(given)) == "txt":
            terminal.print_lines(comparison_views.text_lines(comparison, on_screen(view)))
        else:
            print_document(comparison_views.FORMATS[format](comparison, view))

    return show, verdict
