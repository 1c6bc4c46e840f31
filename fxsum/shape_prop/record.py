"""What is known of one fx node. It is the node's `meta["fxsum"]`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import fx

from fxsum._utils.frames import Place
from fxsum.dag.kernels import Family, Kernel
from fxsum.dag.records import TensorInfo
from fxsum.fake.history import Call
from fxsum.fake.storage import Resident
from fxsum.fake.tensor import Fake


class Operand(NamedTuple):
    """A tensor as an operation found it. Inputs and operations are numbered as they came."""

    tensor: TensorInfo
    source: int  # the input or operation that gave it, or -1
    writer: int  # the one that last wrote to its storage, maybe through another view; or -1
    born: int  # the one that made its storage, or -1
    resident: Resident | None  # the weight or constant that it is, or is a view of
    node: fx.Node | None = None  # which tells apart the results of one operation


def operand_of(fake: Fake) -> Operand:
    storage = fake.fx_storage
    fields = (
        fake.fx_layout.info,
        fake.fx_source,
        storage.writer,
        storage.born,
        storage.resident,
        fake.fx_node,
    )
    return tuple.__new__(Operand, fields)  # twice as fast as the constructor


class BackwardStep(NamedTuple):
    """Operators of the backward pass, and the part of the timeline in which they ran."""

    operators: tuple[Call, ...]
    start: int
    stop: int
    is_counted: bool  # summing the loss and adding up gradients are not the model's own work
    is_recomputed: bool = False  # checkpointing runs the forward pass again


@dataclass(slots=True, eq=False, repr=False)
class Record:
    """One node's facts. Tracing sets the first group, and `costs.annotation` the second."""

    # An "item" picks one tensor from an operation's results.
    kind: Literal["input", "operation", "item", "weight", "output"]
    outputs: tuple[TensorInfo, ...] = ()
    activation_bytes: int = 0  # of the new storages among the outputs
    number: int = -1
    function: str = ""  # the torch function's name
    label: str = ""  # the same, as a row shows it
    operands: Sequence[Operand] = ()
    operators: tuple[Call, ...] = ()  # ATen's, which ran under the function
    start: int = 0  # it ran during these events of the timeline
    stop: int = 0
    call: int = -1  # the innermost module call
    place: Place | None = None  # the line of the model's code
    backward: Sequence[BackwardStep] = ()
    saved_bytes: int = 0
    resident: Resident | None = None  # what a "weight" node stands for

    module: str = ""
    family: Family = "other"
    params: int = 0
    trainable_params: int = 0
    param_bytes: int = 0
    macs: int = 0
    flops: int = 0
    backward_macs: int = 0
    backward_flops: int = 0
    kernels: tuple[Kernel, ...] = ()
    backward_kernels: tuple[Kernel, ...] = ()
    counts_its_weight: bool = False  # a "weight" node does, if no operation of its module can
    uncounted: tuple[str, ...] = ()  # the operators that have no cost rule

    def __repr__(self) -> str:
        figures = ("params", "macs", "flops", "activation_bytes")
        return (
            f"Record({self.kind}, {', '.join(f'{name}={getattr(self, name)}' for name in figures)})"
        )

    def __deepcopy__(self, memo: object) -> Record:
        return self  # its operands lead to the whole graph


def record_of(node: fx.Node) -> Record:
    record: Record = node.meta["fxsum"]
    return record
