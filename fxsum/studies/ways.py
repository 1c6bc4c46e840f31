"""`Fit`: the ways that make a model fit on a GPU, and their table."""

from __future__ import annotations

from typing import Any, NamedTuple

from fxsum._utils.units import format_bytes, format_seconds
from fxsum.errors import printable
from fxsum.report import Report, measurements_of, memory_of
from fxsum.views.text.ways import spelt, text_table

_LEAST_SAVED = 0.05  # of the memory, for a change to the code to be worth a mention


class Way(NamedTuple):
    """Options that make a model fit, and its report under them. `batch` is a smaller batch."""

    options: dict[str, Any]
    report: Report


class Fit:
    """A report on a GPU, and where it does not fit, the ways that make it. Made by `fit`."""

    def __init__(self, report: Report, ways: tuple[Way, ...]) -> None:
        self._report, self._ways = report, ways

    @property
    def report(self) -> Report:
        """The report with the options as they were given."""
        return self._report

    @property
    def fits(self) -> bool:
        """Whether it fits with the options as they were given."""
        return _fits(self._report)

    @property
    def ways(self) -> tuple[Way, ...]:
        """Each with its `options` and its `report`, the least drastic first."""
        return self._ways

    def __str__(self) -> str:
        return described(self, as_flags=False)

    __repr__ = __str__


def rows_of(fit: Fit, as_flags: bool) -> list[list[str]]:
    """Return the table of ways, with its headings first."""
    rows = [["Peak", "Needs", "Est. time", "With"]]
    for changes, report in fit.ways:
        estimate = report.estimate
        assert estimate is not None
        sizes = memory_of(report) or report.param_bytes, estimate.memory_bytes
        time = format_seconds(estimate.seconds) if estimate.seconds else ""
        doubt = "" if report.exact else " (not exact)"
        rows.append([*map(format_bytes, sizes), time, spelt(changes, as_flags) + doubt])
    return rows


def verdict_of(fit: Fit) -> str:
    gpu = printable(measurements_of(fit.report).settings["gpu"])
    if fit.fits:
        return f"It fits on {gpu} as it is."
    rest = "These do:" if fit.ways else "Nothing tried makes it."
    if fusing := _fusing(fit.report):
        rest = f"{fusing} As the model is written, {rest[0].lower()}{rest[1:]}"
    return f"It does not fit on {gpu}. {rest}"


def _fusing(report: Report) -> str:
    """Offer fused attention, which is no option but changes nothing that the model computes."""
    found = [each for each in report.advice if each.code == "unfused-attention"]
    saved = max((each.saved_bytes for each in found), default=0)
    if report.estimate is None or saved < _LEAST_SAVED * report.estimate.memory_bytes:
        return ""
    is_enough = report.estimate.memory_bytes - saved <= report.estimate.usable_bytes
    return (
        f"First use fused attention at {printable(found[0].source)}: that saves about "
        f"{format_bytes(saved)}{', which should be enough' if is_enough else ''}."
    )


def described(fit: Fit, as_flags: bool) -> str:
    table = text_table(rows_of(fit, as_flags)) if fit.ways else ""
    return f"{verdict_of(fit)}\n{table}".rstrip()


def _fits(report: Report) -> bool:
    return report.estimate is not None and report.estimate.fits
