"""Running Graphviz: the system's `dot`, or else the copy inside pygraphviz."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from inspect import signature
from pathlib import Path
from typing import Any

import graphviz

from fxsum.errors import FxsumError
from fxsum.process import shared_between_threads

_STDERR = 2


@contextmanager
@shared_between_threads
@contextmanager
def _font_warnings_dropped() -> Iterator[None]:
    """The bundled Fontconfig warns from C about a newer system's files. All else is passed on."""
    with ExitStack() as stack:
        with suppress(OSError):  # no standard error, or nowhere to write
            original = stack.enter_context(open(os.dup(_STDERR), "wb", buffering=0))
            held = stack.enter_context(tempfile.TemporaryFile())

            def restore() -> None:
                os.dup2(original.fileno(), _STDERR)
                held.seek(0)
                with suppress(OSError):
                    original.writelines(
                        line for line in held if not line.startswith(b"Fontconfig warning")
                    )

            stack.callback(restore)
            os.dup2(held.fileno(), _STDERR)
        yield


class Diagram(graphviz.Digraph):  # type: ignore[misc]
    """A `graphviz.Digraph` that also draws where Graphviz is not installed."""

    def pipe(self, format: str | None = None, *args: Any, **options: Any) -> Any:
        try:
            return super().pipe(format, *args, **options)
        except graphviz.ExecutableNotFound:
            picture = self._drawn_in_process(format, options.get("engine"))
        return picture.decode(options["encoding"]) if options.get("encoding") else picture

    def render(self, *args: Any, **options: Any) -> str:
        try:
            return str(super().render(*args, **options))
        except graphviz.ExecutableNotFound:
            given = signature(super().render).bind(*args, **options).arguments
        outfile = given.get("outfile")
        format = given.get("format") or (Path(outfile).suffix[1:] if outfile else self.format)
        # The source is saved by now, and `filepath` names it.
        target = os.fspath(outfile or f"{self.filepath}.{format}")
        Path(target).write_bytes(self._drawn_in_process(format.lower(), given.get("engine")))
        if given.get("cleanup"):
            os.remove(self.filepath)
        if given.get("view") or given.get("quiet_view"):
            graphviz.view(target, quiet=bool(given.get("quiet_view")))
        return str(target)

    def _drawn_in_process(self, format: str | None, engine: str | None) -> bytes:
        try:
            import pygraphviz
        except ImportError as error:
            raise FxsumError(
                "Drawing needs Graphviz, and neither its `dot` program nor pygraphviz was found. "
                "Run `pip install pygraphviz`, or save a .dot file, which needs neither."
            ) from error
        graph = pygraphviz.AGraph(string=self.source)
        with _font_warnings_dropped():
            return bytes(graph.draw(format=format or self.format, prog=engine or self.engine))


def drawn(diagram: Diagram, format: str) -> bytes:
    """A picture's bytes."""
    try:
        return bytes(diagram.pipe(format=format, quiet=True))
    except graphviz.CalledProcessError as error:
        said = (error.stderr or b"").decode(errors="replace").strip()[-300:]
        raise FxsumError(
            f"Graphviz could not draw this diagram as {format}: {said or error}. "
            "Pass a smaller depth, or a module to focus on."
        ) from error
