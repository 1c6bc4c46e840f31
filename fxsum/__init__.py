"""What is in this PyTorch model, what does it cost, and will it fit?"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from fxsum.api import analyze, summary, trace
    from fxsum.costs import Call, Cost, register_cost
    from fxsum.diffs import Diff, diff
    from fxsum.errors import FxsumError, TraceError
    from fxsum.growth import Scaling, scaling
    from fxsum.loaders import build
    from fxsum.results import Report, load
    from fxsum.spec import Spec
    from fxsum.tracing.weightless import empty_weights

__version__ = "0.1.0"

__all__ = [
    "Call",
    "Cost",
    "Diff",
    "FxsumError",
    "Report",
    "Scaling",
    "Spec",
    "TraceError",
    "analyze",
    "build",
    "diff",
    "empty_weights",
    "load",
    "register_cost",
    "scaling",
    "summary",
    "trace",
]

# Imported on first use, so that `fxsum --help` and reading a saved report do not wait for torch.
_HOMES = {
    "Call": "costs",
    "Cost": "costs",
    "Diff": "diffs",
    "FxsumError": "errors",
    "Report": "results",
    "Scaling": "growth",
    "Spec": "spec",
    "TraceError": "errors",
    "analyze": "api",
    "build": "loaders",
    "diff": "diffs",
    "empty_weights": "tracing.weightless",
    "load": "results",
    "register_cost": "costs",
    "scaling": "growth",
    "summary": "api",
    "trace": "api",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fxsum' has no attribute {name!r}")
        from fxsum.process import collector_paused
        from fxsum.undo import run_with

        home = run_with([collector_paused], lambda: _import_module(f"fxsum.{_HOMES[name]}"))
        found = globals()[name] = getattr(home, name)
        return found

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
