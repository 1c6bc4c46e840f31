"""What all charts share: the size of a paper's column, the type, and the units of an axis."""

from __future__ import annotations

import io
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fxsum.dag.measurements import Measurements
from fxsum.errors import printable
from fxsum.views.outline import facts

_COLUMN_INCHES = 3.4
SETTINGS: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 8,
    "axes.titlelocation": "left",
    "axes.labelsize": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.labelsize": 6.5,
    "ytick.labelsize": 6.5,
    "legend.fontsize": 6.5,
    "legend.frameon": False,
    "legend.handlelength": 1,
    "legend.handletextpad": 0.4,
    "legend.columnspacing": 1,
    "text.usetex": False,
}


def literal(text: str) -> str:
    """Keep matplotlib from reading a name with dollar signs as a formula."""
    return printable(text).replace("$", r"\$")


class Chart(Figure):
    """A figure that a notebook shows without pyplot, and whose fonts publishers accept."""

    def savefig(self, *args: Any, **options: Any) -> None:
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):  # TrueType, not Type 3
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def titled_chart(title: str, inches: float) -> tuple[Chart, Axes]:
    """Return a figure of the given height, and its axes."""
    figure = Chart(figsize=(_COLUMN_INCHES, inches), dpi=200, layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", fontsize=8, wrap=True)
    return figure, figure.add_subplot()


def new_chart(measurements: Measurements, subject: str, inches: float) -> tuple[Chart, Axes]:
    """Return a figure with a report's name in its title, and its axes."""
    doubt = " (partial)" if facts.is_partial(measurements) else " (not exact)"
    title = f"{literal(measurements.name[:32])}: {subject}" + doubt * (not measurements.exact)
    return titled_chart(title, inches)
