"""The names and flags that the docs show, which later releases may add to and never change.

`python -m tests.test_surface` prints it, for adding new lines to tests/surface.txt.
"""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import fxsum
import fxsum.cli
import fxsum.compat
from fxsum import api, loaders
from fxsum.cli.flags import FLAGS
from fxsum.dag import records
from fxsum.plans import options
from fxsum.simulate.engine.deployment import Load
from fxsum.studies import comparison, formulas, ways
from fxsum.studies.serving.options import ServingOptions
from fxsum.views import options as view_options

RETURNED = [
    comparison.Change,
    formulas.Formula,
    loaders.Built,
    records.Advice,
    records.Causes,
    records.Estimate,
    records.Generation,
    records.Measured,
    records.ModuleTotals,
    records.Note,
    records.Peak,
    records.PeakTensor,
    records.StepPeak,
    records.Totals,
    records.Training,
    ways.Way,
    Load,
]
KEYWORDS = [
    options.AnalysisOptions,
    api.SummaryOptions,
    view_options.TreeOptions,
    view_options.RecordOptions,
    view_options.DiagramOptions,
    view_options.SaveOptions,
    records.Node,
    ServingOptions,
]
MADE_BY_USERS = (fxsum.Spec, fxsum.Cost, fxsum.Gpu)


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=inspect.Parameter.empty) for each in parameters]
    return str(inspect.Signature(bare))


def members(kind):
    fields = (
        [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    for name in sorted({*vars(kind), *fields}):
        member = vars(kind).get(name)
        if not name.startswith("_"):
            yield f"{kind.__name__}.{name}{signature(member) if inspect.isfunction(member) else ''}"


def public_lines():
    for name in fxsum.__all__:
        public = getattr(fxsum, name)
        is_called = not inspect.isclass(public) or public in MADE_BY_USERS
        yield f"fxsum.{name}{signature(public) if is_called else ''}"
        if inspect.isclass(public):
            yield from members(public)
    for kind in RETURNED:
        yield from members(kind)
    for kind in KEYWORDS:
        yield from (f"{kind.__name__}[{name!r}]" for name in sorted(kind.__annotations__))
    yield from (f"column {name}" for name in view_options.COLUMNS)
    yield f"fxsum.cli.main{signature(fxsum.cli.main)}"
    yield from sorted(name for key, flag in FLAGS.items() for name in flag.spellings(key))
    for found in pkgutil.iter_modules(fxsum.compat.__path__, "fxsum.compat."):
        if "._" not in found.name:
            module = importlib.import_module(found.name)
            for name in module.__all__:
                public = getattr(module, name)
                taken = signature(public) if inspect.isfunction(public) else ""
                yield f"{found.name}.{name}{taken}"


def surface():
    """Yield the lines whose last name is in the docs' code. An option's flag goes by its name."""
    root = Path(__file__).parents[1]
    pages = [root / "README.md", *root.glob("docs/**/*.md")]
    code = (re.findall(r"```.*?```|`[^`]*`", page.read_text("utf-8"), re.DOTALL) for page in pages)
    words = re.findall(r"\w[\w-]*", " ".join(map(" ".join, code)))
    shown = {word.replace("-", "_") for word in words}
    for line in public_lines():
        if re.findall(r"\w[\w-]*", line.partition("(")[0])[-1].replace("-", "_") in shown:
            yield line


def test_the_surface_is_as_pinned():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
