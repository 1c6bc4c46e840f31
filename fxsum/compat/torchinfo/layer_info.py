"""`LayerInfo`: one row of the table."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import nn

from fxsum.compat._study import count, size
from fxsum.records import Weight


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
    children: list[LayerInfo] = field(default_factory=list)
    executed: bool = False
    input_size: list[int] = field(default_factory=list)
    output_size: list[int] = field(default_factory=list)
    output_bytes: int = 0
    macs: int = 0

    @property
    def layer_id(self) -> int:
        return id(self.module)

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
            return "--"
        is_mixed = 0 < self.trainable_params < self.num_params
        return "Partial" if is_mixed else str(self.trainable_params > 0)

    def leftover_params(self) -> int:
        """The parameters that no row of a module below it shows."""
        return count(self._leftover)

    def leftover_trainable_params(self) -> int:
        return count(weight for weight in self._leftover if weight.trainable)

    def get_layer_name(self, show_var_name: bool, show_depth: bool) -> str:
        variable = f" ({self.var_name})" if show_var_name else ""
        position = f": {self.depth}-{self.depth_index}" if show_depth and self.depth else ""
        return self.class_name + variable + position

    def __repr__(self) -> str:
        return f"{self.class_name}: {self.depth}"
