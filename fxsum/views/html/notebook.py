"""A report as collapsible HTML for a notebook, with no script and with scoped styles."""

from __future__ import annotations

from html import escape

from fxsum._utils.process import collector_paused
from fxsum._utils.undo import under
from fxsum.dag.measurements import Measurements
from fxsum.views.html.markup import asset, facts_html, heading_html, notes_html, verdict_html
from fxsum.views.options import View
from fxsum.views.outline.cells import Cells, legend
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT
from fxsum.views.outline.rows import Row, opened_with_more, tree_rows
from fxsum.views.text.grid import plain
from fxsum.views.text.tables import summary_lines

_MOST_ROWS = 600  # collapsed rows add to the notebook file's size too


def display(measurements: Measurements, view: View) -> None:
    """Show a report in a notebook as HTML, with plain text as the fallback."""
    import IPython.display

    forms = {
        "text/html": notebook_html(measurements, view),
        "text/plain": plain(summary_lines(measurements, view, "utf-8")),
    }
    IPython.display.display(forms, raw=True)


@under(collector_paused)
def notebook_html(measurements: Measurements, view: View) -> str:
    outline = Outline(measurements, fold=view.fold, focus=view.focus)
    cells = Cells(outline, view)
    shown, opened = opened_with_more(outline, view, _MOST_ROWS)
    rows = tree_rows(outline, opened, view.sort)
    headings = ["Layer", "Type", *map(cells.heading, cells.columns)]
    lines = [_line("div", "head", cells, headings)]
    levels: list[int] = []  # of the open <details>
    for row in rows:
        while levels and levels[-1] >= row.level:
            lines.append("</details>")
            levels.pop()
        texts = [cells.label(row), cells.type(row), *(cells.text(row, c) for c in cells.columns)]
        if row.part in opened and not row.is_each:
            levels.append(row.level)
            lines.append("<details open>" if row.part in shown else "<details>")
            lines.append(_line("summary", "", cells, texts, row))
        else:
            lines.append(_line("div", "each" if row.is_each else "", cells, texts, row))
    lines += ["</details>"] * len(levels)
    lines.append(
        _line("div", "total", cells, [cells.total_label, "", *map(cells.total, cells.columns)])
    )
    return (
        f'<div class="fxsum-report"><style>{asset("notebook.css")}</style>'
        f"{heading_html(measurements)}{verdict_html(measurements, view)}"
        f'<div class="fxsum-tree" style="--fxsum-columns:{_tracks(cells, rows)}">'
        f"{''.join(lines)}</div>"
        f'<div class="fxsum-legend">{escape(legend(rows))}</div>'
        f"{facts_html(measurements, view)}{notes_html(measurements)}</div>"
    )


def _tracks(cells: Cells, rows: list[Row]) -> str:
    """Return the CSS column widths. Rows in separate <details> cannot share one <table>."""
    sizes = [
        min(max(len(cells.label(row)) + 2 * row.level for row in rows) + 3, 48),
        min(max(len(cells.type(row)) for row in rows), 36),
    ]
    for column in cells.columns:
        texts = [cells.heading(column), cells.total(column), *(cells.text(r, column) for r in rows)]
        sizes.append(max(map(len, texts)))
    return " ".join(f"{max(size, 5) + 2}ch" for size in sizes)


def _line(tag: str, kind: str, cells: Cells, texts: list[str], row: Row | None = None) -> str:
    label, type_, *rest = map(escape, texts)
    indent, share = (2 * row.level, cells.share(row)) if row else (0, 0)
    spans = [
        f'<span style="padding-left:{indent}ch" title="{label}">{label}</span>',
        f'<span class="fxsum-type" title="{type_}">{type_}</span>',
    ]
    for column, text in zip(cells.columns, rest, strict=True):
        look = ' class="fxsum-number"' if column in AT else ""
        if column == "share":
            look = f' class="fxsum-share" style="--fxsum-share:{share:.1%}"'
        spans.append(f"<span{look}>{text}</span>")
    return f'<{tag} class="fxsum-row{f" fxsum-{kind}" if kind else ""}">{"".join(spans)}</{tag}>'
