"""Learning what a call does to its tensors, and doing that again without running it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from fxsum import _torch
from fxsum._utils.trees import filled
from fxsum.fake.history import Effect, Output, Step
from fxsum.fake.layout import Layout
from fxsum.fake.storage import Storage, Timeline
from fxsum.fake.tensor import Fake, FakeParameter, make_fake


def outputs_of(
    results: Sequence[Any],
    operands: Sequence[Any],
    storage_of: Callable[[Any], Hashable],
    describe: Callable[[Any], tuple[Layout, int]],
) -> tuple[Output, ...]:
    """Work out which storage each result of a call has: an operand's, a sibling's or a new one.

    The tensors may be real, meta or fake. `describe` gives one's layout and its storage's bytes.
    """
    owners = {storage_of(operand): index for index, operand in enumerate(operands)}
    siblings: dict[Hashable, int] = {}
    outputs = []
    for slot, result in enumerate(results):
        storage, (layout, nbytes), needs_grad = (
            storage_of(result),
            describe(result),
            result.requires_grad,
        )
        if storage in owners:
            index = owners[storage]
            outputs.append(Output(layout, index, result is operands[index], None, 0, needs_grad))
        elif siblings.setdefault(storage, slot) != slot:
            outputs.append(Output(layout, None, False, siblings[storage], 0, needs_grad))
        else:
            outputs.append(Output(layout, None, False, None, nbytes, needs_grad))
    return tuple(outputs)


def apply(
    effect: Effect,
    operands: list[Fake],
    timeline: Timeline,
    node: int,
    values: Sequence[Tensor] | None = None,
) -> tuple[Any, list[Fake], Step]:
    """Make the call's outputs. Returns its result, the tensors in that, and its step."""
    step = Step(effect, [operands[index].fx_storage.contents for index in effect.reads], values)
    if effect.transient:
        block = len(timeline)
        timeline += (block, effect.transient), (block, -effect.transient)
    made: list[Fake] = []
    for layout, operand, is_operand, sibling, nbytes, requires_grad in effect.outputs:
        if operand is None:
            if sibling is None:
                storage = Storage(nbytes, (step, len(made)), timeline, node)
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
    return filled(effect.template, iter(made).__next__), made, step


def reshape(fake: Fake, layout: Layout) -> None:
    """Give a tensor another layout in place, growing its storage if that needs it."""
    storage = fake.fx_storage
    storage.grow_to(layout.span)
    fake.fx_layout = layout
    if layout.stored is None:
        _torch.reshape_in_place(fake, layout.shape, layout.strides, layout.offset, storage.nbytes)


def take_over(tensor: Fake, source: Fake) -> None:
    """Make `tensor` another name for `source`, as `set_` and assigning to `.data` do."""
    if tensor.fx_layout.dtype is not source.fx_layout.dtype:  # as `module.half()` does
        with _torch.no_modes():
            tensor.data = source
    is_whole = source.fx_layout.info.nbytes == source.fx_storage.nbytes
    if is_whole and isinstance(tensor, FakeParameter):
        tensor.fx_storage.hand_over(source.fx_storage)
    tensor.fx_storage = source.fx_storage
    tensor.fx_node, tensor.fx_source = source.fx_node, source.fx_source
    reshape(tensor, source.fx_layout)
