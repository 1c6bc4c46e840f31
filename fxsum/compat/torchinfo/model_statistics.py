"""`ModelStatistics`: what `summary` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fxsum.compat.torchinfo.enums import Units
from fxsum.compat.torchinfo.formatting import FormattingOptions, Table
from fxsum.compat.torchinfo.layer_info import LayerInfo

_FACTORS = {Units(prefix): 1000**power for power, prefix in enumerate(["", *"KMGT"])}


@dataclass(eq=False, repr=False)
class ModelStatistics:
    """The rows and the totals. It prints as the table. Sizes are in bytes."""

    summary_list: list[LayerInfo]
    input_size: Any
    formatting: FormattingOptions
    total_params: int
    trainable_params: int
    total_mult_adds: int
    total_input: int | None  # None when nothing ran
    total_param_bytes: int
    total_output_bytes: int

    @staticmethod
    def to_megabytes(num: int) -> float:
        """From bytes, at 10⁶ to the MB."""
        return num / _FACTORS[Units.MEGABYTES]

    @staticmethod
    def float_to_megabytes(num: int) -> float:
        """From a count of float32 values."""
        return ModelStatistics.to_megabytes(4 * num)

    @staticmethod
    def to_readable(num: int, units: Units = Units.AUTO) -> tuple[Units, float]:
        """The unit and the number in it. `AUTO` picks the largest that fits, from millions up."""
        if units == Units.AUTO:
            fitting = (unit for unit in (Units.TERABYTES, Units.GIGABYTES) if num >= _FACTORS[unit])
            units = next(fitting, Units.MEGABYTES)
        return units, num / _FACTORS[units]

    @staticmethod
    def format_output_num(num: int, units: Units) -> str:
        """What follows a total's label: the unit in brackets, a colon and the number."""
        unit, value = ModelStatistics.to_readable(num, units)
        label = "" if unit == Units.NONE else f" ({unit.value})"
        return f"{label}: {value:,.{0 if value.is_integer() else 2}f}"

    def __repr__(self) -> str:
        table = Table(self.summary_list, self.formatting)
        counts = {
            "Total params": self.total_params,
            "Trainable params": self.trainable_params,
            "Non-trainable params": self.total_params - self.trainable_params,
        }
        lines = [table.rule, table.heading(), table.rule, *table.lines(self.total_params)]
        lines.append(table.rule)
        lines += [
            label + self.format_output_num(number, self.formatting.params_units)
            for label, number in counts.items()
        ]
        if self.total_input is not None:
            sizes = {
                "Input size": self.total_input,
                "Forward/backward pass size": self.total_output_bytes,
                "Params size": self.total_param_bytes,
            }
            sizes["Estimated Total Size"] = sum(sizes.values())
            macs = self.format_output_num(self.total_mult_adds, self.formatting.macs_units)
            lines += [f"Total mult-adds{macs}", table.rule]
            lines += [f"{name} (MB): {self.to_megabytes(n):.2f}" for name, n in sizes.items()]
        return "\n".join([*lines, table.rule])
