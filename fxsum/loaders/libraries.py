"""Importing the optional libraries, and calling them without their noise."""

from __future__ import annotations

import importlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import count
from typing import Any, TypeVar

from fxsum._utils import limits, process
from fxsum._utils.frames import failing_place
from fxsum._utils.limits import LimitReached
from fxsum._utils.process import registration_watched
from fxsum._utils.undo import Undo, applied
from fxsum.errors import FxsumError, did_you_mean

T = TypeVar("T")

_LONGEST_CAUSE = 400
_LAYERS = re.compile(r"(^|\.)((n|num)_(hidden_|encoder_|decoder_)?|(en|de)coder_)layers?$")


def quiet() -> AbstractContextManager[None]:
    """Silence warnings and log records, which the libraries emit on import and construction."""
    return applied(process.libraries_silenced)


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
        place = failing_place(error, in_libraries=False)
        cause = f"{problem}: {describe(error)}{f' (at {place})' if place else ''}."
        raise FxsumError(f"{cause} {advice}".rstrip()) from error


# transformers prints complaints about its own docstrings as it defines some classes.
unprinted = partial(applied, process.stdout_dropped)


def construct(make: Callable[[], T], name: str, advice: str = "") -> T:
    """Call a model's constructor without allocating its weights."""
    with failing_as(f"{name} cannot be built", advice), building(name):
        return make()


@contextmanager
def building(name: str) -> Iterator[None]:
    """`empty_weights`, with a limit on the modules and parameters that are made inside."""
    from fxsum.fake.weightless import empty_weights

    def limited(undo: Undo) -> None:
        for what in "module", "parameter":
            registration_watched(undo, what, partial(_count_one, what, count(1)))

    try:
        with applied(limited), empty_weights():
            yield
    except LimitReached as reached:
        raise FxsumError(f"{name} {reached}. Check its number of layers.") from None


def _count_one(what: str, counter: Iterator[int], *registration: object) -> None:
    if next(counter) > limits.BUILT_MODULES:
        raise LimitReached(f"has more than the limit of {limits.BUILT_MODULES:,} {what}s")


def check_layer_counts(config: Mapping[str, Any], label: str) -> None:
    """Refuse at once a number of layers that would take minutes to reach the limit on modules."""
    tables = [config]
    for table in tables:
        for key, value in table.items():
            if isinstance(value, Mapping):
                tables.append(value)
            elif type(value) is int and value < 0 and _LAYERS.search(str(key)):
                raise FxsumError(f"{label} sets {key} to {value}, which is no number of layers.")
            elif type(value) is int and value > limits.CONFIG_LAYERS and _LAYERS.search(str(key)):
                raise FxsumError(
                    f"{label} sets {key} to {value:,}, past the limit of "
                    f"{limits.CONFIG_LAYERS:,} layers."
                )


def check_keys(given: Iterable[str], known: Collection[str], owner: str) -> None:
    """Refuse a misspelt setting, which most configs would take and ignore."""
    for key in given:
        if key not in known:
            hint = did_you_mean(key, known) or f" It has: {', '.join(sorted(known)) or 'none'}."
            raise FxsumError(f"{owner} has no setting {key!r}.{hint}")
