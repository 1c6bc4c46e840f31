"""The `fxsum` command. It imports torch only when it has a model to build."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from contextvars import copy_context
from importlib import import_module

__all__ = ["main"]

_BAD_INPUT = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command on `argv`, or else on the process's arguments, and return the exit status.

    That is 0; 1 over a budget, or inexact under --strict; 2 for bad input; 130 after Ctrl-C.
    """
    try:
        return copy_context().run(_run, argv)
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(argv: Sequence[str] | None) -> int:
    # Imported here, where Ctrl-C is caught.
    from fxsum.cli import messages, parsing, sources, streams
    from fxsum.errors import IS_FOR_THE_COMMAND

    IS_FOR_THE_COMMAND.set(True)
    debug = False
    try:
        given = parsing.parsed(sys.argv[1:] if argv is None else argv)
        if isinstance(given, str):
            with streams.surviving_closed_pipe():
                print(given)
            return 0
        debug = given.debug
        with streams.Backstage(debug=debug, owns_process=argv is None) as stage:
            # All the work is done, and the files are written, before anything is printed.
            models = sources.Sources(given, stage.announce)
            show, verdict = import_module(f"fxsum.cli.jobs.{given.job}").run(given, models, stage)
        with streams.surviving_closed_pipe():
            show()
        for remark in *(f"note: {caution}" for caution in models.cautions), *verdict.remarks:
            streams.say(remark)
        return 0 if verdict.passes else 1
    except (Exception, SystemExit) as error:  # a model's sys.exit(0) must not pass a budget
        if debug:
            traceback.print_exc()
        streams.say(f"error: {messages.explained(error)}")
        return _BAD_INPUT
