"""Shape propagation, one node at a time, so that Python's control flow sees true shapes.

Operands are in `env` for one call only. Stock ShapeProp as a second pass would be several times
slower, and would free a value at its last use, which is not when Python does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.fx.passes.shape_prop import ShapeProp, TensorMetadata

from fxsum import _torch
from fxsum._utils.trees import SEQUENCES, replaced, template_of
from fxsum.dag.records import TensorInfo
from fxsum.fake.devices import on_the_cpu
from fxsum.fake.history import Call, Effect, Output, Step
from fxsum.fake.layout import QUANTIZED, Layout
from fxsum.fake.storage import Resident, Timeline
from fxsum.fake.tensor import USUAL_FAKES, Fake
from fxsum.shape_prop import kernels, specials  # noqa: F401  (it adds to the kernels)
from fxsum.shape_prop.effects import apply, outputs_of
from fxsum.shape_prop.functions import Function, allowed_attention_kernels
from fxsum.shape_prop.kernels import Kernels
from fxsum.shape_prop.record import Operand, Record, operand_of

Runner = Callable[[Function, tuple[Any, ...], dict[str, Any]], Any]
_requires_grad = attrgetter("requires_grad")


@dataclass(eq=False, slots=True)
class TorchCall:
    """A call of a torch function that is about to run."""

    function: Function
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Fake]  # those among the arguments
    has_unusual_arguments: bool  # which have no key
    run: Runner
    key: tuple[Any, ...] | None  # for the memo; None if the call cannot be remembered
    effect: Effect | None  # if the memo has it


def _metadata(layout: Layout) -> TensorMetadata:
    if layout.metadata is None:
        form = torch.contiguous_format if layout.is_contiguous else None
        layout.metadata = TensorMetadata(
            layout.size, layout.dtype, False, layout.strides, form, layout.dtype in QUANTIZED, {}
        )
    return layout.metadata


def _described(value: Any) -> Any:
    return _metadata(value.fx_layout) if isinstance(value, Fake) else value


def _is_in_graph(fake: Fake) -> bool:
    return fake.fx_node is not None or fake.fx_storage.resident is not None


class Propagator(ShapeProp):
    """Grows an fx graph as `forward` runs, and runs and annotates each node as it is added.

    Stock ShapeProp walks a finished graph, and frees a value at its last use. Here a node's
    operands are in `env` only while it runs, so that tensors die when Python drops them.
    """

    env: dict[fx.Node, Any]
    kernels: Kernels

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.node_count = 0
        self.weight_nodes: dict[Resident | None, fx.Node] = {}
        self.trails: dict[fx.Node, Step] = {}
        # A remembered effect makes no true view and counts no write, which autograd would miss.
        self.needs_true_views = False
        self.missed_views = False  # autograd was turned on after one had been looked up
        self._has_looked_up_views = False
        self._memo: dict[tuple[Any, ...], Effect] = {}

    @classmethod
    def of_new_graph(cls, level_below: Kernels, needs_true_views: bool) -> Propagator:
        holder: Any = nn.Module()  # a GraphModule would compile the graph
        holder.graph = fx.Graph()
        propagator = cls(holder)
        propagator.kernels, propagator.needs_true_views = level_below, needs_true_views
        return propagator

    def look_up(
        self, function: Function, arguments: tuple[Any, ...], tensors: list[Fake]
    ) -> tuple[tuple[Any, ...] | None, Effect | None]:
        """Return a call's key in the memo and its effect there, given its arguments' key."""
        needs_grad, has_autograd = tuple(map(_requires_grad, tensors)), torch.is_grad_enabled()
        if has_autograd:
            self.needs_true_views = True
            self.missed_views = self._has_looked_up_views
        # Autograd, autocast and a dispatch mode of the model's have to see each operator.
        if (has_autograd and True in needs_grad) or _torch.any_autocast_enabled():
            return None, None
        if _torch.count_dispatch_modes() > 1 or self.kernels.on_effect:
            return None, None
        key: tuple[Any, ...] = function, arguments, needs_grad, torch.get_default_dtype()
        if function.label == "attention":
            key += allowed_attention_kernels()
        effect = self._memo.get(key)
        if effect is not None and effect.touches_operands:
            if self.needs_true_views:
                return None, None
            if effect.writes and len({tensor.fx_storage for tensor in tensors}) < len(tensors):
                return None, None
            self._has_looked_up_views = True
        return key, effect

    def add_call(self, call: TorchCall) -> fx.Node:
        """Append a call's node, with its operands in `env` until `run_node` takes them."""
        function, kwargs, nested = call.function, call.kwargs, len(call.tensors)
        arguments: list[Any] = []
        for argument in call.args:
            if type(argument) in USUAL_FAKES:
                argument = argument.fx_node or self._add_attribute(argument)
                nested -= 1
            arguments.append(argument)
        if nested and kwargs:
            kwargs = dict(kwargs)
            for name, argument in kwargs.items():
                if type(argument) in USUAL_FAKES:
                    kwargs[name] = argument.fx_node or self._add_attribute(argument)
                    nested -= 1
        if nested:  # this walk is slow, and seldom needed
            arguments = replaced(arguments, Tensor, self._node_of)
            kwargs = kwargs and replaced(kwargs, Tensor, self._node_of)
        if function.fx_attribute is not None:
            arguments.append(function.fx_attribute)
        node = self._append(function.fx_op, function.fx_target, tuple(arguments), kwargs)
        self.env[node] = call
        return node

    def run_node(self, n: fx.Node) -> Any:
        """Run a node and annotate it. One that fails or has no effect leaves the graph again."""
        call: TorchCall | None = self.env.pop(n, None)
        if call is None:  # `propagate` is walking a finished graph
            return super().run_node(n)
        operands = []
        for tensor in call.tensors:
            operands.append(operand_of(tensor))
        below, function = self.kernels, call.function
        number, start = below.node, len(below.timeline)
        try:
            result, made, operators = self.run_call(call)
        except BaseException:
            self._remove(n)
            raise
        if not operators and all(map(_is_in_graph, made)):  # as `contiguous` often is
            self._remove(n)
            return result
        if type(result) is Fake:
            layout, storage = result.fx_layout, result.fx_storage
            n.meta["tensor_meta"] = layout.metadata or _metadata(layout)
            result.fx_node, result.fx_source = n, number
            outputs: tuple[TensorInfo, ...] = (layout.info,)
            new_bytes = storage.nbytes if storage.born == number else 0
        else:
            self._describe(n, result)
            if not made:  # an assignment such as `x[0] = y`
                made = [tensor for tensor in call.tensors if tensor.fx_storage.writer == number]
            outputs, new_bytes = _as_outputs(made, number)
        if call.has_unusual_arguments:
            operands += self._packed_operands(call)
        n.meta["fxsum"] = Record(
            "operation", outputs, new_bytes, number, function.name, function.label, operands,
            operators, start, len(below.timeline),
        )  # fmt: skip
        below.node = number + 1
        return result

    def run_call(self, call: TorchCall) -> tuple[Any, list[Fake], tuple[Call, ...]]:
        """Run a call, or repeat its effect. Returns its result, its tensors and its operators."""
        if call.effect is None:
            return self._run_anew(call)
        result, made = apply(call.effect, call.tensors, self.kernels.timeline, self.kernels.node)
        return result, made, call.effect.kernels

    def _run_anew(self, call: TorchCall) -> tuple[Any, list[Fake], tuple[Call, ...]]:
        below, operands, key = self.kernels, call.tensors, call.key
        before = [(fake.fx_layout, fake.fx_storage.contents) for fake in operands] if key else []
        start = len(below.timeline)
        below.begin()
        result = call.run(call.function, call.args, call.kwargs)
        tensors: list[Any] = []
        template = template_of(result, tensors)
        made = [tensor for tensor in tensors if isinstance(tensor, Fake)]
        ran = tuple(below.ran)
        is_plain = len(made) == len(tensors) and (ran or (made and call.function.name[-1] != "_"))
        if not (key and is_plain and below.is_repeatable):
            return result, made, ran
        effect = self._own_operator(result, operands) if len(ran) == 1 else None
        if effect is None and self._is_typical(made, operands, before):
            outputs = outputs_of(made, operands, _storage_of, _layout_and_bytes)
            effect = self._as_one_step(call, outputs, template, before, made)
            effect.kernels = ran
            effect.is_idle = not ran and all(output.is_operand for output in outputs)
            _note_temporaries(effect, made, below.timeline[start:], start)
        if effect is not None and len(self._memo) < kernels.MEMO_SIZE:
            aliases = any(
                output.sibling is not None or (output.operand is not None and not output.is_operand)
                for output in effect.outputs
            )
            effect.touches_operands = aliases or bool(effect.writes)
            self._memo[key] = effect
        return result, made, ran

    def _own_operator(self, result: Any, operands: list[Fake]) -> Effect | None:
        """Return the effect of the operator that has just run, if the call was no more than it."""
        if self.kernels.latest is None or type(result) is not Fake or result.requires_grad:
            return None
        (effect, its_tensors), given = self.kernels.latest, list(map(id, operands))
        # A tensor that is given twice would hide that the operator takes them in another order.
        is_same = its_tensors == [id(result), *given] and len(set(given)) == len(given)
        return effect if is_same else None

    def _is_typical(self, made: list[Fake], operands: list[Fake], before: list[Any]) -> bool:
        """Whether any call with these layouts would relate its tensors as this one did."""
        storages = Counter([operand.fx_storage for operand in operands])
        for operand, (layout, contents) in zip(operands, before, strict=True):
            is_written = operand.fx_storage.contents is not contents
            if operand.fx_layout is not layout or layout.stored is not None:
                return False
            if is_written and storages[operand.fx_storage] > 1:
                return False
        return all(
            storages[storage] == 1 if storage in storages else storage.born == self.kernels.node
            for storage in map(_storage_of, made)
        )

    def _as_one_step(
        self,
        call: TorchCall,
        outputs: tuple[Output, ...],
        template: Any,
        before: list[Any],
        made: list[Fake],
    ) -> Effect:
        """Make the whole call one step of its outputs' trail, just as a look-up of it would."""
        args, kwargs = self.kernels.described_call(
            *on_the_cpu(call.function.name, call.args, call.kwargs)
        )
        described = Call(call.function.name, call.function.callable, args, kwargs, ())
        held = [contents for _, contents in before]
        storages = [operand.fx_storage for operand in call.tensors]
        reads = [n for n, storage in enumerate(storages) if id(storage) in self.kernels.read]
        writes = [n for n, storage in enumerate(storages) if storage.contents is not held[n]]
        effect = Effect(described, outputs, template, tuple(reads), tuple(writes), ())
        step = Step(effect, [held[index] for index in reads])
        for slot, output in enumerate(outputs):
            if output.operand is None and output.sibling is None:
                made[slot].fx_storage.contents = (step, slot)
        for slot, index in enumerate(writes, len(outputs)):
            storages[index].contents = (step, slot)
        return effect

    def _packed_operands(self, call: TorchCall) -> list[Operand]:
        handles: list[torch.ScriptObject] = []
        replaced((call.args, call.kwargs), torch.ScriptObject, handles.append)
        parts = (part for handle in handles for part in self.kernels.converter.packed(handle).parts)
        return [Operand(layout.info, -1, -1, -1, resident) for layout, resident in parts]

    def _append(self, op: str, target: Any, args: tuple[Any, ...], kwargs: Any) -> fx.Node:
        self.node_count += 1
        return _torch.append_node(self.graph, f"n{self.node_count}", op, target, args, kwargs)

    def _remove(self, node: fx.Node) -> None:
        self.node_count -= 1
        _torch.remove_node(node)

    def _describe(self, node: fx.Node, result: Any) -> None:
        """Set a node's `tensor_meta`. Each item of a sequence gets a node of its own."""
        if isinstance(result, Fake):
            node.meta["tensor_meta"] = result.fx_layout.metadata or _metadata(result.fx_layout)
            result.fx_node = node
        elif isinstance(result, SEQUENCES):
            node.meta["tensor_meta"] = map_aggregate(result, _described)
            for index, item in enumerate(result):
                if isinstance(item, Fake | tuple | list):
                    picked = self._append("call_function", getitem, (node, index), {})
                    picked.meta["fxsum"] = Record("item")
                    self._describe(picked, item)

    def _node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        fake = self.kernels.converter.adopt(value)
        return fake.fx_node or self._add_attribute(fake)

    def _add_attribute(self, fake: Fake) -> fx.Node:
        fake.fx_node = self.add_weight(fake.fx_layout, fake.fx_storage.resident)
        self.trails[fake.fx_node] = fake.fx_storage.contents[0]
        return fake.fx_node

    def add_weight(self, layout: Layout, resident: Resident | None) -> fx.Node:
        """Append the node of a tensor that no input and no operation gave."""
        node = self._append("get_attr", "", (), {})
        record = node.meta["fxsum"] = Record("weight")
        node.meta["tensor_meta"], record.resident = layout.metadata or _metadata(layout), resident
        self.weight_nodes.setdefault(resident, node)
        return node

    def add_input(self, name: str, fake: Fake, number: int) -> None:
        node = self._append("placeholder", name, (), {})
        node.meta["fxsum"] = Record("input", (fake.fx_layout.info,), 0, number)
        self._describe(node, fake)

    def add_output(self, result: Any) -> None:
        node = self._append("output", "output", (map_aggregate(result, self._node_of),), {})
        node.meta.update(fxsum=Record("output"), tensor_meta=map_aggregate(result, _described))


def _note_temporaries(effect: Effect, made: list[Fake], events: Timeline, start: int) -> None:
    """Make an effect repeat a call's events, if those are more than its outputs' allocations."""
    new = [
        (output, fake.fx_storage)
        for output, fake in zip(effect.outputs, made, strict=True)
        if output.operand is None and output.sibling is None
    ]
    own = [(block - start, nbytes) for block, nbytes in events if block >= start]
    if [block + start for block, _ in own] == [storage.block for _, storage in new]:
        return
    alive = Counter[int]()
    for block, nbytes in own:
        alive[block] += nbytes
    for _, storage in new:
        del alive[storage.block - start]
    # Other events may lie between, and a temporary in a cycle is freed only later.
    own += [(block, -nbytes) for block, nbytes in alive.items() if nbytes]
    places = {block: at for at, (block, _) in reversed(list(enumerate(own)))}
    effect.changes = tuple((places[block], nbytes) for block, nbytes in own)
    for output, storage in new:
        output.made_at = places[storage.block - start]


def _storage_of(fake: Fake) -> Any:
    return fake.fx_storage


def _layout_and_bytes(fake: Fake) -> tuple[Layout, int]:
    return fake.fx_layout, fake.fx_storage.nbytes


def _as_outputs(made: list[Fake], number: int) -> tuple[tuple[TensorInfo, ...], int]:
    """Mark tensors as an operation's. Returns their descriptions, and their new storages' bytes."""
    for fake in made:
        fake.fx_source = number
    new = {fake.fx_storage for fake in made if fake.fx_storage.born == number}
    return tuple([fake.fx_layout.info for fake in made]), sum(storage.nbytes for storage in new)
