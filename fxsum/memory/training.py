"""The memory of a training step: what is alive at each moment, by kind."""

from __future__ import annotations

from operator import attrgetter

from fxsum.dag.events import Events
from fxsum.dag.records import StepPeak, Training
from fxsum.memory.events import step_events
from fxsum.plans.mesh import Mesh
from fxsum.plans.plan import Settings
from fxsum.tracing.trace import Step, Trace
from fxsum.what_if.weights import share_of


def step_memory(
    trace: Trace, step: Step, resident: tuple[int, int], settings: Settings
) -> tuple[Training, tuple[StepPeak, ...], Events]:
    """Work out one device's bytes in a training step, their profile over time, and its events."""
    mesh, kept = Mesh.of(settings), []
    gradients = [gradient for own in step.gradients.values() for gradient in own]
    for weight, own in step.gradients.items():
        holders = mesh.holders(weight is not None and weight.is_expert)[0]
        splits = holders.devices if mesh.sharding == "zero2" else 1
        kept += [share_of(gradient.nbytes, gradient.shape, splits) for gradient in own]
    shed = {
        gradient.block: gradient.nbytes - share
        for gradient, share in zip(gradients, kept, strict=True)
        if share < gradient.nbytes
    }
    events = step_events(trace, step, sum(resident), shed)
    profile = events.profile(lambda node: trace.operations[node - len(trace.inputs)].module)
    peak = max(profile, key=attrgetter("total"))
    training = Training(
        0, 0, 0, resident[0], sum(kept), step.state_bytes, peak.total, peak, step.loss
    )
    return training, profile, events
