"""Runs ATen operators on fake tensors: by a remembered effect, a shape rule, or for real."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.random_state import own_torch_generator
from fxsum._utils.trees import ATOMS, replaced, substituted, template_of
from fxsum.errors import FxsumError
from fxsum.fake.conversion import Converter
from fxsum.fake.history import Call, Effect, Output, Step
from fxsum.fake.layout import QUANTIZED, Layout, dense_strides
from fxsum.fake.operators import Traits, traits_of, unlisted_writes
from fxsum.fake.packed import Packed, quantized_outputs
from fxsum.fake.storage import Storage, Timeline
from fxsum.fake.tensor import USUAL_FAKES, Fake
from fxsum.fake.wrappers import stored_bytes
from fxsum.shape_prop import (
    checks,
    list_shapes,  # noqa: F401  (it adds to the rules)
    shapes,
    view_shapes,  # noqa: F401
)
from fxsum.shape_prop.effects import apply, outputs_of, step_of
from fxsum.shape_prop.pairs import may_follow_values, pairs_in
from fxsum.shape_prop.shapes import Alias, New
from fxsum.shape_prop.values.replay import TooLarge, Values, run_for_real
from fxsum.shape_prop.values.shared_arrays import SharedArrays

MEMO_SIZE = 50_000  # effects remembered at each level; 0 turns remembering off
# Operators that need more than a shape rule. `specials.py` adds them.
SPECIALS: dict[str, Callable[..., Any]] = {}
_META = torch.device("meta")
_SPARSE_PRODUCTS = ("aten::mm", "aten::addmm", "aten::_sparse_addmm", "aten::bmm")
_STATIC_DESPITE_TAGS = ("aten::index", "aten::one_hot")
_SIZED_BY_LENGTHS = ("aten::_ctc_loss",)  # and not by the scores, which are drawn


class Kernels:
    """The level below the Python API. It notes what the torch call above it reads and writes."""

    def __init__(
        self,
        converter: Converter,
        values: Values,
        on_drawn: Callable[[str], None],
        on_write: Callable[[list[Storage]], None] | None,
    ) -> None:
        self.converter, self.values = converter, values
        self.timeline: Timeline = []
        self.node = -1  # the DAG's node that new storages belong to
        self.ran: list[Call] = []
        self.read: set[int] = set()  # ids of storages
        self.is_repeatable = True  # nothing so far depended on more than layouts
        self.on_drawn = on_drawn
        # The latest effect, and the ids of its result and operands, which it must not keep alive.
        self.latest: tuple[Effect, list[int]] | None = None
        self.shared = SharedArrays(values, converter.layouts, on_drawn)
        self.on_write = on_write
        # If set, it is told of each effect, with its operands and where on the timeline it began.
        self.on_effect: Callable[[Effect, list[Fake], int], None] | None = None
        self._memo: dict[tuple[Any, ...], Effect] = {}

    def begin(self) -> None:
        self.ran, self.read, self.is_repeatable, self.latest = [], set(), True, None

    def run(self, op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an operator, and return its fake results."""
        return self.run_known(op, traits_of(op), args, kwargs)

    def run_known(
        self, op: _torch.OpOverload, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """As `run`, for a caller that has the traits. An operator is slow to look up."""
        if traits.written:
            checks.refuse_overlap(traits, args, kwargs)
        if traits.name in SPECIALS:
            result = SPECIALS[traits.name](self, op, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return self.run_plainly(op, traits, args, kwargs)

    def run_plainly(
        self, op: _torch.OpOverload, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        operands: list[Fake] = []
        uncacheable: list[Any] = []
        key = (
            traits,
            self.converter.cache_key((*args, kwargs) if kwargs else args, operands, uncacheable),
            torch.get_default_dtype(),
            traits.overwrites_first and _is_whole(operands[0]),
        )
        # The memo of whole calls knows neither a storage's size nor any values.
        if traits.overwrites_first and operands[0].fx_storage.born != self.node:
            self.is_repeatable = False
        if traits.name in checks.CHECKED_FOR_REAL:
            self.is_repeatable = False
            checks.run(op, traits, self.described_call(args, kwargs), operands, self.values)
        effect = None if uncacheable else self._memo.get(key)
        if effect is None:
            effect = self._learn(op, traits, (args, kwargs), operands)
            if effect is None:
                with _torch.no_modes():
                    return self._run_for_real(op, traits, (args, kwargs), operands)
            if may_follow_values(traits):
                effect.call._pairs = pairs_in(op, args, kwargs, self._counted_values)
            if effect.call._pairs is None and not uncacheable and len(self._memo) < MEMO_SIZE:
                self._memo[key] = effect
        result = self._apply(effect, operands)
        self.latest = effect, [id(result), *map(id, operands)]
        return result

    def _counted_values(self, tensor: Tensor) -> Tensor:
        """Return values that decide how much work an operator does."""
        self.is_repeatable = False
        value, drawn = self.values.of(self.converter.adopt(tensor))
        if drawn and tensor.layout is torch.strided:
            self.on_drawn("lengths")
        return value

    def apply_opaque(self, call: Call, operands: list[Fake], writes: tuple[int, ...]) -> None:
        """Note a call that cannot be run at all. What it writes has no known values."""
        self.is_repeatable = False
        effect = Effect(call, (), None, (), writes, (call,))
        step = step_of(effect, operands)
        step.known, step.is_cut = False, True
        self._apply(effect, operands, step)

    def _apply(self, effect: Effect, operands: list[Fake], step: Step | None = None) -> Any:
        self.ran += effect.kernels
        for index in effect.reads:
            self.read.add(id(operands[index].fx_storage))
        if effect.is_random:
            self.is_repeatable = False
        if effect.writes and self.on_write:
            written = [operands[index] for index in effect.writes]
            self.on_write([fake.fx_storage for fake in written])
            if effect.call.name.startswith(
                "aten::_foreach"
            ):  # whose kernels count their own writes
                torch.autograd.graph.increment_version(written)
        start = len(self.timeline)
        result = apply(effect, operands, self.timeline, self.node, step)[0]
        if self.on_effect:
            self.on_effect(effect, operands, start)
        return result

    def described(self, arguments: Any) -> Any:
        """Return the arguments with each tensor replaced by its layout."""
        return replaced(arguments, (Tensor, torch.ScriptObject), self._describe)

    def described_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return `described((args, kwargs))`. The usual arguments need no walk."""
        state, plain = self.converter.state, []
        for value in args:
            if type(value) in USUAL_FAKES and value.fx_layout.state is state:
                plain.append(value.fx_layout)
            else:
                plain.append(value if type(value) in ATOMS else self.described(value))
        return tuple(plain), self.described(kwargs) if kwargs else {}

    def _describe(self, value: Any) -> Layout | Packed:
        if isinstance(value, Tensor):
            return self.converter.adopt(value).fx_layout
        return self.converter.packed(value)

    def _learn(
        self, op: _torch.OpOverload, traits: Traits, arguments: Any, operands: list[Fake]
    ) -> Effect | None:
        """Work out the effect by a rule or on meta tensors. None if only a real run can tell."""
        layouts = [operand.fx_layout for operand in operands]
        if _needs_a_real_run(traits, layouts, arguments[1]):
            return None
        described = args, kwargs = self.described_call(*arguments)
        quantized = _quantized_dtype(traits.name, args, layouts)
        rule = shapes.RULES.get(traits.name, shapes.elementwise if traits.is_elementwise else None)
        is_plain = quantized is None and not any(layout.signs for layout in layouts)
        if rule is not None and is_plain and not traits.has_out:
            result = rule(op, *args, **kwargs)
            if result is not NotImplemented:
                return self._effect(op, traits, described, operands, *self._ruled(result, layouts))
        with _torch.no_modes():
            metas = [operand.fx_layout.meta(operand.fx_storage.nbytes) for operand in operands]
            modules = len(sys.modules)
            result = _meta_result(op, traits, *substituted(described, Layout, metas))
            if len(sys.modules) > modules:
                # An import leaves cycles that hold the stack's frames, and so their tensors.
                gc.collect(0)
            if result is NotImplemented:
                return None
            observed = self._observed(result, metas, quantized)
        return self._effect(op, traits, described, operands, *observed)

    def _effect(
        self,
        op: _torch.OpOverload,
        traits: Traits,
        described: Any,
        operands: list[Fake],
        template: Any,
        outputs: tuple[Output, ...],
    ) -> Effect:
        written = traits.written or unlisted_writes(traits.name, described[0])
        writes = _written_operands(written, described, len(operands)) if written else ()
        layouts, is_view = [], bool(outputs) and not writes
        for output in outputs:
            layouts.append(output.layout)
            is_view &= output.operand is not None
        reads = () if is_view else tuple(range(len(operands)))
        if reads and (traits.ignores_first or (traits.overwrites_first and _is_whole(operands[0]))):
            reads = reads[1:]
        call = Call(traits.name, op, described[0], described[1], tuple(layouts))
        return Effect(call, outputs, template, reads, writes, (call,), (), traits.is_random)

    def _ruled(self, result: Any, operands: list[Layout]) -> tuple[Any, tuple[Output, ...]]:
        """Turn a shape rule's result into a template and outputs."""
        if type(result) is New or type(result) is Alias:
            return ..., (self._output(result, operands),)
        found: list[New | Alias] = []
        template = template_of(result, found, (New, Alias))
        return template, tuple([self._output(ruled, operands) for ruled in found])

    def _output(self, ruled: New | Alias, operands: list[Layout]) -> Output:
        shape, layouts = tuple(ruled.shape), self.converter.layouts
        if isinstance(ruled, New):
            strides = (
                dense_strides(shape, tuple(ruled.order)) if ruled.order else dense_strides(shape)
            )
            layout = layouts[shape, strides, 0, ruled.dtype]
            return Output(layout, nbytes=layout.span)
        if ruled is shapes.IN_PLACE:
            return Output(operands[0], 0, is_operand=True)
        return Output(layouts[shape, tuple(ruled.strides), ruled.offset, operands[0].dtype], 0)

    def _observed(
        self, result: Any, stand_ins: list[Tensor], quantized: torch.dtype | None = None
    ) -> tuple[Any, tuple[Output, ...]]:
        """Read the template and the outputs off a run on meta or real tensors."""
        tensors: list[Tensor] = []
        template = template_of(result, tensors)

        def storage_of(tensor: Tensor) -> int:
            return _torch.storage_identity(tensor) if tensor.layout is torch.strided else id(tensor)

        def describe(tensor: Tensor) -> tuple[Layout, int]:
            layout = self.converter.layouts.of(
                tensor, quantized if tensor.is_floating_point() else None
            )
            return layout, layout.span if layout.stored is None else stored_bytes(tensor)

        return template, outputs_of(tensors, stand_ins, storage_of, describe)

    def _run_for_real(
        self, op: _torch.OpOverload, traits: Traits, arguments: Any, operands: list[Fake]
    ) -> Any:
        self.is_repeatable = False
        described = self.described(arguments)
        call = Call(traits.name, op, described[0], described[1], ())
        try:
            found = [self.values.of(operand) for operand in operands]
            # It may write to any operand, and a later replay needs the values as they were.
            reals = [value.clone() if traits.written else value for value, _ in found]
            with torch.no_grad():
                result = run_for_real(call, reals, _generator_for(traits))
        except (TooLarge, NotImplementedError) as error:
            reason = str(error) if isinstance(error, TooLarge) else "has no CPU kernel either."
            raise FxsumError(
                f"{traits.name} cannot run without values, and {reason} For a custom operator, "
                "torch.library.register_fake gives its output's shape."
            ) from error
        tensors: list[Tensor] = []
        template_of(result, tensors)
        drawn = [was_drawn for _, was_drawn in found]
        if any(drawn) and _shape_follows_values(traits, call, reals, drawn, tensors):
            self.on_drawn(traits.name.partition("::")[2])
        effect = self._effect(op, traits, described, operands, *self._observed(result, reals))
        effect.call._pairs = pairs_in(op, arguments[0], arguments[1], self._counted_values)
        if effect.writes and not any(operand.fx_layout.stored is not None for operand in operands):
            return self._apply(effect, operands)
        written = [reals[index] for index in effect.writes]
        step = step_of(effect, operands, [*map(_storage_start, tensors), *written])
        result = self._apply(effect, operands, step)
        step.drawn = any(drawn) or traits.is_random
        self.values.keep(step)
        return result


class _Operand(int):
    """An operand's number, standing in its place among the arguments."""


def _needs_a_real_run(traits: Traits, layouts: list[Layout], kwargs: dict[str, Any]) -> bool:
    sparse = 0
    for layout in layouts:
        sparse += layout.stored is not None
    if sparse and not (sparse == 1 and traits.name in _SPARSE_PRODUCTS):
        return True
    if kwargs.get("layout") not in (None, torch.strided):
        return True
    return traits.needs_values and not (
        "output_size" in kwargs or traits.name in _STATIC_DESPITE_TAGS
    )


def _written_operands(
    written: tuple[tuple[int, str], ...], described: Any, count: int
) -> tuple[int, ...]:
    if written == ((0, "self"),) and described[0] and type(described[0][0]) is Layout:
        return (0,)
    args, kwargs = substituted(described, Layout, [_Operand(n) for n in range(count)])
    targets = [args[at] if at < len(args) else kwargs.get(name) for at, name in written]
    found: list[int] = []
    replaced(targets, _Operand, lambda operand: found.append(int(operand)))
    return tuple(found)


def _generator_for(traits: Traits) -> torch.Generator | None:
    return own_torch_generator() if traits.is_random else None


def _storage_start(tensor: Tensor) -> Tensor:
    """Return a view from a storage's first element, as a layout's offset counts from there."""
    is_offset = tensor.layout is torch.strided and tensor.storage_offset()
    return tensor.as_strided((0,), (1,), 0) if is_offset else tensor


def _is_whole(operand: Fake) -> bool:
    storage: Storage = operand.fx_storage
    return operand.fx_layout.info.nbytes == storage.nbytes


def _meta_result(
    op: _torch.OpOverload, traits: Traits, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    namespace, _, short = traits.name.partition("::")
    if traits.name.startswith(("quantized::", "aten::quantized_")):
        result = quantized_outputs(short, args)
        return NotImplemented if result is None else result
    if traits.name.startswith(_TO_OR_FROM_QUANTIZED) and isinstance(args[0], Tensor):
        return torch.empty_like(args[0], dtype=torch.float32)
    kwargs = {name: None if name in _HOST_ONLY else value for name, value in kwargs.items()}
    if traits.takes_device:
        kwargs["device"] = _META
    try:
        if namespace != "aten":
            args = replaced(args, Packed, lambda packed: packed.handle)
        return op(*args, **kwargs)
    except (RuntimeError, NotImplementedError) as error:
        if isinstance(error, NotImplementedError) or _torch.NO_META_KERNEL.search(str(error)):
            return NotImplemented
        raise


_TO_OR_FROM_QUANTIZED = ("aten::quantize_per_", "aten::dequantize")
_HOST_ONLY = ("pin_memory", "generator")


def _quantized_dtype(name: str, args: tuple[Any, ...], layouts: list[Layout]) -> torch.dtype | None:
    """Return the quantised dtype that floats among the meta outputs stand for, if any."""
    if name.startswith("aten::quantize_per_"):
        return next(arg for arg in args if isinstance(arg, torch.dtype))
    if layouts and layouts[0].dtype in QUANTIZED and name != "aten::dequantize":
        return layouts[0].dtype
    return None


def _shape_follows_values(
    traits: Traits, call: Call, reals: list[Tensor], drawn: list[bool], outputs: list[Tensor]
) -> bool:
    """Whether drawn values decided an output's size. A second run tells, if no tag does."""
    if traits.needs_values and traits.name not in _SIZED_BY_LENGTHS:
        return True
    if any(real.layout is not torch.strided or real.is_quantized for real in reals):
        return False
    others = [
        torch.zeros_like(real) if was_drawn else real.clone()
        for real, was_drawn in zip(reals, drawn, strict=True)
    ]
    again: list[Tensor] = []
    try:
        result = run_for_real(call, others, _generator_for(traits))
    except (RuntimeError, ValueError, IndexError):
        return True
    template = template_of(result, again)

    def sizes(tensors: list[Tensor]) -> list[Any]:
        return [(tensor.shape, stored_bytes(tensor)) for tensor in tensors]

    return sizes(again) != sizes(outputs) or (not again and template is not None)
