"""`fxsum check`: a model's mistakes and waste."""

from __future__ import annotations

import json
from argparse import Namespace
from dataclasses import asdict

from fxsum.cli.budgets import Verdict
from fxsum.cli.outputs import Result, verdict_on
from fxsum.cli.sources import Sources
from fxsum.cli.streams import Backstage
from fxsum.dag.records import MISTAKES
from fxsum.errors import FxsumError
from fxsum.report import measurements_of
from fxsum.views.text import findings, terminal


def run(given: Namespace, sources: Sources, stage: Backstage) -> Result:
    report, ignored = sources.report(given.names[0]), given.ignore or ()
    if report.macs is None:
        raise FxsumError(
            "fxsum check needs a call to look at. Pass an input, as in -i 8x3x224x224."
        )
    notes = [note for note in report.notes if note.code not in ignored]
    advice = [each for each in report.advice if each.code not in ignored]
    budgets = verdict_on(report, given)

    def show() -> None:
        if given.json:
            print(json.dumps({"notes": [*map(asdict, notes)], "advice": [*map(asdict, advice)]}))
        else:
            terminal.print_lines(
                findings.lines(measurements_of(report), notes, advice, terminal.terminal_width())
            )

    is_sound = not any(note.code in MISTAKES for note in notes)
    return show, Verdict(is_sound and budgets.passes, budgets.remarks)
