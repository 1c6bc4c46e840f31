"""Chooses the drawing that a view's style asks for."""

from __future__ import annotations

from fxsum._utils.process import collector_paused
from fxsum._utils.undo import under
from fxsum.dag.measurements import Measurements
from fxsum.views.diagram.drawing import detailed_diagram
from fxsum.views.diagram.engine import Diagram
from fxsum.views.diagram.figure import paper_figure
from fxsum.views.options import View


@under(collector_paused)
def diagram_of(measurements: Measurements, view: View) -> Diagram:
    """Build the Graphviz graph of a report."""
    return (paper_figure if view.style == "paper" else detailed_diagram)(measurements, view)
