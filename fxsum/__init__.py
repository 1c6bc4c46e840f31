"""What is in this PyTorch model, what does it cost, will it fit, and how long will it take?"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from fxsum.api import analyze, summary, trace
    from fxsum.costs import Call, Cost, register_cost
    from fxsum.errors import FxsumError, TraceError
    from fxsum.fake.weightless import empty_weights
    from fxsum.hardware.gpus import Gpu
    from fxsum.loaders import build
    from fxsum.measure.profiling import profile
    from fxsum.report import Report, load
    from fxsum.spec import Spec
    from fxsum.studies.diffs import Diff, diff
    from fxsum.studies.fitting import fit
    from fxsum.studies.growth import Scaling, scaling
    from fxsum.studies.model_table import ModelTable, compare
    from fxsum.studies.planning import Layouts, plan
    from fxsum.studies.serving.result import Serving
    from fxsum.studies.serving.study import serving
    from fxsum.studies.ways import Fit

__version__ = "0.3.0"

__all__ = [
    "Call",
    "Cost",
    "Diff",
    "Fit",
    "FxsumError",
    "Gpu",
    "Layouts",
    "ModelTable",
    "Report",
    "Scaling",
    "Serving",
    "Spec",
    "TraceError",
    "analyze",
    "build",
    "compare",
    "diff",
    "empty_weights",
    "fit",
    "load",
    "plan",
    "profile",
    "register_cost",
    "scaling",
    "serving",
    "summary",
    "trace",
]

# Imported on first use, so that `fxsum --help` and reading a saved report do not wait for torch.
_HOMES = {
    "Call": "costs",
    "Cost": "costs",
    "Diff": "studies.diffs",
    "FxsumError": "errors",
    "Fit": "studies.ways",
    "Gpu": "hardware.gpus",
    "Layouts": "studies.planning",
    "ModelTable": "studies.model_table",
    "Report": "report",
    "Scaling": "studies.growth",
    "Serving": "studies.serving.result",
    "Spec": "spec",
    "TraceError": "errors",
    "analyze": "api",
    "build": "loaders",
    "compare": "studies.model_table",
    "diff": "studies.diffs",
    "empty_weights": "fake.weightless",
    "fit": "studies.fitting",
    "load": "report",
    "plan": "studies.planning",
    "profile": "measure.profiling",
    "register_cost": "costs",
    "scaling": "studies.growth",
    "serving": "studies.serving.study",
    "summary": "api",
    "trace": "api",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fxsum' has no attribute {name!r}")
        from fxsum._utils.process import collector_paused
        from fxsum._utils.undo import run_with

        home = run_with([collector_paused], lambda: _import_module(f"fxsum.{_HOMES[name]}"))
        found = globals()[name] = getattr(home, name)
        return found

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
