"""The search for the fastest layouts of a training step that fit on some GPUs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import isqrt
from typing import Any, NamedTuple

from fxsum.errors import FxsumError, TraceError
from fxsum.hardware.gpus import as_gpu
from fxsum.plans.checking import checked
from fxsum.plans.frameworks import FRAMEWORKS
from fxsum.report import measurements_of
from fxsum.simulate.cluster.layouts import Layout, Replica
from fxsum.studies.trials import Changes, Trials
from fxsum.studies.ways import Way

WAYS = 3
_MOST_CONFIRMATIONS = 8
MOST_GPUS = 2**17
_FEWEST_TOKENS = 4096  # of a sequence on one device; fewer make context parallelism a loss
_MOST_EXPERT_DEVICES = 64
_LEAST_GAIN = 0.99  # a larger micro-batch is tried while the last doubling took no more than this
_RECOMPUTATION = False, "selective", True  # each is slower than the one before
# The options that change what one replica runs, so that each choice of them needs a trace.
_TRACED = "tensor_parallel", "context_parallel", "expert_parallel", "batch", "checkpointing"


class _Forecast(NamedTuple):
    seconds: float
    options: Changes


def _divisors(number: int) -> list[int]:
    low = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*low, *(number // factor for factor in low)})


def _doublings(most: int) -> list[int]:
    return [2**power for power in range(max(most, 1).bit_length())]


def _least_seconds(replica: Replica, options: Changes) -> float:
    """Return a step's time if its stages were equal, and sending took none."""
    stages: int = options["pipeline_parallel"]
    turns: float = options["accumulation"] + (stages - 1) / options["virtual_stages"]
    return turns * sum(map(replica.seconds_of, replica.parts)) / stages


class LayoutSearch:
    """Ranks layouts by arithmetic. `options` hold for all of them, and may fix some axes."""

    def __init__(
        self,
        trials: Trials,
        options: Mapping[str, Any],
        global_batch: int,
        announce: Callable[[str], None],
    ) -> None:
        self.considered = 0
        self._trials, self._options, self._global_batch = trials, options, global_batch
        self._announce, self._gpu = announce, as_gpu(options["gpu"])
        self._replicas: dict[tuple[Any, ...], Replica | None] = {}
        self._found: list[_Forecast] = []
        plain = dict.fromkeys(_TRACED[:3], 1) | {"batch": 1, "devices": 1, "pipeline_parallel": 1}
        unsplit = dict.fromkeys(("sequence_parallel", "tensor_parallel_plan", "sharding"))
        self._model = trials.replica(plain | unsplit)  # whose errors are the user's to see
        self._refusal: FxsumError | None = None

    def _choices(self, option: str, usual: Iterable[Any]) -> list[Any]:
        fixed = self._options.get(option)
        return list(usual) if fixed is None else [fixed]

    def _layouts(self, gpus: int) -> Iterator[Changes]:
        """Yield each way to lay out the devices, with the smallest micro-batch.

        Those that need the fewest stages come first, so that long pipelines need not be played.
        """
        whole, blocks = self._model.measurements, sum(bool(it.block) for it in self._model.parts)
        experts = min((layer.among for layer in whole.experts), default=1)
        framework = FRAMEWORKS[self._options.get("framework") or "torch"]
        may_interleave = self._options.get("schedule") in (None, "interleaved")
        shardings = self._choices("sharding", framework.shardings)
        for tensor, context, expert, stages, chunks, sharding in product(
            self._choices("tensor_parallel", _divisors(self._gpu.gpus_per_machine)[::-1]),
            self._choices("context_parallel", _doublings((whole.tokens or 0) // _FEWEST_TOKENS)),
            self._choices("expert_parallel", _doublings(min(experts, _MOST_EXPERT_DEVICES))),
            self._choices(
                "pipeline_parallel", (it for it in _divisors(gpus) if it <= max(blocks, 1))
            ),
            self._choices("virtual_stages", (1, 2, 4, 8) if may_interleave else (1,)),
            shardings,
        ):
            devices, rest = divmod(gpus, tensor * context * stages)
            if rest or self._global_batch % devices or (gpus // stages) % expert:
                continue
            can_interleave = stages > 1 and stages * chunks <= len(self._model.parts)
            is_twin = devices * context == 1 and sharding != shardings[0]
            is_wanted = devices in self._choices("devices", [devices])
            if (chunks == 1 or can_interleave) and is_wanted and not is_twin:
                yield {
                    "batch": self._choices("batch", [1])[0],
                    "devices": devices,
                    "sharding": sharding,
                    "tensor_parallel": tensor,
                    "context_parallel": context,
                    "expert_parallel": expert,
                    "pipeline_parallel": stages,
                    "virtual_stages": chunks,
                    "checkpointing": self._choices("checkpointing", _RECOMPUTATION)[0],
                }

    def _laid_out(self, options: Changes) -> tuple[Replica, Layout] | None:
        """Lay out a replica, which is traced the first time. Return None if the model refuses."""
        try:
            plan = checked(
                {key: it for key, it in {**self._options, **options}.items() if key != "batch"}
            )
            plan = replace(plan, mesh=replace(plan.mesh, machine=self._gpu.gpus_per_machine))
            key = *map(options.get, _TRACED), plan.autocast_dtype
            if key not in self._replicas:
                self._replicas[key] = None
                self._replicas[key] = self._trials.replica(options)
            replica = self._replicas[key]
            return None if replica is None else (replica, Layout(replica, plan))
        except FxsumError as error:
            if self._refusal is None or isinstance(self._refusal, TraceError):
                self._refusal = error
            return None

    def _slowest_worth_finding(self) -> float:
        seconds = sorted(forecast.seconds for forecast in self._best_of_each_mesh())
        return seconds[_MOST_CONFIRMATIONS - 1] if seconds[_MOST_CONFIRMATIONS:] else float("inf")

    def _best_of_each_mesh(self) -> list[_Forecast]:
        best: dict[tuple[int, ...], _Forecast] = {}
        for forecast in sorted(self._found, key=lambda it: it.seconds):
            axes = (*_TRACED[:3], "pipeline_parallel")
            best.setdefault(tuple(map(forecast.options.__getitem__, axes)), forecast)
        return list(best.values())

    def _try(self, options: Changes, seconds_before: float = float("inf")) -> None:
        """Forecast a layout. Go on with a larger micro-batch if it fits, or else recompute more."""
        each = self._global_batch // options["devices"]
        options = options | {"accumulation": each // options["batch"]}
        if each % options["batch"] or (found := self._laid_out(options)) is None:
            return
        self.considered += 1
        self._announce(f"Considered {self.considered:,} layouts")
        replica, layout = found
        usable = self._gpu.memory_bytes - replica.overhead_bytes
        stages = range(options["pipeline_parallel"])
        fullest = max(stages, key=layout.fixed_bytes)
        if layout.fixed_bytes(fullest) > usable:
            return
        least = _least_seconds(replica, options)
        is_promising = least < self._slowest_worth_finding()
        if all(layout.peak_bytes(stage) <= usable for stage in (0, fullest, stages[-1])):
            if is_promising:  # playing a schedule is slow
                self._found.append(_Forecast(layout.seconds(), options))
            seconds = self._found[-1].seconds if is_promising else least
            larger = [size for size in _divisors(each) if size >= 2 * options["batch"]]
            if larger and seconds < _LEAST_GAIN * seconds_before and "batch" not in self._options:
                self._try(options | {"batch": larger[0]}, seconds)
        elif is_promising and least < seconds_before:
            ladder = self._choices("checkpointing", _RECOMPUTATION)
            for more in ladder[ladder.index(options["checkpointing"]) + 1 :][:1]:
                self._try(options | {"checkpointing": more}, seconds_before)

    def ways(self, gpus: int, most: int = WAYS) -> list[Way]:
        """Return the fastest layouts that fit, each confirmed by a trace of the whole model."""
        self._found, ways = [], list[Way]()
        for options in self._layouts(gpus):
            self._try(options)
        for _, options in self._best_of_each_mesh()[:_MOST_CONFIRMATIONS]:
            try:
                report = self._trials.report(options)
            except FxsumError:
                if options["devices"] == gpus:  # nothing is split, so the others would fail too
                    raise
                continue
            if report.estimate and report.estimate.fits:
                ways.append(Way(options, report))
            if len(ways) == most:
                break
        return sorted(ways, key=lambda way: measurements_of(way.report).totals.seconds)

    def fewest_gpus(self, gpus: int) -> tuple[int, Way] | None:
        """Double a number of GPUs until a layout fits. Raise an error if none can even run."""
        if not self.considered:
            raise self._refusal or FxsumError(
                f"The {gpus:,} GPUs do not divide into a layout with the options that are given, "
                f"and replicas that share {self._global_batch:,} sequences evenly.",
                option="gpus",
            )
        while (gpus := 2 * gpus) <= MOST_GPUS:
            for way in self.ways(gpus, most=1):
                return gpus, way
        return None
