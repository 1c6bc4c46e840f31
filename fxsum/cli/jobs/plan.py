"""`fxsum plan`: the fastest layouts of a training run on a cluster."""

from __future__ import annotations

import csv
import io
import json
from argparse import Namespace
from collections.abc import Callable

from torch import nn

from fxsum.cli import flags
from fxsum.cli.budgets import Verdict
from fxsum.cli.outputs import Result, print_document, printed_format, view_options
from fxsum.cli.sources import Sources
from fxsum.cli.streams import Backstage
from fxsum.studies.planning import layouts_of
from fxsum.studies.planning.layouts import Layouts, described, records_of, rows_of, verdict_of
from fxsum.views.files import suffix_among, write_whole
from fxsum.views.text.exports import markdown_table, markdown_text
from fxsum.views.text.ways import spelt


def _as_markdown(layouts: Layouts) -> str:
    rows = rows_of(layouts, as_flags=True)
    table = markdown_table(rows, [True] * (len(rows[0]) - 1) + [False]) if rows[1:] else ""
    return f"**{markdown_text(verdict_of(layouts))}**\n\n{table}".rstrip() + "\n"


def _as_json(layouts: Layouts) -> str:
    found = {"considered": layouts.considered, "fewest_gpus": layouts.fewest_gpus}
    return json.dumps(found | {"ways": records_of(layouts)}, indent=1) + "\n"


def _as_csv(layouts: Layouts) -> str:
    records = [it | {"options": spelt(it["options"], True)} for it in records_of(layouts)]
    text = io.StringIO()
    rows = [*map(list, records[:1]), *(record.values() for record in records)]
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


_FORMATS: dict[str, Callable[[Layouts], str]] = {
    "txt": lambda layouts: described(layouts, as_flags=True) + "\n",
    "md": _as_markdown,
    "json": _as_json,
    "csv": _as_csv,
}


def _suffix_of(path: str) -> str:
    return suffix_among(path, _FORMATS, "A plan")


def _has_tokens(model: object) -> bool:
    """Whether it looks like a language model, which is what torchtitan trains."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return any(isinstance(module, nn.Embedding) for module in modules)


def run(given: Namespace, sources: Sources, stage: Backstage) -> Result:
    view_options(given, _suffix_of, dict.fromkeys(_FORMATS, ()))
    options = flags.chosen(given, (*flags.OPTION_FLAGS, "batch"))
    asked = given.gpus, given.global_batch, given.tokens, given.price
    with sources.searching(given.names[0]) as job_of:
        defaults = {"framework": "torchtitan"} if _has_tokens(job_of({}).model) else {}
        layouts = layouts_of(job_of, options, asked, stage.announce, defaults)
    for path in given.outputs or ():
        stage.announce_writing(path)
        write_whole(path, _FORMATS[_suffix_of(path)](layouts))
    document = _FORMATS[printed_format(given)](layouts)
    return lambda: print_document(document), Verdict(bool(layouts.ways), [])
