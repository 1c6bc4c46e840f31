"""Finding out where output goes, and printing styled lines there."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from fxsum.views.options import MIN_WIDTH
from fxsum.views.text.grid import Line, plain


def notebook_shell() -> Any:
    """Return the running IPython shell if its front end can show HTML, and otherwise None."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython is not None else None
    return shell if hasattr(shell, "kernel") else None


def _is_terminal() -> bool:
    return hasattr(sys.stdout, "isatty") and sys.stdout.isatty()


def terminal_width() -> int | None:
    """Return the terminal's width, or None if standard output is a file or a pipe."""
    return max(shutil.get_terminal_size().columns, MIN_WIDTH) if _is_terminal() else None


def print_lines(lines: Sequence[Line]) -> None:
    """Print, in colour on a terminal unless NO_COLOR is set."""
    if not _is_terminal() or os.environ.get("NO_COLOR"):
        print(plain(lines))
        return
    from rich.console import Console
    from rich.text import Text

    texts = [Text.assemble(*line) for line in lines]
    for text in texts:
        text.rstrip()
    Console(force_jupyter=False, soft_wrap=True).print(Text("\n").join(texts))
