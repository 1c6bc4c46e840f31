"""Fits the model of time in stages: kernels to their own rows first, and whole runs last."""

from collections import defaultdict
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy
from scipy.optimize import least_squares

from benchmarks.published_runs import Run
from fxsum.hardware.gpus import Gpu, gpus_with
from fxsum.simulate.kernels.constants import Constants
from fxsum.simulate.kernels.rates import Rates
from fxsum.simulate.passes import PassTable

SHARE = (0.7, 0.02, 1.0)  # where a constant starts, and its bounds
PULL = 0.1  # towards the start, which settles the constants that the data say little about


class Stage(NamedTuple):
    """What to fit to some tables.

    What is `aside` belongs to one source, such as a slow network or an attention kernel of 2023.
    It is fitted so that no constant has to make up for it, and is not kept.
    """

    weights: dict[str, float]  # its tables, and how much a row of each counts
    constants: dict[str, tuple[float, float, float]]
    shares: dict[str, str]  # the fields of a `Gpu` that it fits, each with the table that shows it
    aside: dict[str, tuple[float, float, float]]


STAGES = [
    Stage(
        {"product": 1.5, "attention": 1},
        {
            "tile_edge": (8, 0.1, 128),
            "ramp_edge": (64, 1, 1024),
            "idle_wave": (0.3, 0.01, 1),
            "product_overlap": (3, 1, 20),
            "product_start_cycles": (6000, 1000, 20000),
            "inner_cycles": (0.5, 0.01, 5),
            "product_bandwidth_efficiency": SHARE,
            "query_edge": (16, 0.1, 128),
            "key_edge": (64, 1, 256),
            "attention_tile_cycles": (2000, 10, 20000),
            "idle_attention_wave": (0.3, 0.01, 2),
            "score_cycles": (0.03, 0.001, 0.5),
            "attention_start_cycles": (20000, 2000, 50000),
        },
        {
            "tensor_efficiency": "product",
            "bandwidth_efficiency": "product",
            "attention_efficiency": "attention",
        },
        {},
    ),
    Stage(
        {"quantised product": 1, "fp8 attention": 0.5},
        {
            "quantised_efficiency": SHARE,
            "rounding_cycles": (0.2, 0.01, 5),
            "fp8_attention_gain": (0.3, 0.01, 1),
        },
        {},
        {},
    ),
    Stage({"experts": 1}, {"expert_edge": (32, 1, 128), "grouped_efficiency": SHARE}, {}, {}),
    Stage(
        {"collective": 1, "network": 2},
        {
            "collective_microseconds": (6, 1, 30),
            "hop_microseconds": (1, 0.1, 10),
            "chunk_microseconds": (5, 0.1, 100),
            "few_peers_loss": (0.4, 0.01, 1),
            "switch_efficiency": SHARE,
            "host_bridge_efficiency": SHARE,
            "direct_microseconds": (5, 1, 20),
            "direct_efficiency": SHARE,
            "network_efficiency": SHARE,
        },
        {"link_efficiency": "collective"},
        {"EFA's microseconds": (20, 1, 1000)},
    ),
    Stage(
        {"timm": 1, "transformers": 3, "generation": 2, "mpt": 2},
        {
            "wide_depthwise_cycles": (0.3, 0.01, 5),
            "dependent_load_cycles": (400, 50, 2000),
            "unaligned_cycles": (0.0003, 1e-06, 0.01),
            "unpack_microseconds": (3, 0.1, 20),
            "channel_edge": (8, 0.1, 64),
            "group_edge": (8, 0.5, 64),
            "weight_gradient_efficiency": SHARE,
            "convolution_bandwidth_efficiency": SHARE,
            "reorder_passes": (1.5, 0.1, 4),
            "pointwise_passes": (0.5, 0.05, 4),
            "pad_passes": (1, 0.05, 4),
            "convolution_overlap": (3, 1, 20),
            "depthwise_cycles": (0.04, 0.004, 1),
            "depthwise_first_cycles": (0.1, 0.004, 1),
            "depthwise_backward_efficiency": SHARE,
            "depthwise_bandwidth_efficiency": SHARE,
            "cache_hits": (0.4, 0.01, 0.8),
            "row_cycles": (100, 1, 3000),
            "window_cycles": (0.1, 0.005, 2),
            "contention": (0.1, 0.005, 1),
            "call_microseconds": (15, 2, 50),
            "token_microseconds": (500, 10, 5000),
            "element_cycles": (0.3, 0.02, 10),
            "backward_row_cycles": (500, 1, 10000),
            "transposed_efficiency": SHARE,
            "cat_efficiency": SHARE,
            "reduction_efficiency": SHARE,
            "softmax_efficiency": SHARE,
            "batch_norm_efficiency": SHARE,
            "batch_norm_backward_efficiency": SHARE,
            "group_norm_efficiency": SHARE,
            "norm_backward_efficiency": SHARE,
            "pooling_backward_efficiency": SHARE,
            "fused_efficiency": SHARE,
        },
        {"float32_efficiency": "transformers", "sustained_clock": "mpt"},
        {"MPT's attention on a100": SHARE, "MPT's attention on h100": SHARE},
    ),
]


SAME_CHIP = {"a100-40gb": "a100"}


class Fit(NamedTuple):
    constants: Constants
    efficiencies: dict[str, dict[str, float]]  # by GPU
    aside: dict[str, float]


def unfitted() -> Fit:
    starts = {name: start for stage in STAGES for name, (start, _, _) in stage.constants.items()}
    usual = {name: SHARE[0] for stage in STAGES for name in stage.shares}
    return Fit(Constants(**starts, **usual), {}, {})


def as_in_the_source(gpu: Gpu, table: str, aside: dict[str, float]) -> Gpu:
    if aside and table == "network":
        return replace(gpu, network_microseconds=aside["EFA's microseconds"])
    if aside and table == "mpt":
        chip = SAME_CHIP.get(gpu.name, gpu.name)
        return replace(gpu, attention_efficiency=aside[f"MPT's attention on {chip}"])
    return gpu


class Predictor:
    """Times many runs at once, with the same code that times one report."""

    def __init__(self, runs: list[Run]) -> None:
        self.measured = numpy.array([run.seconds for run in runs])
        self.tokens = numpy.array([run.served_tokens for run in runs])
        groups = defaultdict(list)
        for at, run in enumerate(runs):
            groups[run.table, run.gpu, run.is_training] += [(at, each) for each in run.passes]
        self.groups = [
            (
                *key,
                PassTable([each for _, each in found]),
                numpy.array([at for at, _ in found]),
                numpy.array([each.repeats for _, each in found], float),
            )
            for key, found in groups.items()
        ]

    def ratios(self, fit: Fit) -> numpy.ndarray:
        """Return each run's estimated time over its measured one."""
        gpus, constants = gpus_with(fit.efficiencies), fit.constants
        seconds = self.tokens * constants.token_microseconds * 1e-6
        for table, name, is_training, passes, owners, repeats in self.groups:
            gpu = as_in_the_source(gpus[name], table, fit.aside)
            kernels = passes.table.times(Rates(gpu, constants, is_training)).total
            each_pass = passes.times(kernels, constants).total
            seconds += numpy.bincount(owners, each_pass * repeats, len(seconds))
        return seconds / self.measured


def with_usual_shares(fit: Fit, names: list[str]) -> Fit:
    """Give a GPU that has no measurements the median of those that have."""
    usual = {}
    for name in names:
        found = [
            own[name] / (own["tensor_efficiency"] if name == "attention_efficiency" else 1)
            for own in fit.efficiencies.values()
            if name in own
        ]
        usual[name] = median(found)
    return fit._replace(constants=replace(fit.constants, **usual))


def fit_stage(stage: Stage, runs: list[Run], earlier: Fit) -> Fit:
    runs = [run for run in runs if run.table in stage.weights]
    predictor, weights = Predictor(runs), numpy.array([stage.weights[run.table] for run in runs])
    shares = sorted(
        {
            (SAME_CHIP.get(run.gpu, run.gpu), name)
            for run in runs
            for name in stage.shares
            if stage.shares[name] == run.table
        }
    )
    start, low, high = numpy.log(
        [*stage.constants.values(), *stage.aside.values(), *[SHARE] * len(shares)]
    ).T

    def fit_at(logs: numpy.ndarray) -> Fit:
        values = iter(numpy.exp(logs).tolist())
        constants = replace(earlier.constants, **dict(zip(stage.constants, values, strict=False)))
        aside = earlier.aside | dict(zip(stage.aside, values, strict=False))
        efficiencies = {gpu: dict(own) for gpu, own in earlier.efficiencies.items()}
        for (gpu, name), value in zip(shares, values, strict=True):
            efficiencies.setdefault(gpu, {})[name] = value
        return with_usual_shares(Fit(constants, efficiencies, aside), list(stage.shares))

    def residuals(logs: numpy.ndarray) -> numpy.ndarray:
        errors = numpy.log(predictor.ratios(fit_at(logs)))
        softened = errors / (1 + (errors / 0.1) ** 2) ** 0.25  # a few runs are far off
        return numpy.concatenate([weights * softened, PULL * (logs - start)])

    return fit_at(least_squares(residuals, start, bounds=(low, high), ftol=2e-3).x)


def fit_to(runs: list[Run], stages: list[Stage] = STAGES) -> Fit:
    fit = unfitted()
    for stage in stages:
        fit = fit_stage(stage, runs, fit)
    return fit
