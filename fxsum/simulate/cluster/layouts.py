"""`Layout`: a model's parts laid out over a plan's devices, and the report of one of those."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any

from fxsum.dag.events import Events
from fxsum.dag.graph import with_attributes
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Chunk, Peak, Stage, Weight
from fxsum.plans.frameworks import FRAMEWORKS
from fxsum.plans.plan import Plan
from fxsum.simulate.cluster.cuts import chunks_of
from fxsum.simulate.cluster.holding import stage_events
from fxsum.simulate.cluster.parts import Part
from fxsum.simulate.cluster.schedules import Schedule
from fxsum.simulate.cluster.sharding import Load, Sharding, total_of
from fxsum.simulate.cluster.timing import Timer
from fxsum.simulate.memory import memory_needed
from fxsum.simulate.segments import changes_by_span

_MOST_EVENTS = 200_000  # that a report keeps of a stage; past it, each block has a few
_DEVICES_BYTES = "activation_bytes", "saved_bytes", "moved_bytes"


class Replica:
    """The report of one micro-batch on one replica, from which any layout of it follows.

    `parts` may repeat some of the report's, if that is of a shortened model.
    """

    def __init__(
        self, measurements: Measurements, parts: Sequence[Part], timer: Timer, own_dtype: str
    ) -> None:
        assert measurements.events is not None
        self.measurements, self.parts, self.timer = measurements, parts, timer
        self.own_dtype = own_dtype  # the model's, before FSDP's mixed precision
        self.state_bytes = measurements.events.state_bytes
        self.constant_bytes = measurements.events.resident_bytes - sum(
            weight.nbytes for weight in measurements.weights
        )
        spans = changes_by_span(measurements.events)
        level = self.update_bytes = 0  # the optimizer's temporaries
        for _, nbytes in chain(*(changes for phase, _, changes in spans if phase == "optimizer")):
            level += nbytes
            self.update_bytes = max(self.update_bytes, level)

    @cached_property
    def overhead_bytes(self) -> int:
        """What CUDA and the allocator add to the traced step, as a guess for any layout of it."""
        return memory_needed(self.measurements) - (self.measurements.memory_bytes or 0)

    def seconds_of(self, part: Part) -> float:
        return sum(self.timer.passes((part.nodes.start, part.nodes.stop)))


class Layout:
    """Stages are known by their numbers, and all devices of one are alike."""

    def __init__(self, replica: Replica, plan: Plan) -> None:
        self._replica, self._plan, self._schedule = replica, plan, Schedule.of(plan.settings)
        self._chunks = chunks_of(replica.parts, plan, replica.seconds_of)
        whole = replica.measurements
        self._sharding = Sharding(whole, plan, replica.own_dtype)
        alone = Sharding(whole, replace(plan.for_one_replica(), framework=FRAMEWORKS["torch"]), "")
        self._traced = total_of(map(alone.load_of_weight, range(len(whole.weights))))
        self._peaks: dict[int, int] = {}
        self._loads: dict[int, Load] = {}

    def _parts(self, stage: int) -> list[Part]:
        return list(chain(*self._chunks[stage :: self._schedule.stages]))

    def _borrowed(self, stage: int) -> set[int]:
        """Return the weights that a stage needs its own copy of, as a tied head does."""
        parts = self._parts(stage)
        borrowed = {place for part in parts for place in part.borrowed}
        return borrowed.difference(*(part.weights for part in parts)) if borrowed else borrowed

    def load(self, stage: int) -> Load:
        if stage not in self._loads:
            borrowed = map(self._sharding.load_of_weight, self._borrowed(stage))
            own = map(self._sharding.load_of, self._parts(stage))
            self._loads[stage] = total_of([*own, *borrowed])
        return self._loads[stage]

    def _update_share(self, load: Load) -> float:
        return load.stepped / (self._traced.stepped or 1)

    def _state_bytes(self, load: Load) -> int:
        share = self._update_share(load)
        if self._plan.optimizer == "adamw8bit":  # whose state does not follow the weights' dtype
            share = load.stepped_elements / (self._traced.stepped_elements or 1)
        state = round(self._replica.state_bytes * share)
        return state + (load.masters if self._plan.optimizer else 0)

    def fixed_bytes(self, stage: int) -> int:
        load = self.load(stage)
        return load.stored + load.gradients + self._state_bytes(load)

    def events(self, stage: int, is_coarse: bool = True) -> Events:
        """Play a stage's step. With GPipe all micro-batches count, and else the first rounds."""
        schedule = self._schedule if self._schedule.name == "gpipe" else self._schedule.shortened(2)
        each = (len(it) for part in self._parts(stage) for _, it in (*part.forward, *part.backward))
        chunks = self._chunks
        if is_coarse or sum(each) * schedule.batches > _MOST_EVENTS:
            chunks = [[part.coarse for part in chunk] for chunk in chunks]
        load = self.load(stage)
        temporaries = round(self._replica.update_bytes * self._update_share(load))
        held = load.stored + self._replica.constant_bytes, self._state_bytes(load), temporaries
        return stage_events(chunks, schedule.actions(stage), self._sharding, self._plan, held)

    def peak_bytes(self, stage: int) -> int:
        if stage not in self._peaks:
            self._peaks[stage] = self.events(stage).peak_bytes
        return self._peaks[stage]

    def stages(self, peaks: Sequence[int]) -> list[Stage]:
        found = []
        for number, peak in enumerate(peaks):
            parts, load = self._parts(number), self.load(number)
            chunks = tuple(
                Chunk(_spans_of(chunk), chunk[-1].sent_bytes)
                for chunk in self._chunks[number :: len(peaks)]
            )
            sizes = sum(bool(part.block) for part in parts), load.stored, peak
            traffic = self._sharding.traffic_of(parts)
            found.append(Stage(chunks, *sizes, self._update_share(load), *traffic))
        return found

    def seconds(self) -> float:
        stages = self.stages([0] * self._schedule.stages)
        return self._replica.timer.step(stages, self._plan.settings).seconds

    def _weights_of(self, stage: int) -> list[Weight]:
        """Return the model's weights with the bytes that a stage's device stores of each."""
        own = {place for part in self._parts(stage) for place in part.weights} | self._borrowed(
            stage
        )
        found = []
        for place, weight in enumerate(self._replica.measurements.weights):
            load = self._sharding.load_of_weight(place)
            dtype = self._sharding.stored_dtype(place)
            found.append(weight._replace(nbytes=load.stored if place in own else 0, dtype=dtype))
        return found

    def measurements(self) -> Measurements:
        """Return the report of a device of the stage that peaks highest."""
        whole, count = self._replica.measurements, self._schedule.stages
        top = max(range(count), key=self.peak_bytes)
        events, weights = self.events(top, is_coarse=False), self._weights_of(top)
        profile = events.profile(lambda node: whole.nodes[node]["module"])
        peak = max(profile, key=attrgetter("total"))
        peaks = [min(self.peak_bytes(stage), peak.total) for stage in range(count)]
        peaks[top] = peak.total
        param_bytes = sum(weight.nbytes for weight in weights if not weight.is_buffer)
        assert whole.step is not None
        step = replace(
            whole.step,
            param_bytes=param_bytes,
            grad_bytes=self.load(top).gradients,
            optimizer_bytes=events.state_bytes,
            peak_bytes=peak.total,
            peak=peak,
        )
        high = max((it for it in profile if it.phase == "forward"), key=attrgetter("activations"))
        buffers = events.resident_bytes - param_bytes
        return replace(
            whole,
            settings=self._plan.settings,
            graph=with_attributes(whole.graph, _node_bytes(whole, weights, self._parts(top))),
            weights=tuple(weights),
            peak=Peak(high.module, high.weights - buffers, buffers, 0, high.activations, 0),
            step=step,
            profile=profile,
            events=events,
            stages=tuple(self.stages(peaks)),
        )


def _spans_of(parts: Sequence[Part]) -> tuple[int, ...]:
    """Return the starts and stops of some parts' operations, with neighbours joined."""
    spans: list[int] = []
    for part in parts:
        if spans and spans[-1] == part.nodes.start:
            spans[-1] = part.nodes.stop
        else:
            spans += part.nodes.start, part.nodes.stop
    return tuple(spans)


def _node_bytes(
    whole: Measurements, weights: Sequence[Weight], parts: Sequence[Part]
) -> list[dict[str, Any]]:
    """Return each node's bytes on a device that has some weights, and runs some parts."""
    left, own = Counter[str](), {node for part in parts for node in part.nodes}
    for weight in weights:
        left[weight.module] += 0 if weight.is_buffer else weight.nbytes
    traced = Counter[str]()
    for node in whole.nodes:
        traced[node["module"]] += node["param_bytes"]
    changes = []
    for number, node in enumerate(whole.nodes):
        change = {} if number in own else dict.fromkeys(_DEVICES_BYTES, 0)
        if before := node["param_bytes"]:
            module = node["module"]
            change["param_bytes"] = left[module] * before // traced[module]
            left[module] -= change["param_bytes"]
            traced[module] -= before
        changes.append(change)
    return changes
