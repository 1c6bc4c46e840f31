"""Limits that a report must keep to, alone or against an earlier one."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from fxsum._utils.units import format_bytes, format_count, format_seconds, parse_count
from fxsum.errors import FxsumError, did_you_mean, flag_of
from fxsum.report import Report, measurements_of, memory_of
from fxsum.studies.room import Room, as_room


def _work_of(report: Report, figure: str) -> int | None:
    """Return the "macs" or "flops" of all that a report covers: a call, a step or a generation."""
    work: int | None = getattr(report, figure)
    if work is None:
        return None
    work += getattr(report.training, f"backward_{figure}", 0)
    work += getattr(report.generation, figure, 0)
    return work * int(measurements_of(report).settings["accumulation"])


class Figure(NamedTuple):
    of: Callable[[Report], Any]
    unit: str
    format: Callable[[Any], str] = format_count


FIGURES = {
    "params": Figure(lambda report: report.params, "parameters"),
    "macs": Figure(lambda report: _work_of(report, "macs"), "MACs"),
    "flops": Figure(lambda report: _work_of(report, "flops"), "FLOPs"),
    "memory": Figure(memory_of, "bytes at the peak", format_bytes),
    "seconds": Figure(lambda it: it.estimate and it.estimate.seconds, "seconds", format_seconds),
}


class Limit(NamedTuple):
    """A number, and how it was typed."""

    most: int
    typed: str

    @classmethod
    def read(cls, text: str) -> Limit:
        return cls(parse_count(text), text.strip())


class Budget(NamedTuple):
    help: str
    metavar: str = "N"
    read: Callable[[str], Limit | Room] = Limit.read


BUDGETS = {
    "max_params": Budget("the most parameters, such as 30M or 7B"),
    "max_macs": Budget("the most MACs of the call, step or generation, such as 5G"),
    "max_flops": Budget("the most FLOPs of the call, step or generation"),
    "max_memory": Budget("the highest peak, such as 24GiB, 24GB or a GPU's name", "SIZE", as_room),
}


class Growth(NamedTuple):
    """How much one of `FIGURES` may grow."""

    figure: str
    percent: str

    @classmethod
    def read(cls, text: str) -> list[Growth]:
        """Read "memory=5%", or several with commas between."""
        found = []
        for part in text.lower().split(","):
            match = re.fullmatch(r"\s*(\w+)\s*=\s*\+?([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*%\s*", part)
            if not match:
                raise FxsumError(f"{part!r} is not FIGURE=PERCENT. Write it like memory=5%.")
            if match[1] not in FIGURES:
                hint = did_you_mean(match[1], list(FIGURES))
                raise FxsumError(f"{match[1]!r} is unknown. Pass {', '.join(FIGURES)}.{hint}")
            found.append(cls(match[1], match[2]))
        return found


class Verdict(NamedTuple):
    passes: bool
    remarks: list[str]


def _unknown(flag: str) -> FxsumError:
    return FxsumError(
        f"{flag} cannot be checked: with no input, only the weights are counted. Measure "
        "a model that can run, with an input such as -i 1x3x224x224."
    )


def broken_budgets(report: Report, limits: Mapping[str, Limit | Room]) -> Iterable[str]:
    """Say which limits a report is over. They are by the keys of `BUDGETS`."""
    for option, limit in limits.items():
        figure, flag = FIGURES[option.removeprefix("max_")], flag_of(option)
        value = limit.needed_by(report) if isinstance(limit, Room) else figure.of(report)
        if value is None:
            raise _unknown(flag)
        if value > limit.most:
            yield (
                f"over budget: {value:,} {figure.unit}, which is "
                f"{figure.format(value - limit.most)} more than {flag} {limit.typed} allows."
            )


def outgrown(before: Report, after: Report, limits: Iterable[Growth]) -> Iterable[str]:
    """Say which figures grew by more than they may."""
    gpus = {report.estimate and report.estimate.gpu for report in (before, after)}
    for name, percent in limits:
        figure, flag = FIGURES[name], f"--max-growth {name}={percent}%"
        if name == "seconds" and (None in gpus or len(gpus) > 1):
            raise FxsumError(f"{flag} needs one GPU for both sides. Pass one, as in --gpu h100.")
        old, new = figure.of(before), figure.of(after)
        if old is None or new is None:
            raise _unknown(flag)
        if Fraction(new) > Fraction(old) * (1 + Fraction(percent) / 100):
            share = f" by {new / old - 1:.2%}" if old else ""
            yield (
                f"over budget: {name} grew{share}, from {figure.format(old)} to "
                f"{figure.format(new)}, which is more than {flag} allows."
            )


def judged(
    reports: Iterable[Report], failures: Iterable[str], *, has_limits: bool, strict: bool
) -> Verdict:
    """Add to the failures of some reports' limits what follows if one is not exact."""
    failures = list(failures)
    causes = [note for report in reports for note in report.notes if note.inexact]
    if causes and strict:
        others = f" ({len(causes) - 1:,} more such notes.)" if causes[1:] else ""
        failures.append(f"not exact, which --strict refuses: {causes[0]}{others}")
    if causes and has_limits and not failures:
        doubt = "within budget, but the report is not exact, so a real run may be over."
        return Verdict(True, [f"warning: {doubt} Pass --strict to fail on that."])
    return Verdict(not failures, failures)
