"""Importing the optional libraries, and calling them without their noise."""

from __future__ import annotations

import importlib
import io
import logging
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

from fxsum.errors import FxsumError, did_you_mean

T = TypeVar("T")

_LONGEST_CAUSE = 400


@contextmanager
def quiet() -> Iterator[None]:
    """Silence warnings and log records, which the libraries emit on import and construction."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        # Recorded, not only filtered: a library may put its own filter first as it is imported.
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


def describe(error: BaseException) -> str:
    """Another library's error on one line."""
    text = " ".join(str(error).split())
    if len(text) > _LONGEST_CAUSE:
        text = text[:_LONGEST_CAUSE] + "..."
    return f"{type(error).__name__}: {text}".rstrip(":. ")


def require(library: str, name: str) -> Any:
    """Import the optional library that the model called `name` needs."""
    try:
        return importlib.import_module(library)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == library:
            problem = f"which is not installed. Install it with: pip install {library}"
        else:
            problem = (
                f"which fails to import ({describe(error)}). "
                f"Repair it with: pip install --upgrade {library}"
            )
        raise FxsumError(f"{name} needs {library}, {problem}") from error


@contextmanager
def failing_as(problem: str, advice: str = "") -> Iterator[None]:
    """Turn whatever foreign code raises, a call of `sys.exit` too, into one FxsumError."""
    try:
        yield
    except FxsumError:
        raise
    except (Exception, SystemExit) as error:
        raise FxsumError(
            f"{problem}: {describe(error)}{_place(error)}. {advice}".rstrip()
        ) from error


def _place(error: BaseException) -> str:
    """The last line of the user's own code that an error passed through."""
    theirs = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(Path(__file__).parents[1]), "<")
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(theirs) and "site-packages" not in frame.filename:
            return f" (at {Path(frame.filename).name}:{frame.lineno})"
    return ""


@contextmanager
def unprinted() -> Iterator[None]:
    """transformers prints complaints about its own docstrings as it defines some classes."""
    with redirect_stdout(io.StringIO()):
        yield


def construct(make: Callable[[], T], name: str, advice: str = "") -> T:
    """Call a model's constructor without allocating its weights."""
    from fxsum.tracing.weightless import empty_weights

    with failing_as(f"{name} cannot be built", advice), empty_weights():
        return make()


def check_keys(given: Iterable[str], known: Collection[str], owner: str) -> None:
    """Refuse a misspelt setting, which most configs would take and ignore."""
    for key in given:
        if key not in known:
            hint = did_you_mean(key, known) or f" It has: {', '.join(sorted(known)) or 'none'}."
            raise FxsumError(f"{owner} has no setting {key!r}.{hint}")
