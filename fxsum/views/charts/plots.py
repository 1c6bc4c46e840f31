"""Choosing and saving a chart. This file loads without matplotlib."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING

from fxsum.dag.measurements import SUMMED, Measurements
from fxsum.errors import FxsumError, bad_option, did_you_mean
from fxsum.views.files import suffix_among, write_whole
from fxsum.views.options import PlotOptions, check_column, checked

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fxsum.views.text.serving import Answer

CHARTS = ("memory", "roofline", "pipeline", *SUMMED)
FORMATS = ("pdf", "svg", "png")


def _check_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise FxsumError("A plot needs matplotlib. Install it with: pip install matplotlib")


def options_of(chart: str) -> list[str]:
    """Return the options that a chart takes, after checking that it can be drawn."""
    if chart not in CHARTS:
        hint = did_you_mean(str(chart), CHARTS)
        raise bad_option("plot", chart, "is no chart", f"one of {', '.join(CHARTS)}", hint)
    _check_matplotlib()
    return list(PlotOptions.__annotations__) if chart in SUMMED else []


def format_of(path: str | os.PathLike[str]) -> str:
    """Return the format that a path names, or raise if a chart has no such format."""
    return suffix_among(path, FORMATS, "A plot")


def figure_of(measurements: Measurements, chart: str, options: Mapping[str, object]) -> Figure:
    view = checked(measurements, options, options_of(chart), f"plot({chart!r})")
    from matplotlib import rc_context

    from fxsum.views.charts import layers, memory, pipeline, roofline, style

    with rc_context(style.SETTINGS):
        if chart == "memory":
            return memory.draw(measurements)
        if chart == "roofline":
            return roofline.draw(measurements)
        if chart == "pipeline":
            return pipeline.draw(measurements)
        check_column(measurements, "plot", chart, SUMMED)
        return layers.draw(measurements, chart, view)


def serving_figure(answer: Answer) -> Figure:
    _check_matplotlib()
    from matplotlib import rc_context

    from fxsum.views.charts import serving, style

    with rc_context(style.SETTINGS):
        return serving.draw(answer)


def save(figure: Figure, path: str) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format=format_of(path))
    write_whole(path, picture.getvalue())
