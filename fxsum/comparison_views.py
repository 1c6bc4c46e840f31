"""A comparison folded to one screen, as text or Markdown; and whole, as json."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from fxsum.comparison import STATUSES, Change, Comparison, Module, ModuleChange
from fxsum.errors import FxsumError
from fxsum.render import facts
from fxsum.render.cells import HEADINGS, ZERO, format_figure, printable
from fxsum.render.exports import markdown_text
from fxsum.render.grid import Column, Line, Page, plain, total_width
from fxsum.render.options import View
from fxsum.render.repeats import range_label, stem
from fxsum.render.text import SCREEN_LINES, SCREEN_WIDTH
from fxsum.report.saved import as_path
from fxsum.units import format_shape

_TOTAL_LABELS = {
    "params": "Parameters",
    "trainable_params": "Trainable",
    "active_params": "Active",
    "macs": "MACs",
    "flops": "FLOPs",
    "param_bytes": "Weights",
    "buffer_bytes": "Buffers",
    "activation_bytes": "Activations",
    "cache_bytes": "Cache",
    "peak_bytes": "Peak",
    "training.backward_macs": "Backward MACs",
    "training.saved_bytes": "Saved for backward",
    "training.grad_bytes": "Gradients",
    "training.optimizer_bytes": "Optimizer state",
    "training.peak_bytes": "Training peak",
}
_USUAL_FIGURES = ("params", "macs", "activation_bytes")
_STYLES = {"added": "green", "removed": "red", "changed": "yellow"}
_MOST_ROWS = 30
_LEAST_ROWS = 6  # a row and a row for the rest, for each status
_LABEL_WIDTH = len("Before  ")
_NAMING_COLUMNS = 4


class Row(NamedTuple):
    """Modules with one status that share a line. The rest are those that found no room."""

    members: Sequence[ModuleChange]
    is_rest: bool = False

    def change(self, figure: str) -> int:
        return sum(member.change(figure) for member in self.members)


def _types(module: ModuleChange) -> str:
    return " -> ".join(dict.fromkeys(each.type for each in (module.before, module.after) if each))


def _traits(module: Module) -> dict[str, str]:
    """What can be said of a module, the most telling first."""
    traits = {"kernel": format_shape(module.kernel)} if module.kernel else {}
    for weight in module.weights:
        name = weight.name.rpartition(".")[2]
        traits[name] = format_shape(weight.shape)
        traits[f"{name} is"] = weight.dtype
    return traits


def _detail(module: ModuleChange) -> str:
    """The first thing that differs, besides the type and the figures."""
    before, after = module.before, module.after
    if before is None or after is None or before.type != after.type:
        return ""
    old, new = _traits(before), _traits(after)
    for trait in old | new:
        if old.get(trait) != new.get(trait):
            name = "" if trait.endswith(" is") else f"{trait} "
            return f"{name}{old.get(trait, 'none')} -> {new.get(trait, 'none')}"
    if before.output and after.output:
        if before.output.shape != after.output.shape:
            return (
                f"output {format_shape(before.output.shape)} -> {format_shape(after.output.shape)}"
            )
        if before.output.dtype != after.output.dtype:
            return f"{before.output.dtype} -> {after.output.dtype}"
    return ""


def _grouped(modules: Sequence[ModuleChange], key: Callable[[ModuleChange], Hashable]) -> list[Row]:
    groups: dict[Hashable, list[ModuleChange]] = {}
    for module in modules:
        groups.setdefault((module.status, _types(module), key(module)), []).append(module)
    return [Row(members) for members in groups.values()]


def _folded(comparison: Comparison, room: int) -> list[Row]:
    """The first of three folds that fits: alike modules, alike names, the largest changes."""

    def likeness(module: ModuleChange) -> Hashable:
        place = tuple("#" if part.isdigit() else part for part in module.name.split("."))
        return place, _detail(module), tuple(map(module.change, comparison.figures))

    for key in (likeness, lambda module: stem(module.name)):
        rows = _grouped(comparison.modules, key)
        if len(rows) <= room:
            return rows
    scales = {
        figure: sum(abs(row.change(figure)) for row in rows) or 1 for figure in comparison.figures
    }

    def size(at: int) -> float:
        return max(abs(rows[at].change(figure)) / scale for figure, scale in scales.items())

    largest = set(sorted(range(len(rows)), key=size, reverse=True)[: room - len(STATUSES)])
    shown = []
    for status in STATUSES:
        places = [at for at, row in enumerate(rows) if row.members[0].status == status]
        rest = [rows[at] for at in places if at not in largest]
        shown += [rows[at] for at in places if at in largest]
        shown += [Row([each for row in rest for each in row.members], True)] if rest[1:] else rest
    return shown


def _name(row: Row) -> str:
    """One name for all, with a range wherever their numbers differ."""
    if row.is_rest:
        return f"({len(row.members):,} more)"
    names = [re.split(r"(\d+)", member.name) for member in row.members]
    pieces = (sorted(set(each), key=lambda n: (len(n), n)) for each in zip(*names, strict=False))
    return "".join(map(range_label, pieces)) or "(root)"


def _signed(figure: str, change: int, rounded: bool) -> str:
    return "+" * (change > 0) + format_figure(figure, change, rounded) if change else ZERO


def _percent(total: Change) -> str:
    if not total.change or not total.before:
        return ""
    ratio = total.change / total.before
    return f"{ratio:+,.1%}" if abs(ratio) >= 0.0005 else "<0.1%"


def _totals_table(comparison: Comparison, view: View) -> list[list[str]]:
    table = [["Total", "Before", "After", "Change", "%"]]
    for name, label in _TOTAL_LABELS.items():
        total = comparison.totals[name]
        is_news = any(total) and not (
            name.endswith("_params") and total == comparison.totals["params"]
        )
        if is_news or name == "params":
            sides = ["n/a" if n is None else format_figure(name, n, view.rounded) for n in total]
            change = "" if total.change is None else _signed(name, total.change, view.rounded)
            table.append([label, *sides, change, _percent(total)])
    return table


def _figures_shown(comparison: Comparison, rows: Sequence[Row]) -> list[str]:
    """The usual ones, and any other without which a row would seem not to have changed."""
    shown = [figure for figure in _USUAL_FIGURES if figure in comparison.figures]
    for figure in comparison.figures:
        if any(row.change(figure) and not any(map(row.change, shown)) for row in rows):
            shown.append(figure)
    if any(row.change("trainable_params") not in (0, row.change("params")) for row in rows):
        shown.append("trainable_params")
    return [figure for figure in comparison.figures if figure in shown]


def _modules_table(comparison: Comparison, view: View, room: int) -> list[list[str]]:
    rows = _folded(comparison, room) if view.fold else [Row([each]) for each in comparison.modules]
    figures = _figures_shown(comparison, rows)
    table = [["", "Module", "Type", "Difference", *(HEADINGS[figure] for figure in figures)]]
    for row in rows:
        first, count = row.members[0], len(row.members)
        kind = "" if row.is_rest else _types(first) + (f" ×{count}" if count > 1 else "")
        details = {_detail(member) for member in row.members}
        detail = details.pop() if len(details) == 1 and not row.is_rest else ""
        changes = [_signed(figure, row.change(figure), view.rounded) for figure in figures]
        table.append([first.status, *map(printable, (_name(row), kind, detail)), *changes])
    return table if rows else []


def _without_empty_columns(table: Sequence[Sequence[str]]) -> Iterator[tuple[int, list[str]]]:
    for at, cells in enumerate(zip(*table, strict=True)):
        if any(cells[1:]):
            yield at, list(cells)


def _sides(comparison: Comparison) -> Iterator[tuple[str, str, str]]:
    for word, side in (("Before", comparison.before), ("After", comparison.after)):
        yield word, printable(side.label), ", ".join(facts.setting_phrases(side.measurements))


def _cautions(comparison: Comparison) -> Iterator[str]:
    before, after = comparison.before, comparison.after
    if before.measurements.traced != after.measurements.traced:
        yield "Only one side has an input, so only the weights are compared."
    elif before.call != after.call:
        yield "The inputs or the options differ, which changes figures too."
    for word, side in (("Before", before), ("After", after)):
        if not side.measurements.exact:
            yield f"{word} is not exact. Its own report has notes that say why."


def _count(comparison: Comparison, table: Sequence[Sequence[str]]) -> str:
    if not table:
        return "No module was added, removed or changed."
    counts = ", ".join(f"{len(comparison.having(status)):,} {status}" for status in STATUSES)
    is_folded = any(re.search(r" ×\d+$", row[2]) for row in table)
    return f"Modules: {counts}." + " ×n rows count all n." * is_folded


def _grid(page: Page, columns: list[Column]) -> list[Line]:
    heading, *body = page.grid(columns, page.widths(columns))
    return [[(text, "bold") for text, _ in heading], *body]


def _module_lines(page: Page, table: Sequence[Sequence[str]]) -> list[Line]:
    least = {1: 24 if page.width >= 80 else 14, 2: 18, 3: 28}
    columns = {
        at: Column(cells, at >= _NAMING_COLUMNS, least.get(at), "dim" if at in (2, 3) else "")
        for at, cells in _without_empty_columns(table)
    }
    # Where room is short the difference goes first, then the type, then the last figures.
    for at in (3, 2, *range(len(table[0]) - 1, _NAMING_COLUMNS, -1)):
        if total_width(page.widths(list(columns.values()))) > page.width:
            columns.pop(at, None)
    lines = _grid(page, list(columns.values()))
    for line, row in zip(lines[1:], table[1:], strict=True):
        line[0] = (line[0][0], _STYLES[row[0]])
    return lines


def text_lines(comparison: Comparison, view: View, encoding: str | None = None) -> list[Line]:
    page = Page(view.width or (SCREEN_WIDTH if view.rounded and view.fold else None), encoding)
    lines: list[Line] = []
    for word, label, setting in _sides(comparison):
        wrapped = page.wrapped([f"{label}  ", *setting.split()], _LABEL_WIDTH, most=2)
        for lead, line in zip((word, ""), wrapped, strict=False):
            lines.append([(lead.ljust(_LABEL_WIDTH), "bold"), (line, "")])
    for caution in _cautions(comparison):
        lines += [[(line, "bold yellow")] for line in page.wrapped(caution.split(), 0, most=2)]
    totals = [
        Column(cells, right=at > 0, least=None if at else 6)
        for at, cells in _without_empty_columns(_totals_table(comparison, view))
    ]
    if total_width(page.widths(totals)) > page.width:
        del totals[4:]
    lines += [[], *_grid(page, totals), []]
    room = min(max(SCREEN_LINES - len(lines) - 3, _LEAST_ROWS), _MOST_ROWS)
    table = _modules_table(comparison, view, room)
    lines += _module_lines(page, table) if table else []
    count = page.wrapped(_count(comparison, table).split(), 0, most=2)
    return lines + [[(line, "dim" if table else "")] for line in count]


def _markdown_table(table: Sequence[Sequence[str]], first_figure: int) -> str:
    columns = [
        [heading, "---:" if at >= first_figure else ":---", *map(markdown_text, cells)]
        for at, (heading, *cells) in _without_empty_columns(table)
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))


def as_markdown(comparison: Comparison, view: View) -> str:
    table = _modules_table(comparison, view, _MOST_ROWS)
    blocks = [
        "\n".join(
            f"- **{word}**: {markdown_text(label)} ({markdown_text(setting)})"
            for word, label, setting in _sides(comparison)
        ),
        *_cautions(comparison),
        _markdown_table(_totals_table(comparison, view), 1),
        _markdown_table(table, _NAMING_COLUMNS),
        _count(comparison, table),
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


FORMATS: dict[str, Callable[[Comparison, View], str]] = {
    "txt": lambda comparison, view: plain(text_lines(comparison, view, "utf-8")) + "\n",
    "md": as_markdown,
    "json": lambda comparison, _: json.dumps(comparison.to_data(), indent=1) + "\n",
}


def suffix_of(path: str | os.PathLike[str]) -> str:
    """The key of `FORMATS` that a path ends in."""
    suffix = as_path(path).suffix[1:].lower()
    if suffix not in FORMATS:
        raise FxsumError(
            f"A diff cannot be saved as {os.fspath(path)!r}. End the path with .txt, .md or .json."
        )
    return suffix
