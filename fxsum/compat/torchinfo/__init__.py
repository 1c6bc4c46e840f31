"""`summary`, its enums and its result, as torchinfo has them."""

from fxsum.compat.torchinfo.enums import ColumnSettings, Mode, RowSettings, Units, Verbosity
from fxsum.compat.torchinfo.model_statistics import ModelStatistics
from fxsum.compat.torchinfo.torchinfo import summary

__all__ = [
    "ColumnSettings",
    "Mode",
    "ModelStatistics",
    "RowSettings",
    "Units",
    "Verbosity",
    "summary",
]
