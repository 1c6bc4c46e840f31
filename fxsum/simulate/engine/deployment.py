"""`Deployment`: a decoder on a layout of GPUs, and how it fares under a load."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial

from fxsum.simulate.engine.clock import OVERHEADS, Clock, Overheads
from fxsum.simulate.engine.decoder import Decoder
from fxsum.simulate.engine.layout import Layout, stages_of
from fxsum.simulate.engine.pool import Pool
from fxsum.simulate.engine.scheduler import Latency, played
from fxsum.simulate.engine.settings import Settings
from fxsum.simulate.engine.steps import Steps


@dataclass(frozen=True, slots=True)
class Load:
    """The means with so many clients, each of which sends its next request at once.

    `bound` is "pool" or "max sequences" if requests queue. Otherwise it is what takes most of the
    time: reading the "weights" or the "cache", "compute", "prefill", "links" or "launches".
    """

    concurrency: int
    ttft_seconds: float
    tpot_seconds: float
    tokens_per_second: float  # new ones, of all GPUs
    cost_per_million_tokens: float | None  # of new ones; None without a price
    bound: str


class Deployment:
    def __init__(self, decoder: Decoder, layout: Layout, settings: Settings) -> None:
        self.decoder, self.layout, self.settings = decoder, layout, settings
        self._stages = stages_of(decoder, layout)
        self._pools = [Pool(decoder, stage, layout, settings) for stage in self._stages]
        # A request has pages in every stage, so the fullest one sets the limit.
        self.pool = min(self._pools, key=lambda pool: (pool.max_concurrency, -pool.taken_bytes))
        self._latencies: dict[tuple[int, Overheads], Latency] = {}

    @property
    def fits(self) -> bool:
        return self.pool.max_concurrency >= 1

    @cached_property
    def _clock(self) -> Clock:
        steps = Steps(self.decoder, self._stages, self.layout, self.settings)
        return Clock(steps, self.settings, self.layout.coupled)

    @cached_property
    def room(self) -> int:
        """The requests of mixed ages that one replica's pool holds."""
        return min(pool.most_running for pool in self._pools)

    @property
    def most_running(self) -> int:
        """The requests that all replicas run at once. More have to queue."""
        return self.layout.devices * min(self.room, self.settings.max_sequences)

    def _latency(self, clients: int, overheads: Overheads) -> Latency:
        if (key := (clients, overheads)) not in self._latencies:
            timer, settings = partial(self._clock.seconds, overheads), self.settings
            budget = settings.max_batched_tokens * self.layout.coupled
            self._latencies[key] = played(timer, clients, settings.seq, settings.generate, budget)
        return self._latencies[key]

    def at(self, concurrency: int, overheads: Overheads = OVERHEADS) -> Load:
        """Play the clients that have room. Any others only add to the time in the queue."""
        settings, layout, further = self.settings, self.layout, self.settings.generate - 1
        running = min(concurrency, self.most_running)
        # A pipeline keeps a batch in each stage, and each batch waits for the longest stage.
        engines = layout.devices // layout.coupled
        batches = min(running, engines * layout.pipeline_parallel)
        longest = max(stage.layers for stage in self._stages) / len(self.decoder.layers)
        stretch = max(longest * batches / engines, 1)
        fewer, fuller = divmod(running, batches)
        rate = decoding = 0.0  # requests a second, and the mean number past their first token
        for clients, count in (fewer, batches - fuller), (fewer + 1, fuller):
            if count:
                latency = self._latency(clients, overheads)
                rate += count * clients / (sum(latency) * stretch)
                decoding += count * clients * latency.rest / sum(latency)

        batch, context = max(round(decoding / batches), 1), settings.seq + settings.generate // 2
        shares = self._clock.decoding_shares(overheads, batch, context)
        step = sum(shares.values())
        spent = {name: seconds * further for name, seconds in shares.items()}
        spent["prefill"] = running / rate / stretch - step * further
        bound = max(spent, key=spent.__getitem__)
        if running < concurrency:
            bound = "pool" if self.room < settings.max_sequences else "max sequences"

        # By Little's law, a count of clients over the rate is the time that each spends so.
        ttft = (concurrency - decoding) / rate
        tpot = decoding / rate / further if further else step
        tokens, price = rate * settings.generate, settings.price
        cost = None if price is None else 1e6 * price * layout.gpus / 3600 / tokens
        return Load(concurrency, ttft, tpot, tokens, cost, bound)
