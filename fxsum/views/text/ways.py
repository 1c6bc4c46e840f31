"""The text of a search's answer: rows of figures, each with the options that give them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fxsum.errors import flag_of
from fxsum.views.text.grid import Column, Page, plain


def spelt(changes: dict[str, Any], as_flags: bool) -> str:
    """Write options as they are typed, in Python or for the command."""
    if not as_flags:
        return ", ".join(f"{name}={value!r}" for name, value in changes.items())
    return " ".join(
        flag_of(name) if value is True or name == "mode" else f"{flag_of(name)} {value}"
        for name, value in changes.items()
    )


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows under their headings. The last column has the options, and the rest figures."""
    page, cells = Page(None), list(zip(*rows, strict=True))
    columns = [Column(list(texts), right=at < len(cells) - 1) for at, texts in enumerate(cells)]
    return plain(page.grid(columns, page.widths(columns)))
