"""Rows as records, CSV, Markdown and LaTeX."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from typing import TypeAlias

from fxsum._utils.process import collector_paused
from fxsum._utils.undo import under
from fxsum.dag.measurements import Measurements
from fxsum.errors import printable
from fxsum.views.options import COLUMNS, View, measured
from fxsum.views.outline import facts
from fxsum.views.outline.cells import Cells, legend, table_name
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT
from fxsum.views.outline.rows import opened_for, table_rows, tree_rows

Record: TypeAlias = dict[str, str | int | float]

_PAGE_ROWS = 40
_NAMES = ("module", "type", "operation")
_FORMULA_STARTS = ("=", "+", "-", "@")
_MARKDOWN_MARKS = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[]*"}  # after \\ they would start its options
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        "×": r"$\times$",
        "·": r"$\cdot$",
        "…": r"\dots{}",
        "µ": r"$\mu$",
    }
)


def _record_columns(measurements: Measurements, view: View) -> Sequence[str]:
    usual = [column for column in COLUMNS if column != "receptive_field"]
    return measured(measurements, usual) if view.columns is None else view.columns


@under(collector_paused)
def records(measurements: Measurements, view: View) -> list[Record]:
    """Return the table's rows as dicts, with figures as numbers."""
    outline = Outline(measurements, fold=view.fold, focus=view.focus)
    cells, columns = Cells(outline, view), _record_columns(measurements, view)
    found = []
    for row in table_rows(outline, view):
        record: Record = dict(zip(_NAMES, table_name(outline, row.part), strict=True))
        record["count"] = row.times * row.part.count
        for column in columns:
            if column in AT:
                record[column] = row.figures[AT[column]]
            elif column == "share":
                record[column] = cells.share(row)
            else:
                record[column] = cells.description(row.part, column).replace("×", "x")
        found.append(record)
    return found


def as_csv(measurements: Measurements, view: View) -> str:
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow([*_NAMES, "count", *dict.fromkeys(_record_columns(measurements, view))])
    for record in records(measurements, view):
        writer.writerow(map(csv_cell, record.values()))
    return out.getvalue()


def csv_cell(value: object) -> object:
    """Escape text for a spreadsheet. A leading apostrophe keeps it from running as a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.startswith(_FORMULA_STARTS) + printable(value)


class _Sheet:
    """The tree's headings, rows and total as unescaped text, for Markdown and LaTeX."""

    def __init__(self, measurements: Measurements, view: View) -> None:
        outline = Outline(measurements, fold=view.fold, focus=view.focus)
        cells = Cells(outline, view)
        self.rows = tree_rows(outline, opened_for(outline, view, _PAGE_ROWS), view.sort)
        self.headings = ["Layer", "Type", *map(cells.heading, cells.columns)]
        self.is_number = [False, False, *(name in AT or name == "share" for name in cells.columns)]
        self.body = [
            [cells.label(row), cells.type(row), *(cells.text(row, name) for name in cells.columns)]
            for row in self.rows
        ]
        self.total = [cells.total_label, "", *map(cells.total, cells.columns)]


def markdown_text(text: str) -> str:
    """Escape text for Markdown, including a table's cell."""
    return _MARKDOWN_MARKS.sub(r"\\\g<0>", printable(text))


def markdown_table(table: Sequence[Sequence[str]], is_number: Sequence[bool]) -> str:
    """Join rows of escaped cells, headings first, into a table with numbers aligned right."""
    headings, *body = table
    alignments = ["---:" if number else ":---" for number in is_number]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, alignments, *body))


def as_markdown(measurements: Measurements, view: View) -> str:
    sheet = _Sheet(measurements, view)
    table = [sheet.headings]
    for row, texts in zip(sheet.rows, sheet.body, strict=True):
        label, *rest = map(markdown_text, texts)
        table.append(["&emsp;" * row.level + (f"*{label}*" if row.is_each else label), *rest])
    table.append([f"**{markdown_text(text)}**" if text else "" for text in sheet.total])
    setting = markdown_text(", ".join(facts.setting_phrases(measurements)))
    remarks = [(fact.label, fact.text) for fact in facts.totals(measurements, view.rounded)]
    remarks += facts.remarks(measurements) + facts.advice(measurements)
    blocks = [
        f"**{markdown_text(measurements.name)}**: {setting}",
        facts.warning(measurements),
        markdown_table(table, sheet.is_number),
        legend(sheet.rows),
        "The whole model:" if view.focus else "",
        "\n".join(f"- **{label}**: {markdown_text(text)}" for label, text in remarks),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex_text(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX))  # two hyphens would make a dash


def latex_table(
    blocks: Sequence[Sequence[Sequence[str]]], is_number: Sequence[bool], remarks: Sequence[str]
) -> str:
    """Join blocks of rows of escaped cells into a `tabular`, with rules between the blocks."""
    rows = ["\n".join(" & ".join(cells) + r" \\" for cells in block) for block in blocks]
    across = rf"\multicolumn{{{len(is_number)}}}{{l}}"
    lines = [
        r"% Needs \usepackage{booktabs}.",
        rf"\begin{{tabular}}{{{''.join('lr'[number] for number in is_number)}}}",
        r"\toprule",
        "\n\\midrule\n".join(rows),
        r"\bottomrule",
        *(rf"{across}{{\footnotesize {latex_text(text)}}} \\" for text in remarks if text),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def as_latex(measurements: Measurements, view: View) -> str:
    """Return the tree as a LaTeX `tabular`, which needs the booktabs package."""
    sheet = _Sheet(measurements, view)

    def escaped(texts: Sequence[str], level: int = 0) -> list[str]:
        first, *rest = map(latex_text, texts)
        return [r"\quad " * level + first, *rest]

    setting = ", ".join(facts.setting_phrases(measurements)).replace("×", "x")
    body = [escaped(texts, row.level) for row, texts in zip(sheet.rows, sheet.body, strict=True)]
    blocks = [[escaped(sheet.headings)], body, [escaped(sheet.total)]]
    remarks = [legend(sheet.rows), facts.warning(measurements)]
    table = latex_table(blocks, sheet.is_number, remarks)
    return f"% {printable(measurements.name)}: {setting}\n{table}"
