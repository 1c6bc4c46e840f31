"""`LayerInfo`: one row of the table."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from fxsum.compat._study import count, size
from fxsum.compat.torchinfo.enums import ColumnSettings
from fxsum.dag.records import Weight

BLANK = "--"
_RECURSIVE = "(recursive)"


@dataclass(eq=False, repr=False)
class LayerInfo:
    """A module's call, or a module that was not called itself. Figures include its children's."""

    module: nn.Module
    class_name: str
    var_name: str
    depth: int
    depth_index: int
    parent_info: LayerInfo | None
    is_leaf_layer: bool
    is_recursive: bool  # the module has an earlier row
    kernel_size: int | list[int] | None
    _weights: dict[str, Weight]
    _leftover: list[Weight] = field(default_factory=list)
    _below: list[LayerInfo] = field(default_factory=list)  # one level down
    contains_lazy_param: bool = False
    executed: bool = False
    input_size: list[int] = field(default_factory=list)
    output_size: list[int] = field(default_factory=list)
    output_bytes: int = 0
    macs: int = 0

    @property
    def layer_id(self) -> int:
        return id(self.module)

    @property
    def groups(self) -> int | None:
        groups = getattr(self.module, "groups", None)
        return groups if isinstance(groups, int) else None

    @property
    def children(self) -> list[LayerInfo]:
        """The rows of every level below it, in the table's order."""
        return [row for child in self._below for row in (child, *child.children)]

    @property
    def inner_layers(self) -> dict[str, dict[ColumnSettings, str]]:
        """The lines that `verbose=2` adds below a row. The root lists only its own parameters."""
        names = [name for name in self._weights if self.depth or "." not in name]
        lines = {}
        for name in names:
            weight = self._weights[name]
            shape = list(weight.shape)
            if name == "weight":  # shown with the inputs' dimension first
                shape[:2] = shape[1::-1]
            branch = "└─" if name == names[-1] else "├─"
            lines[name] = {
                ColumnSettings.KERNEL_SIZE: str(shape),
                ColumnSettings.NUM_PARAMS: f"{branch}{weight.numel:,}",
            }
        return lines

    @property
    def num_params(self) -> int:
        return count(self._weights.values())

    @property
    def trainable_params(self) -> int:
        return count(weight for weight in self._weights.values() if weight.trainable)

    @property
    def param_bytes(self) -> int:
        return size(self._weights.values())

    @property
    def trainable(self) -> str:
        """The text of the column "Trainable"."""
        if not self.num_params:
            return BLANK
        is_mixed = 0 < self.trainable_params < self.num_params
        return "Partial" if is_mixed else str(self.trainable_params > 0)

    def leftover_params(self) -> int:
        """The parameters that no row of a module below it shows."""
        return count(self._leftover)

    def leftover_trainable_params(self) -> int:
        return count(weight for weight in self._leftover if weight.trainable)

    def _is_closed(self, reached_max_depth: bool) -> bool:
        """Whether the row also stands for those below it."""
        return reached_max_depth or self.is_leaf_layer

    def _params_shown(self, reached_max_depth: bool) -> int:
        return self.num_params if self._is_closed(reached_max_depth) else self.leftover_params()

    def num_params_to_str(self, reached_max_depth: bool) -> str:
        if self.is_recursive and self.num_params:
            return _RECURSIVE
        if not (params := self._params_shown(reached_max_depth)):
            return BLANK
        is_frozen = self._is_closed(reached_max_depth) and not self.trainable_params
        return f"({params:,})" if is_frozen else f"{params:,}"

    def params_percent(self, total_params: int, reached_max_depth: bool, precision: int = 2) -> str:
        if self.is_recursive:
            return _RECURSIVE
        if not (total_params and (params := self._params_shown(reached_max_depth))):
            return BLANK.rjust(7)
        return f"{params / total_params:.{precision}%}".rjust(precision + 5)

    def macs_to_str(self, reached_max_depth: bool) -> str:
        below = () if self._is_closed(reached_max_depth) else self._below
        macs = self.macs - sum(child.macs for child in below)
        return f"{macs:,}" if macs else BLANK

    def get_layer_name(self, show_var_name: bool, show_depth: bool) -> str:
        variable = f" ({self.var_name})" if show_var_name else ""
        position = f": {self.depth}-{self.depth_index}" if show_depth and self.depth else ""
        return self.class_name + variable + position

    def __repr__(self) -> str:
        return f"{self.class_name}: {self.depth}"
