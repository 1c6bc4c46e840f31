"""`profile`: a report with the times of a real run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any

import psutil
import torch
from torch.profiler import ProfilerActivity

from fxsum._utils import process
from fxsum._utils.random_state import random_state_kept
from fxsum._utils.undo import run_with, under
from fxsum._utils.units import format_bytes
from fxsum.dag.graph import with_attributes
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Measured
from fxsum.errors import FxsumError, named
from fxsum.hardware.gpus import as_gpu
from fxsum.measure.joining import Place, peak_in, shares_of, times_in
from fxsum.measure.real import has_values, tensors_of
from fxsum.measure.running import RealRun, optimizer_factory
from fxsum.model.inputs import Arguments, arguments_of
from fxsum.model.subject import runnable
from fxsum.pipeline import labelled, report_of
from fxsum.plans.checking import checked
from fxsum.plans.options import AnalysisOptions
from fxsum.plans.plan import Plan
from fxsum.report import Report, measurements_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from fxsum.api import Model

_RUNNABLE = ("mode", "dtype", "autocast", "optimizer", "framework", "loss", "gpu")
_MOST_RUNS, _MOST_PROFILES, _SECONDS = 9, 3, 1.0  # runs are repeated while that time lasts


def profile(
    model: Model,
    /,
    *inputs: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[AnalysisOptions],
) -> Report:
    """As `analyze`, and also run a copy of the model for real, on the device of its weights.

    The report has `measured.seconds` and `measured.peak_bytes`, and each module its
    `measured_seconds`. A shape gets random values. Of the options, it takes `mode`, `dtype`,
    `autocast`, `optimizer`, `framework`, `loss` and `gpu`.

    Raises:
        FxsumError: if the model has no weights, or the run would not fit in the free memory.
    """
    plan, held = checked(options), tensors_of(runnable(model))
    if not all(map(has_values, held)):
        raise FxsumError(
            "profile runs the model, and this one has no weights: it was built on the meta device "
            "or in empty_weights(). Build it with weights, or get an estimate from analyze."
        )
    arguments = arguments_of(inputs, args, kwargs)
    weights = [tensor for tensor in held if isinstance(tensor, torch.nn.Parameter)]
    if len(devices := {str(weight.device) for weight in weights}) > 1:
        raise FxsumError(
            f"profile runs on one device, and weights are on {', '.join(sorted(devices))}."
        )
    placed = weights or held or tensors_of(arguments and (arguments.args, arguments.kwargs))
    return profiled(model, arguments, plan, placed[0].device if placed else torch.device("cpu"))


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return int(psutil.virtual_memory().available)  # which MPS shares


def _refuse_what_ifs(plan: Plan) -> None:
    plain = checked({}).settings
    for name, value in plan.settings.items():
        if name not in _RUNNABLE and value != plain[name]:
            raise FxsumError(
                f"profile runs the model as it is, so it cannot take {named(name, value)}. Change "
                "the model itself, or ask for an estimate.",
                option=name,
            )
    optimizer_factory(plan)


def profiled(model: Any, arguments: Arguments | None, plan: Plan, device: torch.device) -> Report:
    """Trace a call, and run it on a device. A weight that has no values gets random ones."""
    _refuse_what_ifs(plan)
    if arguments is not None and plan.framework.passes_labels:
        arguments = labelled(model, arguments)
    traced = measurements_of(report_of(model, arguments, plan))
    if arguments is None or traced.memory_bytes is None:
        raise FxsumError("profile needs an input. Pass one, such as the shape (1, 3, 224, 224).")
    for note in traced.notes:
        if note.code == "out-of-range":  # on CUDA that would end the process's use of the GPU
            raise FxsumError(f"profile will not run this: {note}")
    if traced.memory_bytes > (free := _free_bytes(device)):
        raise FxsumError(
            f"A real run needs {format_bytes(traced.memory_bytes)}, and {device} has "
            f"{format_bytes(free)} free. Pass a smaller input, or ask for an estimate."
        )
    with torch.random.fork_rng([device] if device.type != "cpu" else [], device_type=_kind(device)):
        try:
            measured = _measured(runnable(model), arguments, plan, traced, device)
        except FxsumError:
            raise
        except Exception as error:
            raise FxsumError(f"The real run failed: {type(error).__name__}: {error}") from error
    return Report(measured, None if plan.gpu is None else as_gpu(plan.gpu))


def _kind(device: torch.device) -> str:
    return "cuda" if device.type == "cpu" else device.type


@under(random_state_kept, process.warnings_ignored, process.compiler_off)
def _measured(
    model: Any, arguments: Arguments, plan: Plan, traced: Measurements, device: torch.device
) -> Measurements:
    run = RealRun(model, arguments, plan, traced, device)
    return run_with([run.warm_up], partial(_timed, run, traced))


def _timed(run: RealRun, traced: Measurements) -> Measurements:
    device = run.device
    durations: list[float] = []
    while len(durations) < _MOST_RUNS and sum(durations) < _SECONDS:
        durations.append(run.seconds(run.arguments()))
    run.mark_modules()
    activities = [ProfilerActivity.CPU]
    if device.type == "cuda":
        activities.append(ProfilerActivity.CUDA)
    profiles: list[Mapping[Place, float]] = []
    for _ in range(min(len(durations), _MOST_PROFILES)):
        given = run.arguments()
        held = run.held_bytes(given)
        with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
            run.seconds(given)
        profiles.append(Counter(times_in(profiler, device)))
        del given
    # Other processes only ever add to a time.
    shares = shares_of(traced, {place: min(it[place] for it in profiles) for place in profiles[0]})
    seconds, total = median(durations), sum(shares) or 1
    changes = [{"measured_seconds": seconds * share / total} for share in shares]
    measured = Measured(str(device), seconds, held + peak_in(profiler, device))
    return replace(traced, graph=with_attributes(traced.graph, changes), measured=measured)
