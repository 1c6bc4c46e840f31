"""The `fxsum` command. It imports torch only when it has a model to build."""

from __future__ import annotations

import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence
from contextvars import copy_context
from functools import partial
from importlib import import_module

__all__ = ["main"]

_BAD_INPUT = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command on `argv`, or else on the process's arguments, and return the exit status.

    That is 0; 1 if a budget or a check fails; 2 for bad input; 130 after Ctrl-C.
    """
    try:
        return copy_context().run(_run, argv)
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(argv: Sequence[str] | None) -> int:
    # Imported here, where Ctrl-C is caught.
    from fxsum.cli import parsing, streams, watching
    from fxsum.errors import IS_FOR_THE_COMMAND

    IS_FOR_THE_COMMAND.set(True)
    try:
        given = parsing.parsed(sys.argv[1:] if argv is None else argv)
        if isinstance(given, str):
            with streams.surviving_closed_pipe():
                print(given)
            return 0
        files = watching.files_named(given.names) if given.watch else []
    except Exception as error:
        return _refused(error, debug=False)
    job = partial(_run_job, given, owns_process=argv is None)
    return watching.watch(files, job) if files else job()


def _run_job(given: Namespace, owns_process: bool) -> int:
    from fxsum.cli import sources, streams

    try:
        with streams.Backstage(debug=given.debug, owns_process=owns_process) as stage:
            # All the work is done, and the files are written, before anything is printed.
            models = sources.Sources(given, stage.announce)
            show, verdict = import_module(f"fxsum.cli.jobs.{given.job}").run(given, models, stage)
        with streams.surviving_closed_pipe():
            show()
        for remark in *(f"note: {caution}" for caution in models.cautions), *verdict.remarks:
            streams.say(remark)
        return 0 if verdict.passes else 1
    except (Exception, SystemExit) as error:  # a model's sys.exit(0) must not pass a budget
        return _refused(error, given.debug)


def _refused(error: BaseException, debug: bool) -> int:
    from fxsum.cli import messages, streams

    if debug:
        traceback.print_exception(error)
    streams.say(f"error: {messages.explained(error)}")
    return _BAD_INPUT
