"""What calls do to tensors, and the trail of steps that leads to a storage's values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from fxsum import _torch
from fxsum.fake.layout import Layout
from fxsum.fake.operators import traits_of


@dataclass(eq=False, slots=True)
class Call:
    """One call of an operator, as a cost rule sees it.

    In `args` and `kwargs`, and as `outputs`, a tensor is a description with `shape`, `dtype` and
    `numel`. Other arguments are as the operator got them.
    """

    name: str  # such as "aten::mm"
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Layout, ...]
    _pairs: int | None = None  # see `shape_prop.pairs`

    @property
    def output(self) -> Layout:
        """The first output."""
        return self.outputs[0]

    def argument(self, name: str) -> Any:
        """Return an argument by its name in the operator's schema, or its default."""
        if not isinstance(self.op, _torch.OpOverload):  # a Triton kernel
            return (dict(zip(self.op.arg_names, self.args, strict=False)) | self.kwargs)[name]
        parameters = traits_of(self.op).parameters
        if name not in parameters:
            raise KeyError(f"{self.name} has no argument {name!r}")
        position, parameter = parameters[name]
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, parameter.default_value)


@dataclass(eq=False, slots=True)
class Output:
    """One tensor that a call returns."""

    layout: Layout
    operand: int | None = None  # the operand whose storage it shares
    is_operand: bool = False  # that very tensor, as an in-place operation returns it
    sibling: int | None = None  # or the earlier output whose storage it shares
    nbytes: int = 0  # or the size of its new storage
    requires_grad: bool = False
    made_at: int | None = None  # which of its effect's `changes` makes that storage


@dataclass(eq=False, slots=True)
class Effect:
    """All that follows from an operator or a torch function, given its operands' layouts."""

    call: Call
    outputs: tuple[Output, ...]
    template: Any  # the result, with the ellipsis in each tensor's place
    reads: tuple[int, ...]  # the operands whose values matter
    writes: tuple[int, ...]
    kernels: tuple[Call, ...]  # the operators that ran under it
    # If it has temporaries: its events on a timeline, with blocks counted from its first.
    changes: tuple[tuple[int, int], ...] = ()
    is_random: bool = False
    touches_operands: bool = False  # it writes to one, or returns a view
    is_idle: bool = False  # it only hands an operand back, as dropout does in inference


class Step:
    """One link in the trail that leads to a tensor's values. It holds no fake tensor."""

    __slots__ = ("drawn", "effect", "invented", "is_cut", "known", "reads", "seed", "values")

    def __init__(
        self, effect: Effect | None, reads: list[Contents], values: Sequence[Tensor] | None = None
    ) -> None:
        self.effect, self.reads, self.values = effect, reads, values
        self.known = True  # no weight or input without values lies behind it
        for earlier, _ in reads:
            if not earlier.known:
                self.known = False
        self.drawn = self.is_cut = False
        self.invented = False  # it follows from an integer input whose values nobody stated
        self.seed: int | None = None


class Source(Step):
    """Where a trail starts: a weight, an input or a constant.

    `fetch` makes its values in new memory, and is None if it has none. A source with an `original`
    is instead copied from that tensor of the user's, a part at a time, as each kernel needs it.
    """

    __slots__ = ("fetch", "layout", "original")

    def __init__(
        self, layout: Layout, fetch: Callable[[], Tensor] | None, original: Tensor | None = None
    ) -> None:
        self.effect, self.reads, self.known = None, [], fetch is not None
        self.values = self.seed = None
        self.drawn = self.is_cut = self.invented = False
        self.layout, self.fetch, self.original = layout, fetch, original


# A storage's values at one moment: a step, and which of its outputs, then of its writes.
Contents: TypeAlias = tuple[Step, int]


def pairs_of(call: Call) -> int | None:
    """Return how many pairs of elements or tokens meet in a call whose work follows its values."""
    return call._pairs


def triton_name(kernel: Any) -> str | None:
    """Name a Triton kernel as its cost rule is known, past any autotuner; or return None."""
    if not type(kernel).__module__.startswith("triton."):
        return None
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return f"triton::{kernel.__name__}"
