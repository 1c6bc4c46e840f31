"""`--watch`: runs a job again whenever the model's code changes."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from fxsum.cli import streams
from fxsum.dag.saved import as_path
from fxsum.errors import FxsumError

_SECONDS_A_LOOK = 0.2


def files_named(names: Sequence[str]) -> list[Path]:
    """Return the files that the names of models stand for, as in "models.py:Net"."""
    paths = (as_path(part) for name in names for part in (name, name.rpartition(":")[0]) if part)
    files = [path / "config.json" if path.is_dir() else path for path in paths]
    if found := [file.absolute() for file in files if file.is_file()]:
        return found
    raise FxsumError("--watch needs a model in a file, such as models.py:Net.")


def _stamps(files: Sequence[Path]) -> dict[Path, tuple[int, int]]:
    """Return when each file was written, and the code beside and just below a Python file."""
    folders = {file.parent for file in files if file.suffix == ".py"}
    near = (path for folder in folders for glob in ("*.py", "*/*.py") for path in folder.glob(glob))
    stamps = {}
    for path in *files, *near:
        with suppress(OSError):  # an editor is replacing it
            status = path.stat()
            stamps[path] = status.st_mtime_ns, status.st_size
    return stamps


def watch(files: Sequence[Path], job: Callable[[], object]) -> NoReturn:
    """Run a job now and after each change, until Ctrl-C."""
    while True:
        before = _stamps(files)
        job()
        streams.say(f"watching {', '.join(file.name for file in files)}; Ctrl-C stops.")
        while _stamps(files) == before:
            time.sleep(_SECONDS_A_LOOK)
        time.sleep(_SECONDS_A_LOOK)  # for the editor to finish writing
