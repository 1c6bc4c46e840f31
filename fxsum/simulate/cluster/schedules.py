"""The order in which a pipeline's stages take their micro-batches, and when each turn then runs.

The orders are those of `torch.distributed.pipelining`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fxsum.plans.plan import Settings


class Action(NamedTuple):
    is_forward: bool
    chunk: int  # counted through the whole model; its stage is the remainder by the stages
    batch: int


class Turn(NamedTuple):
    action: Action
    start: float
    stop: float


class Schedule(NamedTuple):
    name: str
    stages: int
    chunks: int  # of each stage
    batches: int

    @classmethod
    def of(cls, settings: Settings) -> Schedule:
        names = "schedule", "pipeline_parallel", "virtual_stages", "accumulation"
        return cls(*map(settings.__getitem__, names))

    @property
    def round(self) -> int:
        """The micro-batches that one of a stage's chunks takes before the next has a turn."""
        if self.name != "interleaved":
            return self.stages
        return self.batches // max(self.batches // self.stages, 1)

    def shortened(self, rounds: int) -> Schedule:
        """Return the schedule with no more than some rounds, if those stay as they are."""
        short = self._replace(batches=min(self.batches, rounds * self.round))
        return short if short.round == self.round else self

    def actions(self, stage: int) -> list[Action]:
        """List a stage's actions: some forward passes, then one of each kind in turn."""
        size, later = self.round, self.stages - 1 - stage
        total = self.batches * self.chunks
        warm_up = {
            "gpipe": total,
            "1f1b": later,
            "interleaved": (self.chunks - 1) * size + 2 * later,
        }[self.name]
        forward, backward = [], []
        for step in range(total):
            turn, place = divmod(step, size)
            lap, own = divmod(turn, self.chunks)
            forward.append(Action(True, own * self.stages + stage, lap * size + place))
            own = self.chunks - 1 - own
            backward.append(Action(False, own * self.stages + stage, lap * size + place))
        warm_up = min(warm_up, total)
        steady = (
            action for pair in zip(forward[warm_up:], backward, strict=False) for action in pair
        )
        return [*forward[:warm_up], *steady, *backward[total - warm_up :]]


class Durations(NamedTuple):
    """Seconds for one micro-batch in each chunk of the model, and for a send after each."""

    forward: Sequence[float]
    backward: Sequence[float]
    send: Sequence[float]


def played(schedule: Schedule, durations: Durations) -> list[list[Turn]]:
    """Return each stage's turns. One starts once its stage is free and its input has arrived."""
    orders = [schedule.actions(stage) for stage in range(schedule.stages)]
    turns: list[list[Turn]] = [[] for _ in orders]
    last = len(durations.forward) - 1
    arrives = {Action(True, 0, batch): 0.0 for batch in range(schedule.batches)}
    woken = [0]
    while woken:
        stage = woken.pop()
        order, done = orders[stage], turns[stage]
        while len(done) < len(order) and (action := order[len(done)]) in arrives:
            is_forward, chunk, batch = action
            start = max(arrives.pop(action), done[-1].stop if done else 0.0)
            stop = start + (durations.forward if is_forward else durations.backward)[chunk]
            done.append(Turn(action, start, stop))
            if is_forward and chunk == last:
                arrives[Action(False, chunk, batch)] = stop
            elif is_forward or chunk:
                taker = chunk + 1 if is_forward else chunk - 1
                arrives[Action(is_forward, taker, batch)] = stop + durations.send[min(chunk, taker)]
                woken.append(taker % schedule.stages)
    return turns


def ends_of(schedule: Schedule, durations: Durations) -> list[float]:
    """Return when each stage has finished. Past the first few, every round takes as long."""

    def ends(part: Schedule) -> list[float]:
        return [turns[-1].stop for turns in played(part, durations)]

    early, late = schedule.shortened(2), schedule.shortened(3)
    if schedule in (early, late):
        return ends(schedule)
    more = (schedule.batches - late.batches) / schedule.round
    return [
        end + more * (end - before) for before, end in zip(ends(early), ends(late), strict=True)
    ]
