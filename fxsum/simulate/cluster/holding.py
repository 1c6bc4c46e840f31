"""The events of one device's memory, as it plays its stage's actions."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fxsum.dag.events import NO_NODE, Change, Events, Kind, Span
from fxsum.dag.records import Phase
from fxsum.plans.plan import Plan
from fxsum.simulate.cluster.parts import Changes, Part
from fxsum.simulate.cluster.schedules import Action
from fxsum.simulate.cluster.sharding import Sharding, total_of

_Names = dict[Hashable, int]  # the allocation that stands for each of the trace's, in one batch


class _Memory:
    """Events as they are written."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self.spans: list[Span] = []
        self.kinds: dict[int, Kind] = {}
        self._sizes: list[int] = []

    def new(self, nbytes: int, kind: Kind) -> int:
        allocation = len(self._sizes)
        self._sizes.append(nbytes)
        self.kinds[allocation] = kind
        self.changes.append((allocation, nbytes))
        return allocation

    def free(self, *allocations: int) -> None:
        for allocation in allocations:
            if nbytes := self._sizes[allocation]:
                self._sizes[allocation] = 0
                self.changes.append((allocation, -nbytes))

    def end_span(self, phase: Phase, node: int) -> None:
        self.spans.append((self.spans[-1][1] if self.spans else 0, len(self.changes), phase, node))

    def replay(self, part: Part, place: int, changes: Changes, phase: Phase, names: _Names) -> None:
        """Repeat a part's changes. What another stage has made is not freed here."""
        scope = place if part.is_coarse else None  # each has ids of its own
        for node, own in changes:
            for traced, nbytes in own:
                allocation = names.get((scope, traced))
                if allocation is not None:
                    nbytes = nbytes if part.is_coarse else max(nbytes, -self._sizes[allocation])
                    self._sizes[allocation] += nbytes
                    self.changes.append((allocation, nbytes))
                elif nbytes >= 0:
                    names[scope, traced] = self.new(nbytes, part.kinds[traced])
            self.end_span(phase, node)

    def gradients_among(self, names: _Names) -> list[int]:
        """Take the gradients out of a micro-batch's allocations, and return them."""
        keys = [key for key, allocation in names.items() if self.kinds[allocation] == "gradients"]
        return [names.pop(key) for key in keys]


class _Device:
    """Plays micro-batches through some parts, with the buffers that its sharding needs."""

    def __init__(self, parts: Sequence[Part], sharding: Sharding, plan: Plan, batches: int) -> None:
        self.memory, self._sharding, self._last_batch = _Memory(), sharding, batches - 1
        self._is_fsdp, self._is_zero2 = plan.mesh.shards_weights, plan.mesh.sharding == "zero2"
        self._has_buffer = plan.framework.has_float32_gradients and not self._is_fsdp
        self._gathers = self._is_fsdp and not sharding.stays_gathered
        self._unsent: dict[Hashable, int] = {}  # whole gradients that micro-batches add up
        self._sending: list[int] = []  # the last reduction's buffer
        load = total_of(map(sharding.load_of, parts))
        outer = total_of(sharding.load_of(part) for part in parts if not part.block)
        self._block_bytes = max((sharding.load_of(it).whole for it in parts if it.block), default=0)
        self._gathered: list[int] = []
        if self._is_fsdp:
            gathered = load.whole if sharding.stays_gathered else outer.whole
            self._gathered.append(self.memory.new(gathered, "weights"))
        elif self._has_buffer:
            self.memory.new(load.gradients, "gradients")
        elif plan.mesh.sharding in ("ddp", "zero1"):
            self.memory.new(load.sent, "temporaries")  # the buckets

    def _gather(self, part: Part, copies: int) -> list[int]:
        """Make FSDP's buffers: a block's whole weights, and those in flight beside it."""
        if not self._gathers:
            return []
        sizes = [self._sharding.load_of(part).whole] * copies if part.block else [self._block_bytes]
        return [self.memory.new(nbytes, "weights") for nbytes in sizes]

    def forward(self, parts: Sequence[Part], names: _Names) -> None:
        for place, part in enumerate(parts):
            # A block's weights arrive in one buffer and are copied out, while the last one's lives.
            self.memory.free(*self._gather(part, 3) if part.block else ())
            buffers = self._gather(part, 2) if part.block else []
            self.memory.replay(part, place, part.forward, "forward", names)
            self.memory.free(*buffers)

    def backward(self, parts: Sequence[Part], action: Action, names: _Names) -> None:
        is_first = not action.batch
        keeps_own = self._is_fsdp or (is_first and not (self._has_buffer or self._is_zero2))
        outer = []
        for place, part in reversed(list(enumerate(parts))):
            buffers = self._gather(part, 2)
            changes = part.backward if keeps_own else part.adding
            self.memory.replay(part, place, changes, "backward", names)
            self.memory.free(*buffers[:1] if part.block else buffers)
            gradients = self.memory.gradients_among(names) if keeps_own else []
            if self._is_fsdp and part.block:
                self._reduce((action.chunk, place), part, gradients, action.batch)
            elif self._is_fsdp:
                outer.append(((action.chunk, place), part, gradients, action.batch))
            elif self._is_zero2 and is_first and not self._has_buffer:
                self.memory.new(self._sharding.load_of(part).gradients, "gradients")
            self.memory.free(*buffers)
        for unit in outer:
            self._reduce(*unit, joins=unit is not outer[0])
        self.memory.free(*self._sending, *names.values())

    def _reduce(
        self, key: Hashable, part: Part, gradients: list[int], batch: int, joins: bool = False
    ) -> None:
        """Swap a part's whole gradients for the device's shards, or add them to earlier ones."""
        load, memory = self._sharding.load_of(part), self.memory
        is_once = self._sharding.reduces_once and self._last_batch > 0
        if is_once and not batch:
            self._unsent[key] = memory.new(load.sent, "gradients")
        if is_once:
            memory.free(*gradients)
        if not is_once or batch == self._last_batch:
            if not joins:
                memory.free(*self._sending)
            self._sending.append(memory.new(load.sent, "temporaries"))
            memory.free(*gradients, *([self._unsent.pop(key)] if is_once else ()))
            if is_once or not batch:
                memory.new(load.gradients, "gradients")
            self._sending = self._sending[-2:]
        memory.end_span("backward", part.nodes.start)

    def update(self, temporary_bytes: int) -> None:
        self.memory.free(*self._gathered)
        self.memory.end_span("backward", NO_NODE)
        self.memory.free(self.memory.new(temporary_bytes, "temporaries"))
        self.memory.end_span("optimizer", NO_NODE)


def stage_events(
    chunks: Sequence[Sequence[Part]],
    actions: Sequence[Action],
    sharding: Sharding,
    plan: Plan,
    held: tuple[int, int, int],
) -> Events:
    """Play a stage's actions on the model's chunks.

    `held` has the bytes of its weights, of its optimizer's state, and of that one's temporaries.
    """
    own = dict.fromkeys(action.chunk for action in actions)
    batches = max(action.batch for action in actions) + 1
    device = _Device([part for chunk in own for part in chunks[chunk]], sharding, plan, batches)
    memory, in_flight = device.memory, dict[tuple[int, int], _Names]()
    sent = [chunk[-1].sent_bytes for chunk in chunks[:-1]]
    inputs, gradients = [0, *sent], [*sent, 0]  # that each chunk receives
    if plan.framework.keeps_receive_buffers:
        memory.new(plan.accumulation * sum(inputs[it] + gradients[it] for it in own), "temporaries")
        inputs = gradients = [0] * len(chunks)
    for action in actions:
        is_forward, chunk, batch = action
        if is_forward:
            names = in_flight[chunk, batch] = {"input": memory.new(inputs[chunk], "activations")}
            device.forward(chunks[chunk], names)
        else:
            names = in_flight.pop((chunk, batch))
            names["gradient"] = memory.new(gradients[chunk], "temporaries")
            device.backward(chunks[chunk], action, names)
    device.update(held[2])
    return Events(memory.changes, memory.spans, memory.kinds, *held[:2])
