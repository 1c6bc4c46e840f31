"""Prints the error of the model of time on published measurements that were left out of its fit.

Usage: python -m benchmarks.times FOLDER [--write] [--cache DIR]. FOLDER holds the published tables.
Tracing their runs takes 12 minutes, once, and the fits take 2. It needs scipy, timm and peft.
"""

import argparse
import json
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import MISSING, fields
from pathlib import Path
from typing import NamedTuple

import numpy

from benchmarks import allocator
from benchmarks.published_kernels import kernels_in
from benchmarks.published_runs import Run, runs_in
from benchmarks.time_fit import STAGES, Fit, Predictor, fit_to
from fxsum.hardware.gpus import EFFICIENCIES
from fxsum.simulate.kernels.constants import FITTED

FOLDS = 3
OF_SPEED = ("mistral", "mpt", "generation")  # these tables give tokens a second


class Measure(NamedTuple):
    """A row of the printed table."""

    title: str
    table: str
    has: Callable[[dict], bool] = lambda row: True
    target: str = ""


def timm_on(gpu: str, mode: str, execution: str) -> Callable[[dict], bool]:
    return lambda row: (row["gpu"], row["mode"], row["execution"]) == (gpu, mode, execution)


MEASURES = [
    Measure("one bfloat16 product", "product", target="7%"),
    Measure("one attention kernel", "attention", target="15%"),
    Measure("Mistral 7B under Trainer, A100", "mistral", target="8%"),
    Measure("MPT under FSDP, A100", "mpt", lambda row: row["gpu"] != "h100", "12%"),
    Measure("MPT under FSDP, H100", "mpt", lambda row: row["gpu"] == "h100", "25%"),
    Measure("timm, RTX 4090", "timm", timm_on("rtx4090", "eval", "eager"), "8%, 25%"),
    Measure("timm, RTX 4090, compiled", "timm", timm_on("rtx4090", "eval", "compiled")),
    Measure("timm, RTX 3090", "timm", timm_on("rtx3090", "eval", "eager")),
    Measure("timm, RTX 3090, training", "timm", timm_on("rtx3090", "train", "eager")),
    Measure("one FP8 or FP4 product", "quantised product"),
    Measure("attention over an FP8 cache", "fp8 attention"),
    Measure("one layer of experts", "experts"),
    Measure("one collective", "collective"),
    Measure("the same on an EFA cluster", "network"),
    Measure("Transformers in float32", "transformers"),
    Measure("Qwen under vLLM", "generation", lambda row: row["engine"] == "vllm"),
    Measure("Qwen under generate", "generation", lambda row: row["engine"] != "vllm"),
]


def errors_of(runs: list[Run], fit: Fit) -> list[tuple[Run, float]]:
    ratios = Predictor(runs).ratios(fit)
    return [
        (run, (1 / ratio if run.table in OF_SPEED else ratio) - 1)
        for run, ratio in zip(runs, ratios, strict=True)
    ]


def report(title: str, errors: list[tuple[Run, float]]) -> None:
    """Print the errors' sizes, and their signed median as the bias."""
    print(f"\n{title:<34}  rows  median  ninth decile    bias  target")
    for measure in MEASURES:
        own = [
            error for run, error in errors if run.table == measure.table and measure.has(run.row)
        ]
        if own:
            median, ninth = numpy.percentile(numpy.abs(own), [50, 90])
            figures = f"{len(own):6}{median:8.1%}{ninth:14.1%}{numpy.median(own):+8.1%}"
            print(f"{measure.title:<34}{figures}  {measure.target}")


def folds_of(runs: list[Run]) -> list[int]:
    """Deal each table's families out in turn, and timm's many by a hash."""
    families = {
        table: sorted({run.family for run in runs if run.table == table})
        for table in {run.table for run in runs}
    }
    return [
        (
            zlib.crc32(run.family.encode())
            if run.table == "timm"
            else families[run.table].index(run.family)
        )
        % FOLDS
        for run in runs
    ]


def left_out(runs: list[Run], groups: list, wanted: list, stages=STAGES) -> list[tuple[Run, float]]:
    """Predict each wanted group from a fit to all the others."""
    errors = []
    for group in wanted:
        fit = fit_to([run for run, its in zip(runs, groups, strict=True) if its != group], stages)
        errors += errors_of(
            [run for run, its in zip(runs, groups, strict=True) if its == group],
            fit._replace(aside={}),
        )
    return errors


def at_a_bound(fit: Fit) -> list[str]:
    values = vars(fit.constants)
    names = [
        name
        for stage in STAGES
        for name, (_, low, high) in stage.constants.items()
        if not 1.02 * low < values[name] < high / 1.02
    ]
    for gpu, own in fit.efficiencies.items():
        names += [f"{gpu}'s {name}" for name, share in own.items() if share > 1 / 1.02]
    return names


def save(path: Path, values: dict) -> None:
    rounded = json.loads(json.dumps(values), parse_float=lambda text: float(f"{float(text):.3g}"))
    path.write_text(json.dumps(rounded, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "fxsum-runs"))
    parser.add_argument("--write", action="store_true", help="save the fit to all rows")
    given = parser.parse_args()
    kernels = kernels_in(given.folder)
    runs = kernels + runs_in(given.folder, given.cache)

    fit = fit_to(runs)
    if given.write:
        names = [field.name for field in fields(fit.constants) if field.default is MISSING]
        save(FITTED, {name: getattr(fit.constants, name) for name in names})
        save(EFFICIENCIES, dict(sorted(fit.efficiencies.items())))
    print("At a bound:", ", ".join(at_a_bound(fit)) or "none")
    print("Set aside:", ", ".join(f"{name} {value:.3g}" for name, value in fit.aside.items()))
    own_rows = [run for run in runs if run.table in ("network", "mpt")]
    report("Fitted, with what is set aside", errors_of(own_rows, fit))

    report("Families and shapes left out", left_out(runs, folds_of(runs), list(range(FOLDS))))
    gpus = [run.gpu for run in kernels]
    for gpu in "a100", "b200", "h200", "l40s":
        report(f"{gpu} left out", left_out(kernels, gpus, [gpu], STAGES[:-1]))
    report("rtx4090 left out", left_out(runs, [run.gpu for run in runs], ["rtx4090"]))
    allocator.report(given.folder)


if __name__ == "__main__":
    main()
