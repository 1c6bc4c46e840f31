"""`fxsum check`: a model's mistakes and waste."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import asdict
from functools import partial

from fxsum.cli.budgets import Verdict
from fxsum.cli.outputs import Result, print_document, printed_format, verdict_on, view_options
from fxsum.cli.sources import Sources
from fxsum.cli.streams import Backstage
from fxsum.dag.records import MISTAKES
from fxsum.errors import FxsumError
from fxsum.report import measurements_of
from fxsum.views.files import suffix_among, write_whole
from fxsum.views.text import findings, terminal
from fxsum.views.text.grid import plain

_FORMATS = dict.fromkeys(("txt", "md", "json"), ())


def run(given: Namespace, sources: Sources, stage: Backstage) -> Result:
    suffix_of = partial(suffix_among, known=_FORMATS, subject="A check")
    view_options(given, suffix_of, _FORMATS)
    report, ignored = sources.report(given.names[0]), given.ignore or ()
    if report.macs is None:
        raise FxsumError(
            "fxsum check needs a call to look at. Pass an input, as in -i 8x3x224x224."
        )
    notes = [note for note in report.notes if note.code not in ignored]
    advice = [each for each in report.advice if each.code not in ignored]
    budgets, found = verdict_on(report, given), (measurements_of(report), notes, advice)
    documents = {
        "txt": plain(findings.lines(*found, None)) + "\n",
        "md": findings.as_markdown(*found),
        "json": json.dumps({"notes": [*map(asdict, notes)], "advice": [*map(asdict, advice)]})
        + "\n",
    }
    for path in given.outputs or ():
        stage.announce_writing(path)
        write_whole(path, documents[suffix_of(path)])

    def show() -> None:
        if (format := printed_format(given)) == "txt":
            terminal.print_lines(findings.lines(*found, terminal.terminal_width()))
        else:
            print_document(documents[format])

    is_sound = not any(note.code in MISTAKES for note in notes)
    return show, Verdict(is_sound and budgets.passes, budgets.remarks)
