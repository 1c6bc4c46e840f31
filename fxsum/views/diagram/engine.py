"""Running Graphviz: the system's `dot`, or else the copy inside pygraphviz.

Both run in a subprocess, so that Ctrl-C and a time limit can stop them.
"""

from __future__ import annotations

import base64
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

import graphviz

from fxsum._utils import limits
from fxsum.errors import FxsumError

_SMALLER = "Pass a smaller depth, a module to focus on, or fold=True; or save a .dot file."
_PYGRAPHVIZ_PROGRAM = """
import sys
format, engine, *sys.path[:] = sys.argv[1:]
import base64, json, pygraphviz
for source in json.load(sys.stdin):
    print(base64.b64encode(pygraphviz.AGraph(string=source).draw(None, format, engine)).decode())
"""


class Diagram(graphviz.Digraph):  # type: ignore[misc]
    """A `graphviz.Digraph` that also draws where Graphviz is not installed."""

    arrows = arrow_levels = 0  # the number of arrows, and of ranks that they cross in total

    def check_size(self) -> None:
        """Refuse a drawing that Graphviz would take minutes to lay out."""
        if self.arrows > limits.ARROWS:
            size = f"{self.arrows:,} arrows, past the limit of {limits.ARROWS:,}"
        elif self.arrow_levels > limits.ARROW_LEVELS:
            size = (
                f"arrows that cross {self.arrow_levels:,} levels in all, past the limit of "
                f"{limits.ARROW_LEVELS:,}"
            )
        else:
            return
        raise FxsumError(f"This diagram has {size}. {_SMALLER}")

    def pipe(self, format: str | None = None, *args: Any, **options: Any) -> Any:
        self.check_size()
        try:
            return super().pipe(format, *args, **options)
        except graphviz.ExecutableNotFound:
            [picture] = _by_pygraphviz([self], format or self.format, options.get("engine"))
        return picture.decode(options["encoding"]) if options.get("encoding") else picture

    def render(self, *args: Any, **options: Any) -> str:
        self.check_size()
        try:
            return str(super().render(*args, **options))
        except graphviz.ExecutableNotFound:
            given = signature(super().render).bind(*args, **options).arguments
        outfile = given.get("outfile")
        format = given.get("format") or (Path(outfile).suffix[1:] if outfile else self.format)
        # The source is saved by now, and `filepath` names it.
        target = os.fspath(outfile or f"{self.filepath}.{format}")
        Path(target).write_bytes(_by_pygraphviz([self], format.lower(), given.get("engine"))[0])
        if given.get("cleanup"):
            os.remove(self.filepath)
        if given.get("view") or given.get("quiet_view"):
            graphviz.view(target, quiet=bool(given.get("quiet_view")))
        return str(target)


def _output_of(command: list[str], given: str, format: str) -> bytes:
    """Run Graphviz with `given` as its standard input, and return its standard output."""
    try:
        done = subprocess.run(
            command, input=given.encode(), capture_output=True, timeout=limits.DRAWING_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise FxsumError(
            f"Graphviz did not lay this diagram out within the limit of {limits.DRAWING_SECONDS} "
            f"seconds. {_SMALLER}"
        ) from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-300:] or f"exit {done.returncode}"
        raise FxsumError(f"Graphviz could not draw this diagram as {format}: {said}. {_SMALLER}")
    return done.stdout


def _by_pygraphviz(diagrams: Sequence[Diagram], format: str, engine: str | None) -> list[bytes]:
    if find_spec("pygraphviz") is None:
        raise FxsumError(
            "Drawing needs Graphviz, and neither its `dot` program nor pygraphviz was found. "
            "Run `pip install pygraphviz`, or save a .dot file, which needs neither."
        )
    command = [sys.executable, "-c", _PYGRAPHVIZ_PROGRAM, format, engine or diagrams[0].engine]
    sources = json.dumps([diagram.source for diagram in diagrams])
    lines = _output_of([*command, *filter(None, sys.path)], sources, format).splitlines()
    return [base64.b64decode(line) for line in lines]


def pictures(diagrams: Sequence[Diagram], format: str) -> list[bytes]:
    """Draw each diagram, and return the files' bytes."""
    for diagram in diagrams:
        diagram.check_size()
    dot = shutil.which("dot")
    if dot is None:
        return _by_pygraphviz(diagrams, format, None)
    return [_output_of([dot, f"-T{format}"], diagram.source, format) for diagram in diagrams]
