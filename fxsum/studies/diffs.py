"""`diff` and `Diff`: the public API for comparing two reports."""

from __future__ import annotations

import os
from collections.abc import Mapping
from types import MappingProxyType

from fxsum.errors import FxsumError
from fxsum.report import Report, load, measurements_of
from fxsum.studies.comparison import Change, Comparison, Side, Status
from fxsum.studies.comparison_views import FORMATS, suffix_of, text_lines
from fxsum.views.files import write_whole
from fxsum.views.options import View
from fxsum.views.text.grid import plain


class Diff:
    """What changed from one report to another. Made by `diff`; print it for one screen of text."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison

    def _names(self, status: Status) -> tuple[str, ...]:
        return tuple(module.name for module in self._comparison.having(status))

    @property
    def totals(self) -> Mapping[str, Change]:
        """Each total's `before`, `after` and `change`, by names such as "macs"."""
        return MappingProxyType(self._comparison.totals)

    @property
    def added(self) -> tuple[str, ...]:
        """The outermost modules that only the second report has."""
        return self._names("added")

    @property
    def removed(self) -> tuple[str, ...]:
        """The outermost modules that only the first report has."""
        return self._names("removed")

    @property
    def changed(self) -> tuple[str, ...]:
        """The modules in both whose type, own weights or own operations' figures differ."""
        return self._names("changed")

    def markdown(self) -> str:
        """Return the printed tables as Markdown, for a pull request."""
        return FORMATS["md"](self._comparison, View())

    def json(self) -> str:
        """Return every total and every differing module as JSON, unfolded and unrounded."""
        return FORMATS["json"](self._comparison, View())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a txt, md or json file, by the path's suffix."""
        write_whole(path, FORMATS[suffix_of(path)](self._comparison, View()))

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def __str__(self) -> str:
        return plain(text_lines(self._comparison, View()))

    __repr__ = __str__


def _side(given: object) -> Side:
    if isinstance(given, Report):
        return Side(measurements_of(given))
    if isinstance(given, str | os.PathLike):
        return Side(measurements_of(load(given)), os.fspath(given))
    raise FxsumError(
        f"diff compares reports, and got a {type(given).__name__}. Pass what fxsum.analyze "
        "returns, or the path of a saved report."
    )


def diff(a: Report | str | os.PathLike[str], b: Report | str | os.PathLike[str], /) -> Diff:
    """Compare report `a` with report `b`. Each is a `Report`, or the path of a saved one."""
    return Diff(Comparison(_side(a), _side(b)))
