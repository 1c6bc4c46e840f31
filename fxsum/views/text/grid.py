"""Aligned lines of styled text, for a given width and encoding."""

from __future__ import annotations

import sys
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

Span: TypeAlias = tuple[str, str]  # text, and a style in rich's notation
Line: TypeAlias = list[Span]

GAP = "  "
_GLYPHS = {
    "×": "x",
    "·": ".",
    "…": "~",
    "│": "|",
    "├": "|",
    "└": "`",
    "─": "-",
    "█": "#",
    "µ": "u",
    "–": "-",
}
_EIGHTHS = " ▏▎▍▌▋▊▉"
_TO_ASCII = str.maketrans(_GLYPHS | dict.fromkeys(_EIGHTHS[1:4], " ") | dict.fromkeys("▌▋▊▉", "#"))
_DRAWN = "".join(_GLYPHS) + _EIGHTHS
_NARROW = frozenset(_DRAWN + "".join(map(chr, range(128))))


def width_of(text: str) -> int:
    """Return a text's width in terminal cells."""
    if text.isascii() or _NARROW.issuperset(text):
        return len(text)
    return sum(
        0 if unicodedata.category(character) in ("Mn", "Me") else 1 + _is_wide(character)
        for character in text
    )


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in "WF"


def bar(share: float, width: int) -> str:
    whole, eighths = divmod(round(min(share, 1) * width * 8), 8)
    return ("█" * whole + _EIGHTHS[eighths]).rstrip()


def plain(lines: Iterable[Line]) -> str:
    return "\n".join("".join([text for text, _ in line]).rstrip() for line in lines)


@dataclass(slots=True)
class Column:
    """A heading and its cells. If `least` is set, the column may shrink to that width."""

    cells: list[str]
    right: bool = False
    least: int | None = None
    style: str = ""


class Page:
    """Lays out text for a width and an encoding, by default that of standard output."""

    def __init__(self, width: int | None, encoding: str | None = None) -> None:
        self.width = width or sys.maxsize
        self._encoding = encoding or getattr(sys.stdout, "encoding", None) or "utf-8"
        self._is_ascii = self._encodable(_DRAWN) != _DRAWN
        self._ellipsis = self.safe("…")

    def _encodable(self, text: str) -> str:
        return text.encode(self._encoding, "backslashreplace").decode(self._encoding)

    def safe(self, text: str) -> str:
        """Replace or escape the characters that the page's encoding lacks."""
        return self._encodable(text.translate(_TO_ASCII)) if self._is_ascii else text

    def clipped(self, text: str, width: int, tail: int = 0) -> str:
        """Shorten text to `width` cells with an ellipsis, before its last `tail` characters."""
        if width_of(text) <= width:
            return text
        end = text[len(text) - tail :] if tail else ""
        end = self._ellipsis + (end if width_of(end) < width else "")
        start = text[: width - width_of(end)]
        while width_of(start + end) > width:
            start = start[:-1]
        return start + end

    def wrapped(self, pieces: Sequence[str], indent: int, most: int) -> list[str]:
        """Wrap pieces into at most `most` lines, leaving room for an indent of `indent` cells."""
        room = self.width - indent
        lines: list[str] = []
        for piece in map(self.safe, pieces):
            if lines and (len(lines) == most or width_of(lines[-1]) + width_of(piece) < room):
                lines[-1] += f" {piece}"
            else:
                lines.append(piece)
        return [self.clipped(line, room) for line in lines]

    def full_widths(self, columns: Sequence[Column]) -> list[int]:
        return [max(map(width_of, map(self.safe, column.cells))) for column in columns]

    def widths(self, columns: Sequence[Column]) -> list[int]:
        """Return column widths, shrunk towards the page's. The first column shrinks least."""
        widths = self.full_widths(columns)
        spare = [
            0 if column.least is None else max(width - column.least, 0)
            for column, width in zip(columns, widths, strict=True)
        ]
        for _ in range(min(total_width(widths) - self.width, sum(spare))):
            at = max(range(len(spare)), key=lambda at: spare[at] * (3 if at else 1))
            spare[at] -= 1
            widths[at] -= 1
        return widths

    def grid(self, columns: Sequence[Column], widths: Sequence[int]) -> list[Line]:
        padded = []
        for at, (column, width) in enumerate(zip(columns, widths, strict=True)):
            spans, gap = [], GAP if at else ""
            for text in map(self.safe, column.cells):
                size = width_of(text)
                if size > width:
                    text = self.clipped(text, width, tail=width // 2)
                    size = width_of(text)
                fill = " " * (width - size)
                spans.append((gap + (fill + text if column.right else text + fill), column.style))
            padded.append(spans)
        return [list(line) for line in zip(*padded, strict=True)]


def total_width(widths: Sequence[int]) -> int:
    return sum(widths) + len(GAP) * (len(widths) - 1)
