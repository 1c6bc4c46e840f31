"""`FormattingOptions`, and the table's text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fxsum.compat.torchinfo.enums import ColumnSettings, RowSettings, Units, Verbosity
from fxsum.compat.torchinfo.layer_info import BLANK, LayerInfo
from fxsum.errors import printable

Cells = Mapping[ColumnSettings, str]

HEADER_TITLES = {
    ColumnSettings.KERNEL_SIZE: "Kernel Shape",
    ColumnSettings.GROUPS: "Groups",
    ColumnSettings.INPUT_SIZE: "Input Shape",
    ColumnSettings.OUTPUT_SIZE: "Output Shape",
    ColumnSettings.NUM_PARAMS: "Param #",
    ColumnSettings.PARAMS_PERCENT: "Param %",
    ColumnSettings.MULT_ADDS: "Mult-Adds",
    ColumnSettings.TRAINABLE: "Trainable",
}
_LEAST_NAME_WIDTH = 40
_INDENT = 5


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


def _cells(row: LayerInfo, is_deepest: bool, total_params: int) -> Cells:
    return {
        ColumnSettings.KERNEL_SIZE: str(row.kernel_size or BLANK),
        ColumnSettings.GROUPS: str(row.groups or BLANK),
        ColumnSettings.INPUT_SIZE: str(row.input_size or BLANK),
        ColumnSettings.OUTPUT_SIZE: str(row.output_size or BLANK),
        ColumnSettings.NUM_PARAMS: row.num_params_to_str(is_deepest),
        ColumnSettings.PARAMS_PERCENT: row.params_percent(total_params, is_deepest),
        ColumnSettings.MULT_ADDS: row.macs_to_str(is_deepest),
        ColumnSettings.TRAINABLE: row.trainable,
    }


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
        return self._line(0, f"Layer (type{variable}{position})", HEADER_TITLES)

    def lines(self, total_params: int) -> Iterator[str]:
        options, hides_repeats = self._options, self._has(RowSettings.HIDE_RECURSIVE_LAYERS)
        for row in self._rows:
            if row.depth > options.max_depth or (row.is_recursive and hides_repeats):
                continue
            cells = _cells(row, row.depth == options.max_depth, total_params)
            yield self._line(row.depth, self._name(row), cells)
            if options.verbose == Verbosity.VERBOSE:
                for name, cells in row.inner_layers.items():
                    yield self._line(row.depth + 1, printable(name), cells)
