"""Limits that a report must keep to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fxsum._utils.units import format_bytes, format_count, parse_count
from fxsum.errors import FxsumError, flag_of
from fxsum.report import Report, memory_of
from fxsum.studies.room import Room, as_room


class Limit(NamedTuple):
    """A number, and how it was typed."""

    most: int
    typed: str

    @classmethod
    def read(cls, text: str) -> Limit:
        return cls(parse_count(text), text.strip())


class Budget(NamedTuple):
    help: str
    unit: str
    figure: Callable[[Report], int | None]
    metavar: str = "N"
    read: Callable[[str], Limit | Room] = Limit.read
    format: Callable[[int], str] = format_count


class Verdict(NamedTuple):
    passes: bool
    remarks: list[str]


BUDGETS = {
    "max_params": Budget(
        "the most parameters, such as 30M or 7B", "parameters", lambda r: r.params
    ),
    "max_macs": Budget("the most MACs of the forward pass, such as 5G", "MACs", lambda r: r.macs),
    "max_flops": Budget("the most FLOPs of the forward pass", "FLOPs", lambda r: r.flops),
    "max_memory": Budget(
        "the highest peak of the call or step, such as 24GiB, 24GB or a GPU's name",
        "bytes at the peak",
        memory_of,
        "SIZE",
        as_room,
        format_bytes,
    ),
}


def judged(report: Report, limits: Mapping[str, Limit | Room], strict: bool) -> Verdict:
    """`limits` are by the keys of `BUDGETS`."""
    failures = []
    for option, limit in limits.items():
        budget, flag = BUDGETS[option], flag_of(option)
        figure = limit.needed_by(report) if isinstance(limit, Room) else budget.figure(report)
        if figure is None:
            raise FxsumError(
                f"{flag} cannot be checked: with no input, only the weights are counted. Measure "
                "a model that can run, with an input such as -i 1x3x224x224."
            )
        if figure > limit.most:
            failures.append(
                f"over budget: {figure:,} {budget.unit}, which is "
                f"{budget.format(figure - limit.most)} more than {flag} {limit.typed} allows."
            )
    causes = [note for note in report.notes if note.inexact]
    if causes and strict:
        others = f" ({len(causes) - 1:,} more such notes.)" if causes[1:] else ""
        failures.append(f"not exact, which --strict refuses: {causes[0]}{others}")
    if causes and limits and not failures:
        doubt = "within budget, but the report is not exact, so a real run may be over."
        return Verdict(True, [f"warning: {doubt} Pass --strict to fail on that."])
    return Verdict(not failures, failures)
