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
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

import graphviz

from fxsum._utils import limits
from fxsum.errors import FxsumError
from fxsum.views.diagram.labels import untangled, with_text_lengths

RANKDIR = {"down": "TB", "up": "BT", "right": "LR"}
_PICTURES = ("svg", "png", "pdf", "jpg", "jpeg", "gif", "eps", "ps")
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

    is_placed = False  # every node and arrow has its position already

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
        given = signature(super().pipe).bind(format, *args, **options).arguments
        picture = self._picture(format or self.format, given)
        return picture.decode(given["encoding"]) if given.get("encoding") else picture

    def render(self, *args: Any, **options: Any) -> str:
        given = signature(super().render).bind(*args, **options).arguments
        outfile = given.get("outfile")
        format = given.get("format") or (Path(outfile).suffix[1:] if outfile else self.format)
        picture = self._picture(format.lower(), given)
        beside = outfile and Path(outfile).with_suffix(".gv")
        self.save(given.get("filename") or beside, directory=given.get("directory"))
        target = os.fspath(outfile or f"{self.filepath}.{format}")
        Path(target).write_bytes(picture)
        if given.get("cleanup"):
            os.remove(self.filepath)
        if given.get("view") or given.get("quiet_view"):
            graphviz.view(target, quiet=bool(given.get("quiet_view")))
        return str(target)

    def _picture(self, format: str, given: Mapping[str, Any]) -> bytes:
        full = ":".join(filter(None, (format, given.get("renderer"), given.get("formatter"))))
        return pictures([self], full, given.get("engine"))[0]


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


def _drawn(sources: Sequence[str], format: str, engine: str) -> list[bytes]:
    """Run Graphviz on each source. The engine "nop2" keeps the positions that a source has."""
    if dot := shutil.which("dot"):
        options = ["-Kneato", "-n2"] if engine == "nop2" else [f"-K{engine}"]
        return [_output_of([dot, *options, f"-T{format}"], source, format) for source in sources]
    if find_spec("pygraphviz") is None:
        raise FxsumError(
            "Drawing needs Graphviz, and neither its `dot` program nor pygraphviz was found. "
            "Install Graphviz or run `pip install pygraphviz`; or save a .dot file, which needs "
            "neither."
        )
    command = [sys.executable, "-c", _PYGRAPHVIZ_PROGRAM, format, engine, *filter(None, sys.path)]
    return list(
        map(base64.b64decode, _output_of(command, json.dumps(sources), format).splitlines())
    )


def aspect_of(diagram: Diagram) -> float:
    """Lay a diagram out, and return its width over its height."""
    diagram.check_size()
    _, _, width, height = _drawn([diagram.source], "plain", diagram.engine)[0].split()[:4]
    return float(width) / float(height)


@lru_cache(maxsize=32)  # the search for a page that fits asks for the same inset many times
def layout_of(source: str) -> dict[str, Any]:
    """Have `dot` lay out a small graph, and return its json of the result."""
    return dict(json.loads(_drawn([source], "json", "dot")[0]))


def pictures(diagrams: Sequence[Diagram], format: str, engine: str | None = None) -> list[bytes]:
    """Lay each diagram out, move its labels clear, and return the files' bytes."""
    for diagram in diagrams:
        diagram.check_size()
    sources, engine = [diagram.source for diagram in diagrams], engine or diagrams[0].engine
    if format.partition(":")[0] not in _PICTURES:
        return _drawn(sources, format, engine)
    is_placed = all(diagram.is_placed for diagram in diagrams)
    if not is_placed:
        sources = [source.decode() for source in _drawn(sources, "dot", engine)]
    layouts = list(map(json.loads, _drawn(sources, "json", "nop2")))
    drawn = _drawn(sources if is_placed else list(map(untangled, sources, layouts)), format, "nop2")
    if format != "svg":
        return drawn
    pairs = zip(drawn, layouts, strict=True)
    return [with_text_lengths(svg.decode(), layout).encode() for svg, layout in pairs]
