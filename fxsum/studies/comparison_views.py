"""A comparison as text or Markdown folded to one screen, or in full as JSON."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from math import prod
from typing import NamedTuple, cast

from fxsum._utils.units import format_shape
from fxsum.errors import printable
from fxsum.studies.comparison import STATUSES, Change, Comparison, Module, ModuleChange
from fxsum.views.files import suffix_among
from fxsum.views.options import View
from fxsum.views.outline import facts
from fxsum.views.outline.cells import HEADINGS, ZERO, format_figure
from fxsum.views.outline.repeats import range_label, stem
from fxsum.views.text.exports import markdown_table, markdown_text
from fxsum.views.text.grid import Column, Line, Page, plain, total_width
from fxsum.views.text.tables import SCREEN_LINES, SCREEN_WIDTH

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
_NAMING_COLUMNS = 3


class ChangeGroup(NamedTuple):
    """Modules with the same status, shown on one row. `is_rest` marks the "(n more)" row."""

    members: Sequence[ModuleChange]
    is_rest: bool = False

    def change(self, figure: str) -> int:
        return sum(member.change(figure) for member in self.members)


def _types(module: ModuleChange) -> str:
    return " -> ".join(dict.fromkeys(side.type for side in (module.before, module.after) if side))


def _pieces(module: ModuleChange) -> list[str]:
    """Split a module's name into text and numbers, with the numbers at odd indices."""
    return re.split(r"(\d+)", module.name)


def _traits(module: Module) -> dict[str, str]:
    """Return a module's kernel size and its weights' shapes and dtypes, in that order."""
    traits = {"kernel": format_shape(module.kernel)} if module.kernel else {}
    for weight in module.weights:
        name = weight.name.rpartition(".")[2]
        traits[name] = format_shape(weight.shape)
        traits[f"{name} is"] = weight.dtype
    return traits


def _detail(module: ModuleChange) -> str:
    """Describe the first difference in a module's kernel, weights or output, or return ""."""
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


def _grouped(
    modules: Sequence[ModuleChange], key: Callable[[ModuleChange], Hashable]
) -> list[ChangeGroup]:
    groups: dict[Hashable, list[ModuleChange]] = {}
    for module in modules:
        groups.setdefault((module.status, _types(module), key(module)), []).append(module)
    return [ChangeGroup(members) for members in groups.values()]


def _folded(comparison: Comparison, room: int) -> list[ChangeGroup]:
    """Group the changed modules into at most `room` rows.

    Ever coarser groupings are tried. If none fits, keep the largest changes and sum the others in
    one row for each status.
    """
    values: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for module in comparison.modules:
        for at, piece in enumerate(_pieces(module)):
            values[stem(module.name)][at].add(piece)

    def likeness(module: ModuleChange) -> Hashable:
        place = tuple("#" if part.isdigit() else part for part in module.name.split("."))
        return place, _detail(module), tuple(map(module.change, comparison.figures))

    def but_for_one_number(module: ModuleChange) -> Hashable:
        seen = values[stem(module.name)]
        varied = max(range(1, len(seen), 2), key=lambda at: len(seen[at]), default=None)
        return tuple(None if at == varied else piece for at, piece in enumerate(_pieces(module)))

    for key in (likeness, but_for_one_number, lambda module: stem(module.name)):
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
        members = [member for row in rest for member in row.members]
        shown += [ChangeGroup(members, is_rest=True)] if rest[1:] else rest
    return shown


def _name(row: ChangeGroup) -> str:
    """Return one name for a row's modules, with a range wherever their numbers differ."""
    if row.is_rest:
        return f"({len(row.members):,} more)"
    names = zip(*map(_pieces, row.members), strict=False)
    pieces = [sorted(set(variants), key=lambda n: (len(n), n)) for variants in names]
    labels = list(map(range_label, pieces))
    if prod(map(len, pieces)) > len(row.members):  # the ranges would include other modules
        for at in [at for at, variants in enumerate(pieces) if variants[1:]][1:]:
            labels[at] = "*"
    return "".join(labels) or "(root)"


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
    old, new = (side.measurements.estimate for side in (comparison.before, comparison.after))
    if old and new and old.gpu == new.gpu and old.seconds and new.seconds:
        times = Change(*cast(tuple[int, int], (old.seconds, new.seconds)))
        sides = [format_figure("seconds", seconds or 0, view.rounded) for seconds in times]
        size = format_figure("seconds", abs(times.change or 0), view.rounded)
        change = ("+" if new.seconds > old.seconds else "-") + size if times.change else ZERO
        table.append([HEADINGS["seconds"], *sides, change, _percent(times)])
    return table


def _figures_shown(comparison: Comparison, rows: Sequence[ChangeGroup]) -> list[str]:
    """Choose the figure columns: the defaults, and any needed to show why a row changed."""
    shown = [figure for figure in _USUAL_FIGURES if figure in comparison.figures]
    for figure in comparison.figures:
        if any(row.change(figure) and not any(map(row.change, shown)) for row in rows):
            shown.append(figure)
    if any(row.change("trainable_params") not in (0, row.change("params")) for row in rows):
        shown.append("trainable_params")
    return [figure for figure in comparison.figures if figure in shown]


def _rows(comparison: Comparison, view: View, room: int) -> list[ChangeGroup]:
    if view.fold:
        return _folded(comparison, room)
    return [ChangeGroup([module]) for module in comparison.modules]


def _description(row: ChangeGroup, figures: Sequence[str], is_brief: bool) -> str:
    if row.is_rest:
        return ""
    kind = _types(row.members[0]) + (f" ×{len(row.members)}" if row.members[1:] else "")
    detail, *others = {_detail(member) for member in row.members}
    if others or not detail:
        return kind
    if is_brief:  # keep the detail only if no figure shows why the row changed
        return kind if any(map(row.change, figures)) else detail
    return f"{kind}: {detail}"


def _modules_table(
    rows: Sequence[ChangeGroup], figures: Sequence[str], view: View, is_brief: bool = False
) -> list[list[str]]:
    table = [["", "Module", "Type", *(HEADINGS[figure] for figure in figures)]]
    for row in rows:
        words = [row.members[0].status, _name(row), _description(row, figures, is_brief)]
        changes = [_signed(figure, row.change(figure), view.rounded) for figure in figures]
        table.append([*map(printable, words), *changes])
    return table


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


def _count(comparison: Comparison, rows: Sequence[ChangeGroup]) -> str:
    if not rows:
        return "No module was added, removed or changed."
    counts = ", ".join(f"{len(comparison.having(status)):,} {status}" for status in STATUSES)
    is_folded = len(rows) < len(comparison.modules)
    return f"Modules: {counts}." + " A row for several has their sums." * is_folded


def _grid(page: Page, columns: list[Column]) -> list[Line]:
    heading, *body = page.grid(columns, page.widths(columns))
    return [[(text, "bold") for text, _ in heading], *body]


def _module_lines(
    page: Page, rows: Sequence[ChangeGroup], figures: list[str], view: View
) -> list[Line]:
    """Lay out the modules' table. To fit, drop details, then FLOPs, types and the last figures."""

    def columns_of(is_brief: bool, *least: int) -> list[Column]:
        status, name, kind, *changes = zip(
            *_modules_table(rows, figures, view, is_brief), strict=True
        )
        return [
            Column(list(status)),
            Column(list(name), least=least[0]),
            Column(list(kind), least=least[1], style="dim"),
            *(Column(list(cells), right=True) for cells in changes),
        ]

    def fits(columns: list[Column]) -> bool:
        return total_width(page.widths(columns)) <= page.width

    columns = columns_of(False, 44, 40)
    if not fits(columns):
        columns = columns_of(True, max(page.width // 3, 12), 12)
    if not fits(columns) and {"macs", "flops"} <= set(figures):
        del columns[_NAMING_COLUMNS + figures.index("flops")]
    while not fits(columns) and len(columns) > _NAMING_COLUMNS:
        del columns[-1 if columns[2].right else 2]
    lines = _grid(page, columns)
    for line, row in zip(lines[1:], rows, strict=True):
        line[0] = (line[0][0], _STYLES[row.members[0].status])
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
    room = min(max(SCREEN_LINES - len(lines) - 4, _LEAST_ROWS), _MOST_ROWS)
    rows = _rows(comparison, view, room)
    lines += _module_lines(page, rows, _figures_shown(comparison, rows), view) if rows else []
    count = page.wrapped(_count(comparison, rows).split(), 0, most=5)
    return lines + [[(line, "dim" if rows else "")] for line in count]


def as_markdown(comparison: Comparison, view: View) -> str:
    rows = _rows(comparison, view, _MOST_ROWS)
    totals = _totals_table(comparison, view)
    modules = _modules_table(rows, _figures_shown(comparison, rows), view)
    blocks = [
        "\n".join(
            f"- **{word}**: {markdown_text(label)} ({markdown_text(setting)})"
            for word, label, setting in _sides(comparison)
        ),
        *_cautions(comparison),
    ]
    for table, first_figure in ((totals, 1), (modules, _NAMING_COLUMNS)):
        if columns := dict(_without_empty_columns(table)):
            headings, *body = zip(*columns.values(), strict=True)
            escaped = [headings, *(list(map(markdown_text, cells)) for cells in body)]
            blocks.append(markdown_table(escaped, [at >= first_figure for at in columns]))
    return "\n\n".join([*blocks, _count(comparison, rows)]) + "\n"


FORMATS: dict[str, Callable[[Comparison, View], str]] = {
    "txt": lambda comparison, view: plain(text_lines(comparison, view, "utf-8")) + "\n",
    "md": as_markdown,
    "json": lambda comparison, _: json.dumps(comparison.to_data(), indent=1) + "\n",
}


def suffix_of(path: str | os.PathLike[str]) -> str:
    """Return a path's suffix as a key of `FORMATS`, or raise if it names no format."""
    return suffix_among(path, FORMATS, "A diff")
