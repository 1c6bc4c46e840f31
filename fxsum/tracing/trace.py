"""`Trace`: all that one run of a model leaves behind. Every figure is a function of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from typing import Literal, NamedTuple

from torch import fx

from fxsum.dag.events import Kind
from fxsum.dag.records import NO_ARGUMENTS, ModuleCall, ModuleInfo, Weight
from fxsum.fake.history import Call
from fxsum.fake.history import Step as Trail
from fxsum.fake.storage import Resident
from fxsum.shape_prop.record import Operand, Record
from fxsum.tracing.dataflow import Access

Finding = Literal[
    "drawn",  # a drawn value steered the run; the detail says what was asked for
    "varies",  # another run, on other draws of Python's or NumPy's, went otherwise
    "own-draws",  # a generator of the model's own was drawn from
    "may-only-print",  # all drawn values went to Python, which may only have printed them
    "missed-views",  # autograd was turned on after a view had been looked up
    "kept",  # a training step left tensors behind, which the next one will find
    "blank-gradients",  # one that stood for an earlier micro-batch's was not added to
    "autocast",  # whether a region of autocast is on had to be guessed; the detail is the guess
    "strays",  # another thread worked on the fake tensors
    "invented",  # the ones in an integer input that has no `fill` were read; see `attempts`
    "guessed-values",  # and other values in their place changed the work
    "numpy",  # tensors left for NumPy, and arrays came back
    "wrapper",  # a weight's own dispatch could not be followed; the detail is its class
    "grew",  # forward gave the model new parameters
    "quantisation",  # the config names a method that fxsum does not know; the detail is its name
    "unsplit",  # much of the model is whole on each device; the detail names it
    "no-peft",  # peft is not there to say which experts it would adapt
    "frozen",  # quantised weights are left out of a training step
    "lazy",
    "offloaded",
    "no-loss",
    "stepped",  # the traced function stepped an optimizer of its own, or left gradients behind
    "out-of-range",
    "label",  # one that is no class of its loss
    "unregistered",
    "built-anew",  # forward made a layer that has parameters; the detail is its class
    "warning",  # of torch's; the detail is its text
    "differentiates",  # forward called `backward` or `grad`
    "arrays",  # an input is a NumPy array
    "addresses",  # `data_ptr()` was called
]


class Observation(NamedTuple):
    """Something that the tracer saw, and that may need a note."""

    finding: Finding
    module: str = ""
    detail: str = ""
    source: str = ""  # the line of the model's own code, for a mistake


class Port(NamedTuple):
    """A tensor that goes into or comes out of the call."""

    path: str
    operand: Operand
    is_repeat: bool = False  # the same tensor came earlier under another path
    guess: int | None = None  # if an input's dtype was guessed, which of the guesses that is
    limit: Mapping[str, int] = NO_ARGUMENTS  # the "window" or "chunk" of a cached output


class Failure(NamedTuple):
    """Where a run failed. `function` and `operands` are there if a torch call did."""

    error: BaseException
    module: str = ""
    function: str = ""
    label: str = ""
    operands: Sequence[Operand] = ()
    in_backward: bool = False


class Gradient(NamedTuple):
    shape: tuple[int, ...]
    nbytes: int
    block: int


class Step(NamedTuple):
    """What a training step has besides its forward pass."""

    loss: str  # in words
    gradients: Mapping[Resident | None, Sequence[Gradient]]  # by their weights
    gradient_blocks: frozenset[int]  # of the timeline, as the next two
    recomputed_blocks: frozenset[int]
    state_blocks: frozenset[int]
    state_bytes: int  # all of the optimizers' state, which is there throughout the step
    updates: Sequence[tuple[int, int]]  # the parts of the timeline in which an optimizer stepped
    update_operators: tuple[Call, ...]
    fused_bytes: tuple[int, int]  # of the weights and of the state that a fused optimizer updates


@dataclass(frozen=True, eq=False)
class Trace:
    """An fx graph with a `Record` on each node, and the tables that those refer to."""

    name: str  # the model's class, or the function's name
    graph: fx.Graph
    modules: Mapping[str, ModuleInfo]
    classes: Mapping[str, type]  # each module's
    calls: Sequence[ModuleCall]  # none if there was no input
    weights: Mapping[Resident, Weight]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    timeline: Sequence[tuple[int, int]]
    callers_blocks: Mapping[int, Literal["inputs", "cache"]]  # those that the call was given
    read_by_python: frozenset[int]  # the operations whose values Python asked for
    observations: Sequence[Observation]
    buffer_kinds: Mapping[int, Kind]  # of the blocks that hold no activations
    settings: Mapping[str, object]  # options that follow from how the user has spread the model
    step: Step | None = None
    failure: Failure | None = None
    dataflow: Sequence[Access] = ()  # kept only for `compiled`
    split: str = ""  # what tensor parallelism has split
    unplanned: Mapping[str, str] = field(default_factory=dict)  # see `Splitter`
    trails: Mapping[fx.Node, Trail] = field(default_factory=dict)  # to each weight node's values
    unsaved_buffers: frozenset[str] = frozenset()  # the names that `state_dict` leaves out

    @cached_property
    def records(self) -> list[Record]:
        return [node.meta["fxsum"] for node in self.graph.nodes]

    @cached_property
    def operations(self) -> list[Record]:
        """The records of the torch calls, as they ran."""
        return [record for record in self.records if record.kind == "operation"]

    @cached_property
    def weight_records(self) -> dict[Resident, Record]:
        """The record of the first node of each weight and constant."""
        return {record.resident: record for record in reversed(self.records) if record.resident}

    def operation(self, number: int) -> Record | None:
        """Return the operation of a number, or None if that is an input's or nobody's."""
        index = number - len(self.inputs)
        return self.operations[index] if 0 <= index < len(self.operations) else None

    @cached_property
    def takings(self) -> list[Sequence[Operand]]:
        """The operands of each operation, and then of each output."""
        taken = [record.operands for record in self.operations]
        return taken + [[port.operand] for port in self.outputs]

    @cached_property
    def users(self) -> dict[Resident, list[int]]:
        """The operations that take each weight and constant; outputs count on from those."""
        users: dict[Resident, list[int]] = {}
        for number, operands in enumerate(self.takings, len(self.inputs)):
            for operand in operands:
                if operand.resident is not None:
                    users.setdefault(operand.resident, []).append(number)
        return users

    @cached_property
    def levels(self) -> list[int]:
        """The bytes of `activity` that are alive before each event, and after the last."""
        return list(accumulate(map(itemgetter(1), self.activity), initial=0))

    @cached_property
    def starts(self) -> list[int]:
        """Where each operation starts on the timeline, with the buffers made just before it."""
        starts = [operation.start for operation in self.operations]
        for number, operation in enumerate(self.operations[1:] if self.buffer_kinds else (), 1):
            gap = self.operations[number - 1].stop
            if any(self.buffer_kinds.get(at) == "weights" for at in range(gap, operation.start)):
                starts[number] = gap
        return starts

    @cached_property
    def activity(self) -> Sequence[tuple[int, int]]:
        """The timeline, with no bytes for gradients, their buffers and the optimizer's state."""
        if self.step is None:
            return self.timeline
        buffers = {
            block for block, kind in self.buffer_kinds.items() if kind not in ("weights", "buffers")
        }
        others = self.step.gradient_blocks | self.step.state_blocks | buffers
        return [(block, 0 if block in others else nbytes) for block, nbytes in self.timeline]

    def saw(self, *findings: Finding) -> bool:
        return any(observation.finding in findings for observation in self.observations)

    def noting(self, finding: Finding) -> Trace:
        return replace(self, observations=(*self.observations, Observation(finding)))
