"""Text as Graphviz's HTML-like labels take it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from html import escape

from fxsum.errors import printable
from fxsum.views.diagram.palette import INK

FONT = "Helvetica,Arial,sans-serif"
SIZE, SMALL = 12, 10
_LONGEST_TEXT, _LONGEST_TITLE = 44, 20
TABLE = '<table border="0" cellborder="0" cellspacing="0" cellpadding="{}">{}</table>'
SPACE = "&#160;"
_LOOSE_SPACE = re.compile(r"^ | $|(?<= ) ")  # spaces that SVG would drop


def shortened(words: str) -> str:
    """Cut the middle out of a text that is too long for a box."""
    if len(words) <= _LONGEST_TEXT:
        return words
    return f"{words[: _LONGEST_TEXT // 2]}…{words[1 - _LONGEST_TEXT // 2 :]}"


def escaped(words: str) -> str:
    """Escape text for a Graphviz HTML-like label."""
    # Graphviz expands escapes such as \N here too, and decodes entities twice. A zero-width space
    # after the ampersand stops the second pass.
    words = escape(words.replace("&", "&\u200b") if ";" in words else words).replace("\\", "\\\\")
    return _LOOSE_SPACE.sub(SPACE, words) or SPACE


def styled(words: str, size: int = SIZE, colour: str = INK, *, bold: bool = False) -> str:
    """Escape and style text for a Graphviz HTML-like label, shortening it if it is long."""
    words = escaped(shortened(printable(words)) if size == SIZE else printable(words))
    return (
        f'<font point-size="{size}" color="{colour}">{f"<b>{words}</b>" if bold else words}</font>'
    )


def stacked(lines: Sequence[str], align: str = "center") -> str:
    rows = "".join(f'<tr><td align="{align}">{line}</td></tr>' for line in lines if line)
    return f"<{TABLE.format(1, rows)}>"


def broken_at_dots(name: str) -> list[str]:
    """Break a long qualified name into lines, after its dots."""
    lines = [""]
    for piece in re.split(r"(?<=\.)", name):
        if lines[-1] and len(lines[-1] + piece) > _LONGEST_TITLE:
            lines.append("")
        lines[-1] += piece
    return lines


def uncapitalised(heading: str) -> str:
    """Lower a heading's first letter, unless it starts an acronym such as "MACs"."""
    return heading if heading[1].isupper() else heading[0].lower() + heading[1:]
