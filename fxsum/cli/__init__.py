"""The `fxsum` command. It imports torch only when it has a model to build."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from contextvars import copy_context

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
    from fxsum.cli import commands, flags, messages, streams
    from fxsum.errors import IS_FOR_THE_COMMAND

    IS_FOR_THE_COMMAND.set(True)
    debug = False
    try:
        given = flags.parsed(sys.argv[1:] if argv is None else argv)
        if isinstance(given, str):
            with streams.surviving_closed_pipe():
                print(given)
            return 0
        debug = given.debug
        with streams.Backstage(debug=debug, owns_process=argv is None) as stage:
            outcome = commands.run(given, stage)
        with streams.surviving_closed_pipe():
            outcome.show()
        for remark in outcome.remarks:
            streams.say(remark)
        return outcome.status
    except (Exception, SystemExit) as error:  # a model's sys.exit(0) must not pass a budget
        if debug:
            traceback.print_exc()
        streams.say(f"error: {messages.explained(error)}")
        return _BAD_INPUT
