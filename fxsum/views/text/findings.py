"""Every mistake, note and piece of advice, as `fxsum check` prints them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fxsum._utils.units import format_bytes, format_seconds
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import MISTAKES, Advice, Note
from fxsum.errors import printable
from fxsum.views.text.exports import markdown_table, markdown_text
from fxsum.views.text.grid import Line, Page
from fxsum.views.text.tables import SCREEN_WIDTH

_INDENT, _MOST_LINES = 4, 12
_LEAST_SECONDS = 1e-7


def _saving(advice: Advice, has_times: bool) -> str:
    """Say what a piece of advice saves. With no GPU, a saving of time is not known."""
    parts = [format_seconds(advice.saved_seconds)] if advice.saved_seconds > _LEAST_SECONDS else []
    if advice.saved_bytes:
        parts.append(f"{format_bytes(advice.saved_bytes)} of the peak")
    if parts:
        return f"saves about {' and '.join(parts)}"
    return "saves nothing as things stand" if has_times else ""


def _place(finding: Note | Advice, more: str = "") -> str:
    where = " in ".join(filter(None, (finding.source, finding.place)))
    return ", ".join(filter(None, (printable(where), more)))


def _in_order(
    measurements: Measurements, notes: Sequence[Note], advice: Sequence[Advice]
) -> Iterator[tuple[Note | Advice, str, str]]:
    """Yield the mistakes, the other notes and the advice, each with its place and its style."""
    for note in sorted(notes, key=lambda note: note.code not in MISTAKES):
        yield note, _place(note), "bold red" if note.code in MISTAKES else "bold"
    for each in advice:
        yield each, _place(each, _saving(each, measurements.estimate is not None)), "bold yellow"


def _counted(count: int, one: str, several: str) -> str:
    return f"{count or 'no'} {one if count == 1 else several}"


def _verdict(measurements: Measurements, notes: Sequence[Note], advice: Sequence[Advice]) -> str:
    counts = (
        _counted(sum(note.code in MISTAKES for note in notes), "mistake", "mistakes"),
        _counted(len(advice), "piece of advice", "pieces of advice") if advice else "no advice",
    )
    verdict = f"{printable(measurements.name)}: {', '.join(counts)}."
    if measurements.batch == 1:
        verdict += " Slips that involve the batch show only with a batch of 2 or more."
    return verdict


def lines(
    measurements: Measurements, notes: Sequence[Note], advice: Sequence[Advice], width: int | None
) -> list[Line]:
    """Return each finding under its code and place, and a last line of counts."""
    page, found = Page(width or SCREEN_WIDTH), list[Line]()
    for finding, place, style in _in_order(measurements, notes, advice):
        words = printable(" ".join(finding.message.split())).split()
        found.append([(finding.code, style), (page.safe(f"  {place}".rstrip()), "")])
        found += [[(" " * _INDENT + it, "")] for it in page.wrapped(words, _INDENT, _MOST_LINES)]
    verdict = page.wrapped(_verdict(measurements, notes, advice).split(), 0, _MOST_LINES)
    closing: list[Line] = [[(line, "bold")] for line in verdict]
    return [*found, [], *closing] if found else closing


def as_markdown(measurements: Measurements, notes: Sequence[Note], advice: Sequence[Advice]) -> str:
    rows = [
        [finding.code, place, " ".join(finding.message.split())]
        for finding, place, _ in _in_order(measurements, notes, advice)
    ]
    table = markdown_table([["Code", "Where", "What"], *rows], [False] * 3) if rows else ""
    verdict = markdown_text(_verdict(measurements, notes, advice))
    return f"**{verdict}**\n\n{table}".rstrip() + "\n"
