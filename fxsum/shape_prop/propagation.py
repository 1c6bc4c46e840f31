"""Shape propagation, one node at a time, so that Python's control flow sees true shapes."""

from __future__ import annotations

from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.fx.passes.shape_prop import ShapeProp, TensorMetadata

from fxsum import _torch
from fxsum.fake.tensor import QUANTIZED, USUAL_FAKES, Fake, Storage, dense_strides
from fxsum.shape_prop import kernels
from fxsum.shape_prop.effects import (
    SEQUENCES,
    Call,
    Effect,
    Output,
    Step,
    apply,
    replaced,
    template_of,
)
from fxsum.shape_prop.functions import Function

Runner = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]
# A call's result, the tensors in it, and the operators that ran for it.
Outcome = tuple[Any, list[Fake], tuple[Call, ...]]


def _metadata(value: Any) -> Any:
    if not isinstance(value, Fake):
        return value
    layout = value.fx_layout
    if layout.metadata is None:
        shape, strides, dtype = layout.shape, layout.strides, layout.dtype
        form = torch.contiguous_format if strides == dense_strides(shape) else None
        layout.metadata = TensorMetadata(
            torch.Size(shape), dtype, False, strides, form, dtype in QUANTIZED, {}
        )
    return layout.metadata


class Propagator(ShapeProp):
    """Runs each torch call on placeholders, and adds it to an fx graph, annotated.

    Stock ShapeProp walks a finished graph and keeps every value alive. Here the graph grows as
    `forward` runs and holds descriptions only, so that tensors die when real ones would.
    """

    def __init__(self, level_below: kernels.Kernels) -> None:
        fx.Interpreter.__init__(self, nn.Module(), garbage_collect_values=False, graph=fx.Graph())
        self.kernels = level_below
        self.attributes: dict[fx.Node, Storage] = {}  # what each get_attr node stands for
        self._memo: dict[tuple[Any, ...], Effect] = {}
        self.count = 0

    def run_call(
        self,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        operands: list[Fake],
        signature: tuple[Any, ...] | None,
        run: Runner,
    ) -> Outcome:
        """Without a `signature`, the call can be neither looked up nor remembered."""
        below = self.kernels
        key = None
        if signature is not None and not _torch.any_autocast_enabled():
            needs_grad = tuple([operand.requires_grad for operand in operands])
            # Autograd has to see each operator for itself.
            if not (True in needs_grad and torch.is_grad_enabled()):
                key = (function, signature, needs_grad, torch.get_default_dtype())
                effect = self._memo.get(key)
                if effect is not None:
                    result, made, _ = apply(effect, operands, below.ledger, below.node)
                    return result, made, effect.kernels
        before = [(each.fx_layout, each.fx_storage.contents) for each in operands] if key else []
        live = below.ledger.live
        below.begin()
        result = run(function, args, kwargs)
        tensors: list[Any] = []
        template = template_of(result, tensors)
        made = [each for each in tensors if isinstance(each, Fake)]
        ran = tuple(below.ran)
        is_plain = len(made) == len(tensors) and (ran or (made and function.name[-1] != "_"))
        if key and is_plain and below.is_repeatable:
            outputs = self._outputs(made, operands, before)
            if outputs is not None:
                call = Call(function.name, function.callable, *below.described((args, kwargs)), ())  # type: ignore[call-arg]
                effect = self._adopt(call, outputs, template, operands, before, made)
                effect.kernels, effect.transient = ran, below.ledger.high - live
                if len(self._memo) < kernels.MEMO_SIZE:
                    self._memo[key] = effect
        return result, made, ran

    def _outputs(
        self, made: list[Fake], operands: list[Fake], before: list[Any]
    ) -> tuple[Output, ...] | None:
        """None where another call with these layouts might relate its tensors differently."""
        storages = [operand.fx_storage for operand in operands]
        for operand, (layout, contents) in zip(operands, before, strict=True):
            is_written = operand.fx_storage.contents is not contents
            if operand.fx_layout is not layout or layout.stored is not None:
                return None
            if is_written and storages.count(operand.fx_storage) > 1:
                return None
        outputs = []
        siblings: dict[Storage, int] = {}
        for slot, fake in enumerate(made):
            layout, storage, needs_grad = fake.fx_layout, fake.fx_storage, fake.requires_grad
            if storages.count(storage) == 1:
                index = storages.index(storage)
                outputs.append(Output(layout, index, fake is operands[index], None, 0, needs_grad))
            elif storage in storages or storage.born != self.kernels.node:
                return None
            elif siblings.setdefault(storage, slot) != slot:
                outputs.append(Output(layout, None, False, siblings[storage], 0, needs_grad))
            else:
                outputs.append(Output(layout, None, False, None, storage.nbytes, needs_grad))
        return tuple(outputs)

    def _adopt(
        self,
        call: Call,
        outputs: tuple[Output, ...],
        template: Any,
        operands: list[Fake],
        before: list[Any],
        made: list[Fake],
    ) -> Effect:
        """Make the whole call one step of its outputs' trail, just as a look-up of it would."""
        held = [contents for _, contents in before]
        storages = [operand.fx_storage for operand in operands]
        reads = [n for n, storage in enumerate(storages) if id(storage) in self.kernels.read]
        writes = [n for n, storage in enumerate(storages) if storage.contents is not held[n]]
        effect = Effect(call, outputs, template, tuple(reads), tuple(writes), ())
        step = Step(effect, [held[index] for index in reads])
        for slot, output in enumerate(outputs):
            if output.operand is None and output.sibling is None:
                made[slot].fx_storage.contents = (step, slot)
        for slot, index in enumerate(writes, len(outputs)):
            storages[index].contents = (step, slot)
        return effect

    def _append(self, op: str, target: Any, args: tuple[Any, ...], kwargs: Any) -> fx.Node:
        self.count += 1
        return _torch.append_node(self.graph, f"n{self.count}", op, target, args, kwargs)

    def add_input(self, name: str, fake: Fake) -> None:
        self.annotate(self._append("placeholder", name, (), {}), fake)

    def add_call(
        self, function: Function, args: Any, kwargs: dict[str, Any], result: Any, operands: int
    ) -> fx.Node:
        """`operands` counts the tensors. The slow walk for nested ones is seldom needed."""
        args = list(args)
        for place, each in enumerate(args):
            if type(each) in USUAL_FAKES:
                args[place] = each.fx_node or self._attribute(each)
                operands -= 1
        if operands:
            args, kwargs = replaced((args, kwargs), Tensor, self._argument)
        if function.fx_attribute is not None:
            args.append(function.fx_attribute)
        node = self._append(function.fx_op, function.fx_target, tuple(args), kwargs)
        self.annotate(node, result)
        return node

    def add_output(self, result: Any) -> None:
        node = self._append("output", "output", (map_aggregate(result, self._argument),), {})
        node.meta["tensor_meta"] = map_aggregate(result, _metadata)

    def annotate(self, node: fx.Node, result: Any) -> None:
        """Describe the result on the node. Each item of a sequence gets a node of its own."""
        if isinstance(result, Fake):
            node.meta["tensor_meta"] = result.fx_layout.metadata or _metadata(result)
            result.fx_node = node
        elif isinstance(result, SEQUENCES):
            node.meta["tensor_meta"] = map_aggregate(result, _metadata)
            for index, item in enumerate(result):
                if isinstance(item, Fake | tuple | list):
                    self.annotate(self._append("call_function", getitem, (node, index), {}), item)

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        fake = self.kernels.twins.adopt(value)
        return fake.fx_node or self._attribute(fake)

    def _attribute(self, fake: Fake) -> fx.Node:
        node = self._append("get_attr", "", (), {})
        self.annotate(node, fake)
        if fake.fx_storage.ledger is None:
            self.attributes[node] = fake.fx_storage
        return node
