"""Saving a view in the format that a file's suffix names."""

from __future__ import annotations

import errno
import os
import shutil
import stat
import uuid
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fxsum.dag.measurements import Measurements
from fxsum.dag.saved import as_path, to_json
from fxsum.errors import FxsumError, did_you_mean
from fxsum.views.options import DiagramOptions, RecordOptions, TreeOptions, View, checked
from fxsum.views.text import exports, graphml, tables
from fxsum.views.text.grid import plain

_PNG_DPI = 144
# os.access lets root write a read-only file, so the mode is checked too.
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_NO_WAIT = getattr(os, "O_NONBLOCK", 0)


class Format(NamedTuple):
    options: Collection[str]
    content: Callable[[Measurements, View], str | bytes]


def _as_text(measurements: Measurements, view: View) -> str:
    return plain(tables.summary_lines(measurements, view, "utf-8")) + "\n"


def _as_page(measurements: Measurements, view: View) -> str:
    from fxsum.views.html.page import page_of

    return page_of(measurements, view)


def _as_picture(format: str, measurements: Measurements, view: View) -> str | bytes:
    from fxsum.views.diagram.drawing import diagram_of
    from fxsum.views.diagram.engine import pictures

    diagram = diagram_of(measurements, view)
    if format == "png":
        diagram.graph_attr["dpi"] = str(_PNG_DPI)
    return str(diagram.source) if format == "dot" else pictures([diagram], format)[0]


def _as_snapshot(measurements: Measurements, view: View) -> bytes:
    from fxsum.views.tools.snapshot import snapshot_of

    return snapshot_of(measurements)


def _as_timeline(measurements: Measurements, view: View) -> str:
    from fxsum.views.tools.timeline import timeline_of

    return timeline_of(measurements)


_SHEET_OPTIONS = [name for name in TreeOptions.__annotations__ if name != "width"]
FORMATS = {
    "json": Format((), lambda measurements, _: to_json(measurements)),
    "csv": Format(RecordOptions.__annotations__, exports.as_csv),
    "md": Format(_SHEET_OPTIONS, exports.as_markdown),
    "tex": Format(_SHEET_OPTIONS, exports.as_latex),
    "txt": Format(TreeOptions.__annotations__, _as_text),
    "html": Format([*_SHEET_OPTIONS, "direction", "heat", "frames"], _as_page),
    "graphml": Format((), graphml.as_graphml),
    **{
        suffix: Format(DiagramOptions.__annotations__, partial(_as_picture, suffix))
        for suffix in ("dot", "svg", "png", "pdf")
    },
    "pickle": Format((), _as_snapshot),
    "trace.json": Format((), _as_timeline),
}


def suffix_of(path: str | os.PathLike[str]) -> str:
    """Return a path's suffix as a key of `FORMATS`, or raise if it names no format."""
    if as_path(path).name.lower().endswith(".trace.json"):
        return "trace.json"
    suffix = as_path(path).suffix[1:].lower()
    if suffix not in FORMATS:
        raise FxsumError(
            f"{os.fspath(path)!r} does not name a format. End it with one of "
            f"{', '.join(f'.{known}' for known in FORMATS)}." + did_you_mean(suffix, FORMATS)
        )
    return suffix


def suffix_among(path: str | os.PathLike[str], known: Collection[str], subject: str) -> str:
    """Return a path's suffix, or raise if `subject`, such as "A plot", has no such format."""
    suffix = as_path(path).suffix[1:].lower()
    if suffix not in known:
        *others, last = (f".{name}" for name in known)
        raise FxsumError(
            f"{subject} cannot be saved as {os.fspath(path)!r}. End the path with "
            f"{', '.join(others)} or {last}."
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
    """Write a file, atomically where possible. Pipes, links, owner and mode are preserved."""
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    target = as_path(path)
    try:
        old = target.stat() if target.exists() else None
        if old and not (os.access(target, os.W_OK) and old.st_mode & _WRITABLE):
            raise PermissionError("it is read-only")
        is_replaceable = old is None or (stat.S_ISREG(old.st_mode) and old.st_nlink == 1)
        if not (is_replaceable and _replaced(Path(os.path.realpath(target)), old, data)):
            _write_into(target, data)
    except OSError as error:
        reason = "nothing is reading it" if error.errno == errno.ENXIO else error.strerror or error
        raise FxsumError(
            f"Cannot write {os.fspath(path)}: {reason}. "
            "Pass a file's path in a folder that exists and can be written to."
        ) from error


def _replaced(target: Path, old: os.stat_result | None, data: bytes) -> bool:
    """Replace a file atomically, so that a failure leaves the old one intact.

    Return False, with nothing changed, if the new file cannot be given the old one's owner.
    """
    draft = target.with_name(f".fxsum-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            new = draft.stat()
            if old and (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
                try:
                    os.chown(draft, old.st_uid, old.st_gid)
                except PermissionError:
                    return False
            if old:
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
    return True


def _write_into(target: Path, data: bytes) -> None:
    # Opening a pipe that has no reader would wait for ever.
    with open(target, "wb", opener=lambda name, flags: os.open(name, flags | _NO_WAIT)) as file:
        if _NO_WAIT:
            os.set_blocking(file.fileno(), True)
        file.write(data)
