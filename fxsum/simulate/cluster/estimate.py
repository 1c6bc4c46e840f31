"""Adds what several devices change to a report's estimate."""

from __future__ import annotations

from dataclasses import replace

from fxsum.dag.graph import with_attributes
from fxsum.dag.measurements import Measurements
from fxsum.hardware.gpus import Gpu
from fxsum.plans.mesh import Mesh
from fxsum.plans.plan import is_fused
from fxsum.simulate.cluster.timing import StepTime, Timer, traced_causes
from fxsum.simulate.estimate import estimated


def _step_time(measurements: Measurements, gpu: Gpu, fused: bool) -> StepTime:
    """Play the step of a report that has stages."""
    return Timer(measurements, gpu, fused).step(measurements.stages, measurements.settings)


def estimated_on_devices(measurements: Measurements, gpu: Gpu) -> Measurements:
    """Return the measurements with an estimate for as many of a GPU as their layout has."""
    alone, fused = estimated(measurements, gpu), is_fused(measurements.settings)
    estimate = alone.estimate
    assert estimate is not None
    if not estimate.seconds:
        return alone
    if not measurements.stages:
        if Mesh.of(measurements.settings).size == 1:
            return alone
        causes = traced_causes(measurements, gpu, estimate.seconds, fused)
        return replace(alone, estimate=replace(estimate, causes=causes, bubble=0.0))
    step = _step_time(measurements, gpu, fused)
    compiled = step if fused else _step_time(measurements, gpu, fused=True)
    # The nodes have one micro-batch's way through all stages, and a device runs one stage.
    scale = step.seconds / estimate.seconds
    slower = scale * len(measurements.stages)
    estimate = replace(
        estimate,
        seconds=step.seconds,
        compiled_seconds=min(compiled.seconds, step.seconds),
        utilisation=estimate.utilisation and estimate.utilisation / slower,
        mfu=estimate.mfu and estimate.mfu / slower,
        bubble=step.causes.bubble / step.seconds,
        causes=step.causes,
    )
    changes = [{"seconds": node["seconds"] * scale} for node in alone.nodes]
    graph = with_attributes(alone.graph, changes)
    return replace(alone, estimate=estimate, graph=graph, stages=step.stages)
