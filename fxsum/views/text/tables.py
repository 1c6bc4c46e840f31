"""The tree, the table and the one-screen summary, as lines of text."""

from __future__ import annotations

import re
from collections.abc import Sequence

from fxsum._utils.process import collector_paused
from fxsum._utils.undo import under
from fxsum.dag.measurements import Measurements
from fxsum.errors import printable
from fxsum.views.options import View
from fxsum.views.outline import facts
from fxsum.views.outline.cells import Cells, legend
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT
from fxsum.views.outline.rows import Row, opened_for, table_rows, tree_rows
from fxsum.views.text.grid import GAP, Column, Line, Page, bar, total_width
from fxsum.views.text.type_names import shortened

SCREEN_LINES = 60
SCREEN_WIDTH = 120
TABLE_LEGEND = "A row with a count stands for that many alike, and its figures are for all."
_FRAME_LINES = 4  # the headings, a rule, the total and the legend
_LEAST_ROWS = 12
_NOTES_SHOWN, _MISTAKES_SHOWN = 3, 8
_DEEPEST_INDENT = 12
_BAR_WIDTH = 10
_NARROWEST_TYPE = 14
_NAME_BEFORE_TYPE = 36  # a name is not clipped to less for the sake of the types
_BREAK = re.compile(r"(?<!\d) ")  # not between a number and its unit
_WARNING_STYLE = "bold yellow"


def _tree_page(view: View, encoding: str | None) -> Page:
    # If the user asked for columns or full digits, widen the page rather than clip the names.
    is_usual = view.columns is None and view.rounded
    return Page(view.width or (SCREEN_WIDTH if is_usual else None), encoding)


@under(collector_paused)
def summary_lines(
    measurements: Measurements, view: View, encoding: str | None = None
) -> list[Line]:
    """Return the summary: the heading, the tree, the totals and the notes."""
    page = _tree_page(view, encoding)
    above = [*_heading(page, measurements), []]
    below = [[], *_below(page, measurements, view)]
    return [*above, *_tree(page, measurements, view, len(above) + len(below)), *below]


@under(collector_paused)
def tree_lines(measurements: Measurements, view: View) -> list[Line]:
    """Return the tree alone, with the same rows as in the summary."""
    page = _tree_page(view, None)
    taken = 2 + len(_heading(page, measurements)) + len(_below(page, measurements, view))
    return _tree(page, measurements, view, taken) + _warning(page, measurements)


@under(collector_paused)
def table_lines(measurements: Measurements, view: View) -> list[Line]:
    """Return the flat table of operations, in the order that they ran unless sorted."""
    outline = Outline(measurements, fold=view.fold, focus=view.focus)
    cells, rows = Cells(outline, view), table_rows(outline, view)
    page = Page(view.width)
    names = zip(("name", "type", "operation"), cells.table_names(rows), strict=False)
    leading = {key: Column(texts, least=12) for key, texts in names}
    leading["type"].style = "dim"
    counts = [row.times * row.part.count for row in rows]
    if is_folded := max(counts) > 1:
        leading["count"] = Column(["Count", *(f"×{n}" if n > 1 else "" for n in counts), ""], True)
    lines = _grid(page, cells, view, rows, leading)
    return lines + _remark(page, TABLE_LEGEND if is_folded else "") + _warning(page, measurements)


def _tree(page: Page, measurements: Measurements, view: View, taken: int) -> list[Line]:
    outline = Outline(measurements, fold=view.fold, focus=view.focus)
    room = max(SCREEN_LINES - taken - _FRAME_LINES - (page.width < SCREEN_WIDTH), _LEAST_ROWS)
    rows = tree_rows(outline, opened_for(outline, view, room), view.sort)
    cells = Cells(outline, view)
    names = [guide + cells.label(row) for guide, row in zip(_guides(rows), rows, strict=True)]
    leading = {
        "name": Column(["Layer", *names, cells.total_label], least=24 if page.width >= 80 else 16),
        "type": Column(["Type", *map(cells.type, rows), ""], least=_NARROWEST_TYPE, style="dim"),
    }
    lines = _grid(page, cells, view, rows, leading)
    for at, row in enumerate(rows, start=1):
        if row.is_each or row.part.count > 1:
            style = "italic dim" if row.is_each else "bold"
            lines[at] = [(text, f"{own} {style}".strip()) for text, own in lines[at]]
    return lines + _remark(page, legend(rows), most=2)


def _guides(rows: Sequence[Row]) -> list[str]:
    """Return the prefix, such as "│  ├─ ", that joins each row to its parent."""
    guides: list[str] = []
    trunk: list[str] = []
    for row in rows:
        del trunk[max(row.level - 1, 0) :]
        start = "".join(trunk[-_DEEPEST_INDENT:])
        if len(trunk) > _DEEPEST_INDENT:
            start = f"{row.level}…".ljust(6) + start[6:]
        if row.level == 0:
            guides.append("")
        elif row.is_each:
            guides.append(f"{start}│  ")
        else:
            guides.append(start + ("└─ " if row.is_last else "├─ "))
            trunk.append("   " if row.is_last else "│  ")
    return guides


def _column(cells: Cells, rows: Sequence[Row], name: str) -> Column:
    texts = [cells.text(row, name) for row in rows]
    if name == "share":
        texts = [
            f"{text:>5} {bar(cells.share(row), _BAR_WIDTH)}"
            for text, row in zip(texts, rows, strict=True)
        ]
        return Column([cells.heading(name), *texts, ""], style="blue")
    return Column([cells.heading(name), *texts, cells.total(name)], right=name in AT)


def _room_for_types(page: Page, columns: dict[str, Column]) -> int:
    widths = dict(zip(columns, page.full_widths([*columns.values()]), strict=True))
    widths["name"] = min(widths["name"], _NAME_BEFORE_TYPE, page.width // 2)
    return page.width - total_width([*widths.values()]) + widths["type"]


def _fits(page: Page, columns: dict[str, Column]) -> bool:
    if "type" not in columns:
        return total_width(page.widths([*columns.values()])) <= page.width
    (full,) = page.full_widths([columns["type"]])
    return _room_for_types(page, columns) >= min(full, _NARROWEST_TYPE)


def _drop_to_fit(page: Page, cells: Cells, rows: Sequence[Row], columns: dict[str, Column]) -> None:
    """Drop the shares' bars, and then whole columns, until the rest fits the page."""
    order = ["bars", *cells.dispensable()]
    if page.width >= SCREEN_WIDTH and "seconds" in columns:
        # On a full screen the time takes the place of the memory, and all else stays.
        order.sort(key=lambda name: name not in ("activation_bytes", "saved_bytes"))
    for name in order:
        if _fits(page, columns):
            return
        if name == "bars":
            heading = cells.heading("share").replace("Share of", "%")
            shares = [heading, *(cells.text(row, "share") for row in rows), ""]
            columns["share"] = Column(shares, right=True, style="blue")
        else:
            del columns[name]
        if name == "type" and "count" not in columns:
            for at, row in enumerate(rows, start=1):
                if row.part.count > 1 and not row.is_each:
                    columns["name"].cells[at] += f" ×{row.part.count}"


def _grid(
    page: Page, cells: Cells, view: View, rows: Sequence[Row], leading: dict[str, Column]
) -> list[Line]:
    """Lay out the headings, rows and total, dropping default columns that do not fit."""
    columns = leading | {name: _column(cells, rows, name) for name in cells.columns}
    if view.columns is None:
        _drop_to_fit(page, cells, rows, columns)
    if types := columns.get("type"):
        types.least = max(_room_for_types(page, columns), types.least or 0)
        every = (module.type for module in cells.outline.measurements.modules.values())
        types.cells = shortened(types.cells, types.least, every)
    shown = [*columns.values()]
    widths = page.widths(shown)
    heading, *body, total = page.grid(shown, widths)
    rule = [(page.safe("─") * total_width(widths), "dim")]
    return [_bold(heading), *body, rule, _bold(total)]


def _bold(line: Line) -> Line:
    return [(text, "bold") for text, _ in line]


def _remark(page: Page, text: str, style: str = "dim", most: int = 1) -> list[Line]:
    return [[(line, style)] for line in page.wrapped(text.split(), 0, most)]


def _warning(page: Page, measurements: Measurements) -> list[Line]:
    return _remark(page, facts.warning(measurements), _WARNING_STYLE, most=2)


def _with_commas(phrases: Sequence[str]) -> list[str]:
    return [*(f"{phrase}," for phrase in phrases[:-1]), phrases[-1]]


def _labelled(label: str, indent: int, lines: Sequence[str], style: str = "") -> list[Line]:
    return [
        [
            (("" if at else label) + " " * (indent - (0 if at else len(label))), "bold"),
            (line, style),
        ]
        for at, line in enumerate(lines)
    ]


def _heading(page: Page, measurements: Measurements) -> list[Line]:
    name = page.clipped(page.safe(printable(measurements.name)), page.width // 2) + GAP
    pieces = [name, *_with_commas(facts.setting_phrases(measurements))]
    first, *rest = page.wrapped(pieces, 0, most=5)
    lines: list[Line] = [[(first[: len(name)], "bold"), (first[len(name) :], "")]]
    return [*lines, *([(line, "")] for line in rest), *_warning(page, measurements)]


def _below(page: Page, measurements: Measurements, view: View) -> list[Line]:
    """Return the totals and the notes, with their labels in one column."""
    totals = facts.totals(measurements, view.rounded)
    indent = max(len(fact.label) for fact in totals) + len(GAP)
    lines: list[Line] = [[("Whole model", "bold")]] if view.focus else []
    return lines + _totals(page, totals, indent) + _notes(page, measurements, indent)


def _totals(page: Page, totals: Sequence[facts.Fact], indent: int) -> list[Line]:
    lines: list[Line] = []
    for fact in totals:
        pieces = [
            piece
            for phrase in _with_commas(fact.phrases)
            for piece in (_BREAK.split(phrase) if len(phrase) > page.width - indent else [phrase])
        ]
        lines += _labelled(fact.label, indent, page.wrapped(pieces, indent, most=8))
    return lines


def _notes(page: Page, measurements: Measurements, indent: int) -> list[Line]:
    remarks = facts.remarks(measurements)
    lines: list[Line] = []
    mistakes = sum(label == "Mistake" for label, _ in remarks)
    shown = remarks[: max(_NOTES_SHOWN, min(mistakes, _MISTAKES_SHOWN))]
    for label, text in shown:
        wrapped = page.wrapped(text.split(), indent, most=4 if label == "Mistake" else 2)
        lines += _labelled(label, indent, wrapped, "" if label == "Note" else "yellow")
    if sum(note.code != "partial" for note in measurements.notes) > len(shown):
        words = f"report.notes has all {len(measurements.notes):,}.".split()
        lines += _labelled("", indent, page.wrapped(words, indent, most=1), "dim")
    for label, text in facts.advice(measurements):
        lines += _labelled(label, indent, page.wrapped(text.split(), indent, most=2))
    return lines
