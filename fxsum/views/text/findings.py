"""Every mistake, note and piece of advice, as `fxsum check` prints them."""

from __future__ import annotations

from collections.abc import Sequence

from fxsum._utils.units import format_bytes, format_seconds
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import MISTAKES, Advice, Note
from fxsum.errors import printable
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


def _entry(page: Page, finding: Note | Advice, style: str, more: str = "") -> list[Line]:
    where = " in ".join(filter(None, (finding.source, finding.place)))
    rest = ", ".join(filter(None, (printable(where), more)))
    words = printable(" ".join(finding.message.split())).split()
    body = page.wrapped(words, _INDENT, _MOST_LINES)
    heading: Line = [(finding.code, style), (page.safe(f"  {rest}".rstrip()), "")]
    return [heading, *([(" " * _INDENT + line, "")] for line in body)]


def _counted(count: int, one: str, several: str) -> str:
    return f"{count or 'no'} {one if count == 1 else several}"


def lines(
    measurements: Measurements, notes: Sequence[Note], advice: Sequence[Advice], width: int | None
) -> list[Line]:
    """Return the mistakes, then the other notes, then the advice, and a last line of counts."""
    page, found = Page(width or SCREEN_WIDTH), list[Line]()
    mistakes = [note for note in notes if note.code in MISTAKES]
    for note in mistakes:
        found += _entry(page, note, "bold red")
    for note in notes:
        found += [] if note.code in MISTAKES else _entry(page, note, "bold")
    for each in advice:
        found += _entry(page, each, "bold yellow", _saving(each, measurements.estimate is not None))
    counts = (
        _counted(len(mistakes), "mistake", "mistakes"),
        _counted(len(advice), "piece of advice", "pieces of advice") if advice else "no advice",
    )
    verdict = f"{printable(measurements.name)}: {', '.join(counts)}."
    if measurements.batch == 1:
        verdict += " Slips that involve the batch show only with a batch of 2 or more."
    closing: list[Line] = [
        [(line, "bold")] for line in page.wrapped(verdict.split(), 0, _MOST_LINES)
    ]
    return [*found, [], *closing] if found else closing
