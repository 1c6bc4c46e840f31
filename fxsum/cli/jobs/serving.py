"""`fxsum serving`: a language model under an engine."""

from __future__ import annotations

import os
from argparse import Namespace

from fxsum.cli import flags
from fxsum.cli.budgets import Verdict
from fxsum.cli.outputs import Result, check_destination, print_document, printed_format
from fxsum.cli.sources import Sources
from fxsum.cli.streams import Backstage
from fxsum.studies.serving.options import ServingOptions, checked
from fxsum.studies.serving.result import answer_of, suffix_of
from fxsum.views.text.serving import FORMATS


def _name_for_vllm(name: str) -> str:
    """Return a repository's name or a folder's path, and otherwise a placeholder."""
    if name.startswith("hf:"):
        return name.removeprefix("hf:")
    return name if os.path.isdir(name) else "MODEL"


def run(given: Namespace, sources: Sources, stage: Backstage) -> Result:
    for path in given.outputs or ():
        suffix_of(path)
        check_destination(path, given.names)
    (name,) = given.names
    known = "gpu", "seq", "generate", *ServingOptions.__annotations__
    options = checked(flags.chosen(given, known))
    model = sources.model(name)
    from fxsum.studies.serving.study import served
    from fxsum.studies.serving.tracing import traced

    stage.announce(f"Tracing {name}")
    with sources.quiet():
        found = traced(model, options["gpu"], options.get("dtype"), options.get("quantize"))
    serving = served(found, options, _name_for_vllm(name))
    for path in given.outputs or ():
        stage.announce_writing(path)
        serving.save(path)
    answer = answer_of(serving)
    document = FORMATS[printed_format(given)](answer)
    passes = serving.fits and all(best.is_within for best in answer.ranking[:1])
    return lambda: print_document(document), Verdict(passes, [])
