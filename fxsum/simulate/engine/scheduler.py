"""Plays continuous batching for clients that each send their next request at once.

As in vLLM's `v1/core/sched/scheduler.py`, a step first gives a token to every sequence that is
decoding, and then fills its budget with chunks of prompts, first come, first served.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from math import ceil
from statistics import fmean
from typing import NamedTuple

# From a step's decoding sequences, their mean context, and its chunks, to its seconds.
StepTimer = Callable[[int, float, Sequence[tuple[int, float]]], float]

_SETTLING_ROUNDS = 2  # of each client's requests, before the one that is measured


class Latency(NamedTuple):
    """The means over requests of the seconds to the first token, and from it to the last."""

    first_token: float
    rest: float


@dataclass(slots=True)
class _Request:
    round: int
    sent: float
    prefilled: int = 0
    first_token: float = 0.0


class _Engine:
    def __init__(
        self, timer: StepTimer, clients: int, seq: int, generate: int, budget: int
    ) -> None:
        self._timer, self._seq, self._further = timer, seq, generate - 1
        self._budget = budget
        self._now = self._scheduled = 0.0
        self._step = self._started = 0
        self._prompts: deque[_Request] = deque()
        # Clients are evenly spread over a request's life, as they are once a server has settled.
        # Each entry has the step after which it is done, and a number that breaks ties.
        self._decoding = [
            (ceil(self._further * (at + 1) / clients), -at, _Request(0, 0.0))
            for at in range(clients)
        ]
        self._decoding.sort(key=lambda entry: entry[:2])
        self._last_steps = sum(entry[0] for entry in self._decoding)
        self.measured: list[Latency] = []
        self._finish()

    def _finish(self) -> None:
        """Take out the requests that are done, and let their clients send the next."""
        while self._decoding and self._decoding[0][0] <= self._step:
            last_step, _, done = heappop(self._decoding)
            self._last_steps -= last_step
            if done.round == _SETTLING_ROUNDS:
                waited, rest = done.first_token - done.sent, self._now - done.first_token
                self.measured.append(Latency(waited, rest))
            self._prompts.append(_Request(done.round + 1, self._now))

    def _chunks(self) -> list[tuple[int, float]]:
        chunks: list[tuple[int, float]] = []
        left = self._budget - len(self._decoding)
        for request in self._prompts:
            if left <= 0 or request.sent > self._scheduled:
                break
            chunks.append((min(self._seq - request.prefilled, left), request.prefilled))
            left -= chunks[-1][0]
        return chunks

    def advance(self) -> None:
        """Run the steps up to the next change of the batch, timed as the middle one."""
        batch = len(self._decoding)
        if not batch:
            self._scheduled = self._now
        chunks = self._chunks()
        context = self._seq + 1 + self._further + self._step - self._last_steps / max(batch, 1)
        steps = self._decoding[0][0] - self._step if batch else self._seq
        if chunks:  # only those of a long prompt repeat, up to its last
            tokens, past = chunks[0][0], self._prompts[0].prefilled
            steps = max(min(steps, (self._seq - past - 1) // tokens), 1)
            chunks[0] = tokens, past + tokens * (steps - 1) / 2
        elif self._prompts:
            steps = 1
        seconds = self._timer(batch, context + (steps - 1) / 2, chunks)
        self._step += steps
        # The next step is scheduled as this one starts, so it misses what comes in meanwhile.
        self._scheduled = self._now + (steps - 1) * seconds
        self._now = self._scheduled + seconds
        for tokens, _ in chunks:
            request = self._prompts[0]
            request.prefilled += tokens * steps
            if request.prefilled == self._seq:
                request.first_token = self._now
                self._started += 1
                self._last_steps += self._step + self._further
                entry = self._step + self._further, self._started, self._prompts.popleft()
                heappush(self._decoding, entry)
        self._finish()


def played(timer: StepTimer, clients: int, seq: int, generate: int, budget: int) -> Latency:
    """Return the settled latency of clients that all have room, with `budget` tokens a step."""
    engine = _Engine(timer, clients, seq, generate, budget)
    while len(engine.measured) < clients:
        engine.advance()
    return Latency(*map(fmean, zip(*engine.measured, strict=True)))
