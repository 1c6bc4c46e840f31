"""Learning what a call does to its tensors, and doing that again without running it.

Effects are remembered for whole calls where autograd is not involved, and for operators always. A
looked-up view is none to autograd, so views and writes always run once autograd is on. Both memos
are bounded and end with the run; `tests/shape_prop/programs.py` holds them to real runs.
"""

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


def step_of(effect: Effect, operands: list[Fake], values: Sequence[Tensor] | None = None) -> Step:
    """Link a call into the trail of values, before it has written to its operands."""
    reads = []
    for index in effect.reads:
        reads.append(operands[index].fx_storage.contents)
    return Step(effect, reads, values)


def apply(
    effect: Effect, operands: list[Fake], timeline: Timeline, node: int, step: Step | None = None
) -> tuple[Any, list[Fake]]:
    """Make the call's outputs. Returns its result, and the tensors in that."""
    first = len(timeline)
    for block, nbytes in effect.changes:
        timeline.append((first + block, nbytes))
    made: list[Fake] = []
    for output in effect.outputs:
        if output.operand is not None:
            operand = operands[output.operand]
            if output.is_operand:
                made.append(operand)
                if operand.fx_layout is not output.layout:
                    reshape(operand, output.layout)
                continue
            storage = operand.fx_storage
        elif output.sibling is None:
            step = step or step_of(effect, operands)
            made_at = None if output.made_at is None else first + output.made_at
            storage = Storage(output.nbytes, (step, len(made)), timeline, node, made_at)
        else:
            storage = made[output.sibling].fx_storage
        made.append(make_fake(output.layout, storage, Fake, output.requires_grad))
    if effect.writes:
        step = step or step_of(effect, operands)
        for slot, index in enumerate(effect.writes, len(made)):
            storage = operands[index].fx_storage
            storage.contents, storage.writer = (step, slot), node
    if effect.template is ...:
        return made[0], made
    return filled(effect.template, iter(made).__next__), made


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
