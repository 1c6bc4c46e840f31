"""`fxsum compare`: a table of several models."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Sequence

from fxsum.cli.budgets import Verdict
from fxsum.cli.outputs import (
    Result,
    print_document,
    printed_format,
    verdict_on,
    view_options,
)
from fxsum.cli.sources import Sources
from fxsum.cli.streams import Backstage
from fxsum.studies import model_table


def _row_names(names: Sequence[str]) -> Sequence[str]:
    """Shorten "timm:resnet50" and "runs/a.json" to their last words, unless two would be alike."""
    short = [re.split(r"[:/\\]", name.rstrip("/\\"))[-1].removesuffix(".json") for name in names]
    return short if all(short) and len(set(short)) == len(short) else names


def run(given: Namespace, sources: Sources, stage: Backstage) -> Result:
    view_options(given, model_table.suffix_of, dict.fromkeys(model_table.FORMATS, ("columns",)))
    rows = list(zip(_row_names(given.names), map(sources.report, given.names), strict=True))
    verdicts = [(name, verdict_on(report, given)) for name, report in rows]
    remarks = [f"{name}: {remark}" for name, verdict in verdicts for remark in verdict.remarks]
    table = model_table.ModelTable(rows, given.columns)
    for path in given.outputs or ():
        stage.announce_writing(path)
        table.save(path)

    def show() -> None:
        print_document(model_table.FORMATS[printed_format(given)](table))

    return show, Verdict(all(verdict.passes for _, verdict in verdicts), remarks)
