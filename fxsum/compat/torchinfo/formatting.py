"""`FormattingOptions`, and the table's text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fxsum.compat.torchinfo.enums import ColumnSettings, RowSettings, Units, Verbosity
from fxsum.compat.torchinfo.layer_info import LayerInfo
from fxsum.render.cells import printable

Cells = Mapping[ColumnSettings, str]

_HEADINGS = {
    ColumnSettings.KERNEL_SIZE: "Kernel Shape",
    ColumnSettings.INPUT_SIZE: "Input Shape",
    ColumnSettings.OUTPUT_SIZE: "Output Shape",
    ColumnSettings.NUM_PARAMS: "Param #",
    ColumnSettings.PARAMS_PERCENT: "Param %",
    ColumnSettings.MULT_ADDS: "Mult-Adds",
    ColumnSettings.TRAINABLE: "Trainable",
}
_LEAST_NAME_WIDTH = 40
_INDENT = 5
_BLANK = "--"
_RECURSIVE = "(recursive)"


@dataclass
class FormattingOptions:
    """How a result prints. A change shows the next time that it is printed."""

    max_depth: int
    verbose: int
    col_names: tuple[ColumnSettings, ...]
    col_width: int
    row_settings: set[RowSettings]
    params_units: Units = Units.NONE
    macs_units: Units = Units.AUTO


def _cells(row: LayerInfo, is_closed: bool, total_params: int) -> Cells:
    """A row that is closed also stands for those below it."""
    params = row.num_params if is_closed else row.leftover_params()
    macs = row.macs - (0 if is_closed else sum(child.macs for child in row.children))
    number = f"{params:,}" if params else _BLANK
    if params and is_closed and not row.trainable_params:
        number = f"({number})"
    share = f"{params / total_params:.2%}" if params else _BLANK
    return {
        ColumnSettings.KERNEL_SIZE: str(row.kernel_size or _BLANK),
        ColumnSettings.INPUT_SIZE: str(row.input_size or _BLANK),
        ColumnSettings.OUTPUT_SIZE: str(row.output_size or _BLANK),
        ColumnSettings.NUM_PARAMS: _RECURSIVE if row.is_recursive and row.num_params else number,
        ColumnSettings.PARAMS_PERCENT: _RECURSIVE if row.is_recursive else f"{share:>7}",
        ColumnSettings.MULT_ADDS: f"{macs:,}" if macs else _BLANK,
        ColumnSettings.TRAINABLE: row.trainable,
    }


def _weight_cells(row: LayerInfo) -> Iterator[tuple[str, Cells]]:
    """The lines that `verbose=2` adds below a row. The root lists only its own parameters."""
    names = [name for name in row._weights if row.depth or "." not in name]
    for name in names:
        weight = row._weights[name]
        shape = list(weight.shape)
        if name == "weight":  # shown with the inputs' dimension first
            shape[:2] = shape[1::-1]
        branch = "└─" if name == names[-1] else "├─"
        cells = {
            ColumnSettings.KERNEL_SIZE: str(shape),
            ColumnSettings.NUM_PARAMS: f"{branch}{weight.numel:,}",
        }
        yield printable(name), cells


class Table:
    def __init__(self, rows: Sequence[LayerInfo], options: FormattingOptions) -> None:
        self._rows, self._options = rows, options
        longest = max(len(self._name(row)) + _INDENT * row.depth for row in rows)
        self._name_width = max(_LEAST_NAME_WIDTH, (longest // _INDENT + 1) * _INDENT)
        self.rule = "=" * (self._name_width + len(options.col_names) * options.col_width)

    def _has(self, setting: RowSettings) -> bool:
        return setting in self._options.row_settings

    def _name(self, row: LayerInfo) -> str:
        return row.get_layer_name(self._has(RowSettings.VAR_NAMES), self._has(RowSettings.DEPTH))

    def _line(self, depth: int, name: str, cells: Cells) -> str:
        stem, first, later = "|++" if self._has(RowSettings.ASCII_ONLY) else "│├└"
        twig = (later if depth > 1 else first) + (" " if first == "+" else "─")
        label = stem.ljust(_INDENT) * (depth - 1) + twig + name if depth else name
        width = self._options.col_width
        padded = (cells.get(column, "").ljust(width) for column in self._options.col_names)
        return " ".join([label.ljust(self._name_width), *padded]).rstrip()

    def heading(self) -> str:
        variable = " (var_name)" * self._has(RowSettings.VAR_NAMES)
        position = ":depth-idx" * self._has(RowSettings.DEPTH)
        return self._line(0, f"Layer (type{variable}{position})", _HEADINGS)

    def lines(self, total_params: int) -> Iterator[str]:
        options, hides_repeats = self._options, self._has(RowSettings.HIDE_RECURSIVE_LAYERS)
        for row in self._rows:
            if row.depth > options.max_depth or (row.is_recursive and hides_repeats):
                continue
            is_closed = row.depth == options.max_depth or row.is_leaf_layer
            yield self._line(row.depth, self._name(row), _cells(row, is_closed, total_params))
            if options.verbose == Verbosity.VERBOSE:
                yield from (self._line(row.depth + 1, *each) for each in _weight_cells(row))
