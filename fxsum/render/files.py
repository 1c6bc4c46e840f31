"""Saving a view in the format that a file's suffix names."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fxsum.errors import FxsumError, did_you_mean
from fxsum.render import exports, text
from fxsum.render.grid import plain
from fxsum.render.options import DiagramOptions, RecordOptions, TreeOptions, View, checked
from fxsum.report.measurements import Measurements
from fxsum.report.saved import as_path, to_json

_PNG_DPI = 144


class Format(NamedTuple):
    options: Collection[str]
    content: Callable[[Measurements, View], str | bytes]


def _as_text(measurements: Measurements, view: View) -> str:
    return plain(text.summary_lines(measurements, view, "utf-8")) + "\n"


def _as_page(measurements: Measurements, view: View) -> str:
    from fxsum.render.page import page_of

    return page_of(measurements, view)


def _as_picture(format: str, measurements: Measurements, view: View) -> str | bytes:
    from fxsum.render.drawing import diagram_of
    from fxsum.render.engine import drawn

    diagram = diagram_of(measurements, view)
    if format == "png":
        diagram.graph_attr["dpi"] = str(_PNG_DPI)
    return str(diagram.source) if format == "dot" else drawn(diagram, format)


_SHEET_OPTIONS = [name for name in TreeOptions.__annotations__ if name != "width"]
FORMATS = {
    "json": Format((), lambda measurements, _: to_json(measurements)),
    "csv": Format(RecordOptions.__annotations__, exports.as_csv),
    "md": Format(_SHEET_OPTIONS, exports.as_markdown),
    "tex": Format(_SHEET_OPTIONS, exports.as_latex),
    "txt": Format(TreeOptions.__annotations__, _as_text),
    "html": Format([*_SHEET_OPTIONS, "direction", "heat"], _as_page),
    **{
        suffix: Format(DiagramOptions.__annotations__, partial(_as_picture, suffix))
        for suffix in ("dot", "svg", "png", "pdf")
    },
}


def suffix_of(path: str | os.PathLike[str]) -> str:
    """The key of `FORMATS` that a path ends in."""
    suffix = as_path(path).suffix[1:].lower()
    if suffix not in FORMATS:
        raise FxsumError(
            f"{os.fspath(path)!r} does not name a format. End it with one of "
            f"{', '.join(f'.{known}' for known in FORMATS)}." + did_you_mean(suffix, FORMATS)
        )
    return suffix


def save(
    measurements: Measurements, path: str | os.PathLike[str], options: Mapping[str, object]
) -> None:
    suffix = suffix_of(path)
    if suffix == "csv":
        options = {"fold": False, **options}
    view = checked(measurements, options, FORMATS[suffix].options, f"Saving as .{suffix}")
    write_whole(path, FORMATS[suffix].content(measurements, view))


def write_whole(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replace a file in one step, so that a failure leaves the old one as it was."""
    target = Path(os.path.realpath(as_path(path)))
    draft = target.with_name(f".fxsum-{uuid.uuid4().hex}")
    try:
        try:
            with draft.open("xb") as file:
                file.write(
                    content.encode(errors="backslashreplace")
                    if isinstance(content, str)
                    else content
                )
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise FxsumError(
            f"Cannot write {os.fspath(path)}: {error.strerror or error}. "
            "Pass a file's path in a folder that exists and can be written to."
        ) from error
