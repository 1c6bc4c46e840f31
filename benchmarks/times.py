"""Fits the constants of the model of time to published measurements, and reports its error.

Usage: python benchmarks/times.py FOLDER [--write] [--cache DIR]. FOLDER holds timm_times.csv,
transformer_times.csv, qwen_generation.csv and configs/. Tracing them takes 15 minutes, once.
"""

import argparse
import json
import tempfile
import zlib
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import numpy
from published_runs import NEW_TOKENS, Run, runs_in
from scipy.optimize import least_squares

from fxsum.hardware.gpus import GPUS
from fxsum.simulate.kernels.constants import FITTED, Constants
from fxsum.simulate.kernels.timing import Table

# Where a constant starts, and its bounds. Every rate and flow lies between 0 and 1.
SHARE = (0.7, 0.01, 1.0)
OTHERS = {
    "depthwise_rate": (0.1, 0.005, 1),
    "depthwise_first_rate": (0.1, 0.005, 1),
    "tile_edge": (8, 0.5, 64),
    "ramp_edge": (16, 0.5, 256),
    "group_edge": (8, 0.5, 64),
    "attention_edge": (32, 1, 128),
    "wave_tiles": (20, 1, 132),
    "overlap": (3, 1, 20),
    "row_bytes": (500, 1, 10000),
    "cache_hits": (0.4, 0.01, 0.8),
    "kernel_microseconds": (3, 1, 8),
    "packed_microseconds": (3, 0.1, 20),
    "call_microseconds": (15, 2, 50),
    "token_microseconds": (1500, 10, 5000),
    "hop_microseconds": (3, 0.5, 20),
}
NAMES = [field.name for field in fields(Constants)][:-1]
FOLDS = 3
PULL = 0.15  # towards where a constant starts, which settles those that the data say little about
# Rows count alike within a table, and the small tables as much as this many of timm's.
WEIGHTS = {"timm": 1.0, "transformers": 5.0, "generation": 3.0}


class Predictor:
    """Times many runs at once, as `fxsum.simulate.estimate` times one."""

    def __init__(self, runs: list[Run]) -> None:
        self.measured = numpy.array([run.seconds for run in runs])
        passes = [(at, *each) for at, run in enumerate(runs) for each in run.passes]
        self.owners = numpy.array([at for at, _, _ in passes])
        self.repeats = numpy.array([float(times) for _, times, _ in passes])
        self.calls = numpy.array(
            [work.calls * (not runs[at].is_compiled) for at, _, work in passes]
        )
        self.tokens = numpy.array(
            [NEW_TOKENS * (r.table == "generation" and r.is_compiled) for r in runs]
        )
        uses = defaultdict(list)
        for number, (at, _, work) in enumerate(passes):
            kernels = work.fused if runs[at].is_compiled else work.eager
            uses[runs[at].gpu] += [(kernel, number, count) for kernel, count in kernels]
        self.tables = []
        for gpu, found in uses.items():
            numbers = {}
            rows = [(numbers.setdefault(kernel, len(numbers)), *rest) for kernel, *rest in found]
            self.tables.append((Table(list(numbers), GPUS[gpu]), *numpy.array(rows).T))

    def ratios(self, constants: Constants) -> numpy.ndarray:
        """Return each run's estimated time over its measured one."""
        busy = sum(
            numpy.bincount(owner, table.times(constants).total[kernel] * count, len(self.calls))
            for table, kernel, owner, count in self.tables
        )
        seconds = numpy.maximum(busy, self.calls * constants.call_microseconds * 1e-6)
        whole = numpy.bincount(self.owners, seconds * self.repeats)
        return (whole + self.tokens * constants.token_microseconds * 1e-6) / self.measured


def is_fitted_to(run: Run) -> bool:
    """Leave out eager runs with long prompts: their transformers copied keys for each head."""
    return run.table != "generation" or run.is_compiled or int(run.row["prompt"]) == 1


def fit(runs: list[Run]) -> Constants:
    runs = list(filter(is_fitted_to, runs))
    predictor, weights = Predictor(runs), numpy.array([WEIGHTS[run.table] for run in runs])
    gpus = sorted({run.gpu for run in runs if run.table == "transformers"})
    start, low, high = numpy.log([OTHERS.get(name, SHARE) for name in NAMES + gpus]).T

    def constants_of(logs: numpy.ndarray) -> Constants:
        values = numpy.exp(logs).tolist()
        rates = dict(zip(gpus, values[len(NAMES) :], strict=True))
        return Constants(
            *values[: len(NAMES)], rates | {"": float(numpy.median(values[len(NAMES) :]))}
        )

    def residuals(logs: numpy.ndarray) -> numpy.ndarray:
        errors = numpy.log(predictor.ratios(constants_of(logs)))
        softened = errors / (1 + (errors / 0.08) ** 2) ** 0.25  # a few runs are far off
        return numpy.concatenate([weights * softened, PULL * (logs - start)])

    return constants_of(least_squares(residuals, start, bounds=(low, high), ftol=2e-3).x)


def fold_of(run: Run, runs: list[Run]) -> int:
    if run.table == "timm":
        return zlib.crc32(run.family.encode()) % FOLDS
    return (
        sorted({other.family for other in runs if other.table == run.table}).index(run.family)
        % FOLDS
    )


def label_of(run: Run) -> str:
    way = "compiled" if run.is_compiled else "eager"
    if run.table == "timm":
        return f"timm, {run.gpu}, {run.row['mode']}, {way}"
    if run.table == "transformers":
        return f"transformers, {run.row['mode']}"
    engine = f"vLLM, {'one GPU' if run.row['gpus'] == '1' else 'several GPUs'}"
    return engine if run.is_compiled else "generate, " + ("short" if is_fitted_to(run) else "long")


def report(title: str, runs: list[Run], ratios: numpy.ndarray) -> None:
    print(f"\n{title:<36}  runs  median   mean  ninth decile")
    groups = defaultdict(list)
    for run, ratio in zip(runs, ratios, strict=True):
        error = abs((1 / ratio if run.table == "generation" else ratio) - 1)  # of its speed
        groups[label_of(run)].append(error)
        if run.table == "transformers":
            groups["transformers"].append(error)
            groups["transformers, by NeuSight"].append(
                abs(float(run.row["neusight_ms"]) / float(run.row["ms"]) - 1)
            )
    for label, errors in sorted(groups.items()):
        median, ninth = numpy.percentile(errors, [50, 90])
        print(f"{label:<36}{len(errors):6}{median:8.1%}{numpy.mean(errors):7.1%}{ninth:14.1%}")


def left_out(
    runs: list[Run], groups: list[object], wanted: list[object]
) -> tuple[list[Run], numpy.ndarray]:
    """Predict each wanted group from a fit to all the others."""
    found, ratios = [], []
    for group in wanted:
        own = [run for run, its in zip(runs, groups, strict=True) if its == group]
        constants = fit([run for run, its in zip(runs, groups, strict=True) if its != group])
        found += own
        ratios += Predictor(own).ratios(constants).tolist()
    return found, numpy.array(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "fxsum-runs"))
    parser.add_argument("--write", action="store_true", help="save the fit to all runs")
    given = parser.parse_args()
    runs = runs_in(given.folder, given.cache)
    constants = fit(runs)
    if given.write:
        text = json.dumps(vars(constants))
        rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.3g}"))
        FITTED.write_text(json.dumps(rounded, indent=1) + "\n")
    report("Fitted to all", runs, Predictor(runs).ratios(constants))
    folds = [fold_of(run, runs) for run in runs]
    report("Families left out", *left_out(runs, folds, list(range(FOLDS))))
    gpus = [run.gpu for run in runs]
    for gpu in "rtx3090", "h100", "l4":
        report(f"{gpu} left out", *left_out(runs, gpus, [gpu]))


if __name__ == "__main__":
    main()
