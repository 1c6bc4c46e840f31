"""What a call does to its tensors, described once and then applied without running it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fxsum import _torch
from fxsum.fake.tensor import Fake, Layout, Ledger, Storage, make_fake

# Values with nothing inside them, which every walk passes over at once.
ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
SEQUENCES = (tuple, list)  # `tuple | list` would make a new object at each test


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

    @property
    def output(self) -> Layout:
        """The first output."""
        return self.outputs[0]

    def argument(self, name: str) -> Any:
        """An argument by its name in the operator's schema, or its default."""
        for position, parameter in enumerate(_torch.schema_of(self.op).arguments):
            if parameter.name == name:
                if position < len(self.args):
                    return self.args[position]
                return self.kwargs.get(name, parameter.default_value)
        raise KeyError(f"{self.name} has no argument {name!r}")


class Output(NamedTuple):
    """One tensor that a call returns."""

    layout: Layout
    operand: int | None = None  # the operand whose storage it shares
    is_operand: bool = False  # that very tensor, as an in-place operation returns it
    sibling: int | None = None  # or the earlier output whose storage it shares
    nbytes: int = 0  # or the size of its new storage
    requires_grad: bool = False


@dataclass(eq=False, slots=True)
class Effect:
    """All that follows from an operator or a torch function, given its operands' layouts."""

    call: Call
    outputs: tuple[Output, ...]
    template: Any  # the result, with the ellipsis in each tensor's place
    reads: tuple[int, ...]  # the operands whose values matter
    writes: tuple[int, ...]
    kernels: tuple[Call, ...]  # the operators that ran under it
    transient: int = 0  # the most bytes that it held at once, its outputs included
    is_random: bool = False


class Step:
    """One link in the trail that leads to a tensor's values. It holds no placeholder."""

    __slots__ = ("drawn", "effect", "is_cut", "known", "reads", "seed", "values")

    def __init__(
        self, effect: Effect | None, reads: list[Contents], values: Sequence[Tensor] | None = None
    ) -> None:
        self.effect, self.reads, self.values = effect, reads, values
        self.known = True  # no weight or input without values lies behind it
        for earlier, _ in reads:
            if not earlier.known:
                self.known = False
        self.drawn = self.is_cut = False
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
        self.drawn = self.is_cut = False
        self.layout, self.fetch, self.original = layout, fetch, original


# A storage's values at one moment: a step, and which of its outputs, then of its writes.
Contents: TypeAlias = tuple[Step, int]


def template_of(result: Any, tensors: list[Any], kind: Any = Tensor) -> Any:
    """The result without its tensors, which go to `tensors`."""
    if isinstance(result, kind):
        tensors.append(result)
        return ...
    if isinstance(result, SEQUENCES):
        return rebuilt(result, [template_of(item, tensors, kind) for item in result])
    return result


def rebuilt(sequence: Any, items: list[Any]) -> Any:
    """A sequence of the same type, named tuples included, with other items."""
    kind = type(sequence)
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def _filled(template: Any, take: Callable[[], Fake]) -> Any:
    if template is ...:
        return take()
    if isinstance(template, SEQUENCES):
        return rebuilt(template, [_filled(item, take) for item in template])
    return template


def apply(
    effect: Effect,
    operands: list[Fake],
    ledger: Ledger,
    node: int,
    values: Sequence[Tensor] | None = None,
) -> tuple[Any, list[Fake], Step]:
    """Make the call's outputs. Returns its result, the tensors in that, and its step."""
    step = Step(effect, [operands[index].fx_storage.contents for index in effect.reads], values)
    if ledger.live + effect.transient > ledger.high:
        ledger.high = ledger.live + effect.transient
    made: list[Fake] = []
    for layout, operand, is_operand, sibling, nbytes, requires_grad in effect.outputs:
        if operand is None:
            if sibling is None:
                storage = Storage(nbytes, (step, len(made)), ledger, node)
            else:
                storage = made[sibling].fx_storage
        elif is_operand:
            made.append(operands[operand])
            if operands[operand].fx_layout is not layout:
                reshape(operands[operand], layout)
            continue
        else:
            storage = operands[operand].fx_storage
        made.append(make_fake(layout, storage, Fake, requires_grad))
    if effect.writes:
        for slot, index in enumerate(effect.writes, len(made)):
            storage = operands[index].fx_storage
            storage.contents, storage.writer = (step, slot), node
    if effect.template is ...:
        return made[0], made, step
    return _filled(effect.template, iter(made).__next__), made, step


def reshape(fake: Fake, layout: Layout) -> None:
    """Give a tensor another layout in place, growing its storage if that needs it."""
    storage = fake.fx_storage
    if layout.span > storage.nbytes:
        storage.move_to(storage.ledger, layout.span)
    fake.fx_layout = layout
    if layout.stored is None:
        _torch.reshape_in_place(fake, layout.shape, layout.strides, layout.offset, storage.nbytes)


def replaced(value: Any, kind: type | tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """Arguments with each instance of `kind` replaced, in the order that operands are numbered."""
    own = type(value)
    if own is tuple or own is list:
        return own(
            [item if type(item) in ATOMS else replaced(item, kind, replace) for item in value]
        )
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, dict):
        return {
            key: item if type(item) in ATOMS else replaced(item, kind, replace)
            for key, item in value.items()
        }
    if isinstance(value, SEQUENCES):
        return rebuilt(value, replaced(list(value), kind, replace))
    if own is slice:
        return slice(*replaced((value.start, value.stop, value.step), kind, replace))
    return value


def substituted(value: Any, kind: type, items: Sequence[Any]) -> Any:
    """Arguments with the instances of `kind` replaced by `items`, in order."""
    remaining = iter(items)
    return replaced(value, kind, lambda _: next(remaining))
