"""Values on demand: replay, on the CPU and under a cap, only the steps that lead to a tensor.

A kernel may write to an operand that its schema calls read-only, as batch norm does. So kernels get
copies of the user's tensors. The originals are only ever copied from.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.trees import gather, replaced, template_of
from fxsum._utils.units import format_bytes
from fxsum.errors import FxsumError
from fxsum.fake.history import Call, Contents, Effect, Source, Step
from fxsum.fake.layout import QUANTIZED, Layout
from fxsum.fake.operators import drawing_from
from fxsum.fake.packed import Packed
from fxsum.fake.tensor import Fake

CAP_BYTES = 256 * 2**20  # of real storage, for one replay
CAP_MACS = 2 * 10**9
_KEPT_BYTES = 128 * 2**20  # of small values remembered between replays, and of large ones
_SMALL_BYTES = 2**20
_CHEAP_STEPS = 12
_HALVES = (torch.float16, torch.bfloat16)
_SMALL_WEIGHT_BYTES = 2**20  # a larger one is not drawn: what is computed from it is
# These do nothing but copy some rows, which spares a copy of the whole table.
_ROW_COPIES = frozenset({"aten::embedding", "aten::index", "aten::index_select"})


class TooLarge(FxsumError):
    def __init__(self, layout: Layout) -> None:
        super().__init__(
            f"needs the values of a {layout} tensor, which is over the cap of "
            f"{format_bytes(CAP_BYTES)} on real memory. Pass a smaller input."
        )


def operands_of(call: Call) -> list[Layout]:
    found: list[Layout] = []
    gather((*call.args, *call.kwargs.values()), Layout, found)
    return found


def _is_opaque(layout: Layout) -> bool:
    """Whether a tensor is sparse or quantised, and so is kept whole and not as a storage."""
    return layout.stored is not None or layout.dtype in QUANTIZED


def view_of(value: Tensor, layout: Layout) -> Tensor:
    """Return a view with `layout` of the storage that starts where `value` does."""
    if layout.stored is not None:
        return value
    offset = value.storage_offset() * value.element_size() // layout.dtype.itemsize + layout.offset
    if value.dtype is layout.dtype:
        view = value.as_strided(layout.shape, layout.strides, offset)
    else:
        view = torch.empty(0, dtype=layout.dtype)
        view.set_(value.untyped_storage(), offset, layout.shape, layout.strides)
    return _torch.with_lazy_signs(view, layout.signs) if layout.signs else view


def _unexpanded(value: Tensor) -> Tensor:
    """Return the view of a tensor without the repeats that `expand` added."""
    return value[tuple(slice(None if stride else 1) for stride in value.stride())]


def _original(step: Step) -> Tensor | None:
    """Return the user's tensor that a step stands for, if kernels get copies straight from it."""
    return step.original if isinstance(step, Source) else None


def _copied(original: Tensor, layout: Layout) -> Tensor:
    """Copy the elements of a user's tensor that `layout` covers."""
    return _unexpanded(view_of(original.detach(), layout)).clone().expand(layout.shape)


def _is_ready(step: Step) -> bool:
    return step.values is not None or _original(step) is not None


def _blank(layout: Layout, nbytes: int) -> Tensor:
    return torch.zeros(-(-max(nbytes, layout.span) // layout.dtype.itemsize), dtype=layout.dtype)


def _laid_out(value: Tensor, layout: Layout, nbytes: int) -> Tensor:
    """Return the value in a storage that is arranged as the fake tensor's."""
    if _is_opaque(layout):
        return value
    if value.stride() == layout.strides and value.dtype is layout.dtype and not layout.offset:
        return value.resolve_conj()
    flat = _blank(layout, nbytes)
    view_of(flat, layout).copy_(value)
    return flat


def _draw(dtype: torch.dtype, count: int, generator: torch.Generator, positive: bool) -> Tensor:
    if dtype in QUANTIZED:
        return torch.quantize_per_tensor(torch.rand(count, generator=generator), 0.01, 0, dtype)
    if dtype is torch.bool:
        return torch.rand(count, generator=generator) < 0.5
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.ones(count, dtype=dtype)  # safe as an index, a length and a divisor
    return (torch.rand if positive else torch.randn)(count, generator=generator).to(dtype)


def _has(reads: tuple[int, ...], index: int) -> bool:
    """Search sorted operand numbers. An optimizer's operators have thousands."""
    at = bisect_left(reads, index)
    return reads[at : at + 1] == (index,)


def _read_of(step: Step, index: int) -> Contents:
    assert step.effect is not None
    return step.reads[bisect_left(step.effect.reads, index)]


def _slots(step: Step) -> list[tuple[Layout, int]]:
    """List the layout and the bytes of each output of a step, and then of each write."""
    if isinstance(step, Source):
        return [(step.layout, step.layout.span)]
    assert step.effect is not None
    slots = [(output.layout, output.nbytes) for output in step.effect.outputs]
    if step.effect.writes:
        operands = operands_of(step.effect.call)
        for index in step.effect.writes:
            nbytes = operands[index].span
            if _has(step.effect.reads, index) and operands[index].stored is None:
                earlier, slot = _read_of(step, index)
                nbytes = max(nbytes, _size(earlier, slot))
            slots.append((operands[index], nbytes))
    return slots


def _size(step: Step, slot: int) -> int:
    # A run of in-place writes is walked in a loop, as it can be thousands long.
    nbytes = 0
    while step.effect is not None and slot >= len(step.effect.outputs):
        if step.values is not None:
            return step.values[slot].untyped_storage().nbytes()
        index = step.effect.writes[slot - len(step.effect.outputs)]
        if not _has(step.effect.reads, index):
            return max(nbytes, operands_of(step.effect.call)[index].span)
        step, slot = _read_of(step, index)
    return step.layout.span if isinstance(step, Source) else step.effect.outputs[slot].nbytes  # type: ignore[union-attr]


def run_for_real(call: Call, operands: Sequence[Tensor], generator: torch.Generator | None) -> Any:
    if "c10d" in call.name.partition("::")[0]:
        raise NotImplementedError("a collective would wait for the other ranks")
    remaining = iter(operands)
    args, kwargs = replaced(
        (call.args, call.kwargs),
        (Layout, Packed),
        lambda held: held.copied() if isinstance(held, Packed) else next(remaining),
    )
    operator = call.op
    if generator is not None:
        operator, args, kwargs = drawing_from(generator, operator, args, kwargs)
    try:
        return operator(*args, **kwargs)
    except RuntimeError as error:
        half = next((operand.dtype for operand in operands if operand.dtype in _HALVES), None)
        is_missing = half is not None and _torch.NO_KERNEL_FOR_DTYPE.search(str(error))
        if not is_missing or _torch.schema_of(operator).is_mutable:
            raise
    # A GPU has kernels in half precision that the CPU lacks.
    args, kwargs = replaced((args, kwargs), Tensor, partial(_recast, half, torch.float32))
    return replaced(operator(*args, **kwargs), Tensor, partial(_recast, torch.float32, half))


def _recast(old: torch.dtype | None, new: torch.dtype | None, tensor: Tensor) -> Tensor:
    return tensor.to(new) if tensor.dtype is old else tensor


class _Kept:
    """Steps that hold their values, up to a bound."""

    def __init__(self) -> None:
        self._steps: OrderedDict[Step, int] = OrderedDict()
        self._bytes = 0

    def add(self, step: Step, nbytes: int) -> None:
        self._steps[step] = nbytes
        self._bytes += nbytes

    def forget_oldest(self) -> None:
        while self._bytes > _KEPT_BYTES:
            step, nbytes = self._steps.popitem(last=False)
            step.values = None
            self._bytes -= nbytes


class Values:
    """Computes fake tensors' values. `macs_of` prices a step, to keep a replay quick."""

    def __init__(self, macs_of: Callable[[Call], int]) -> None:
        self.macs_of = macs_of
        # Apart, so that large values never push out the small ones that were computed from them.
        self._small, self._large = _Kept(), _Kept()
        self._seeds = 0
        self.gave_invented = False  # some that were asked for follow from an invented input

    def of(self, fake: Fake) -> tuple[Tensor, bool]:
        """Return a fake tensor's values, and whether drawn ones went into them."""
        layout, (step, slot) = fake.fx_layout, fake.fx_storage.contents
        with _torch.no_modes(), torch.no_grad():
            if (original := _original(step)) is not None:
                return _copied(original, layout), False
            if step.values is None and fake.fx_storage.nbytes > CAP_BYTES:
                if layout.info.nbytes > CAP_BYTES:
                    raise TooLarge(layout)
                generator = torch.Generator().manual_seed(layout.offset)
                return _draw(layout.dtype, layout.numel, generator, False).view(layout.shape), True
            if step.values is None:
                self._replay(step)
            assert step.values is not None
            value = view_of(step.values[slot], layout)
            self.gave_invented |= step.invented
            self._small.forget_oldest()
            self._large.forget_oldest()
            return value, step.drawn

    def is_cheap(self, fake: Fake, most_bytes: int) -> bool:
        """Whether a tensor is small, and only a few steps from known values."""
        trail = [fake.fx_storage.contents[0]]
        for step in trail:
            is_long = len(trail) + len(step.reads) > _CHEAP_STEPS
            if is_long or not step.known or _cost(step) > most_bytes:
                return False
            trail += [earlier for earlier, _ in step.reads]
        return 0 < fake.fx_layout.span <= most_bytes

    def follows_from_scalars(self, fake: Fake) -> bool:
        """Whether only known single numbers lie behind a tensor, as behind a count of steps."""
        pending = [fake.fx_storage.contents[0]]
        seen = set(pending)
        for step in pending:
            if step.values is not None and step.known:
                continue
            if not step.known or any(layout.numel > 1 for layout, _ in _slots(step)):
                return False
            new = {earlier: None for earlier, _ in step.reads if earlier not in seen}
            seen.update(new)
            pending += new
        return True

    def if_stated(self, fake: Fake, most_bytes: int) -> Tensor | None:
        """Return a tensor's values if they are cheap, and neither drawn nor invented."""
        if not self.is_cheap(fake, most_bytes):
            return None
        gave_invented, step = self.gave_invented, fake.fx_storage.contents[0]
        value, drawn = self.of(fake)
        self.gave_invented = gave_invented
        return None if drawn or step.invented else value

    def if_known(self, fake: Fake) -> Tensor | None:
        """Return a tensor's values unless drawn ones went into them. The answer steers nothing."""
        gave_invented = self.gave_invented
        value, drawn = self.of(fake)
        self.gave_invented = gave_invented
        return None if drawn else value

    def largest_if_cheap(self, fake: Fake, most_bytes: int) -> int | None:
        """Return the largest of some integers, if they are few and quick to compute."""
        if not self.is_cheap(fake, most_bytes):
            return None
        value = self.if_known(fake)
        with _torch.no_modes():
            return None if value is None else int(_unexpanded(value).max())

    def keep(self, step: Step) -> None:
        """Count a step's values against the bound. They can be computed again when dropped."""
        slots = _slots(step)
        if all(layout.stored is None for layout, _ in slots):
            nbytes = sum(nbytes for _, nbytes in slots)
            (self._small if nbytes <= _SMALL_BYTES else self._large).add(step, nbytes)

    def _macs(self, effect: Effect) -> int:
        return sum(map(self.macs_of, effect.kernels))

    def _plan(self, target: Step, thrifty: bool) -> set[Step] | None:
        """Choose the steps whose outputs to draw. None if only a thrifty plan fits the cap."""
        cuts: set[Step] = set()
        seen, queue = {target}, deque([target])
        nbytes, macs = _cost(target), 0
        while queue:
            step = queue.popleft()
            if step.effect is None or step.is_cut:
                continue
            own_macs = self._macs(step.effect)
            missing = {earlier: None for earlier, _ in step.reads if not _is_ready(earlier)}
            more = sum(_cost(earlier) for earlier in missing if earlier not in seen)
            is_over = nbytes + more > CAP_BYTES or macs + own_macs > CAP_MACS
            # Drawing a product's output spares both its weight and the whole trail behind it.
            is_product = own_macs > 0 and (thrifty or not step.known)
            if is_product or any(map(_is_large_unknown, missing)) or (is_over and thrifty):
                cuts.add(step)
            elif is_over:
                return None
            else:
                nbytes, macs = nbytes + more, macs + own_macs
                queue.extend(earlier for earlier in missing if earlier not in seen)
                seen.update(missing)
        return cuts

    def _replay(self, target: Step) -> None:
        cuts = self._plan(target, thrifty=False)
        for step in cuts if cuts is not None else self._plan(target, thrifty=True) or ():
            step.is_cut = True
        pending = [target]
        while pending:
            step = pending[-1]
            waiting = (
                []
                if step.is_cut
                else [earlier for earlier, _ in step.reads if not _is_ready(earlier)]
            )
            if waiting and step.values is None:
                pending.extend(waiting)
                continue
            if pending.pop().values is None:
                step.values = self._compute(step)
                self.keep(step)

    def _generator(self, step: Step) -> torch.Generator:
        if step.seed is None:
            step.seed, self._seeds = self._seeds, self._seeds + 1
        step.drawn = True
        return torch.Generator().manual_seed(step.seed)

    def _compute(self, step: Step) -> list[Tensor]:
        if isinstance(step, Source) and step.fetch is not None:
            return [_laid_out(step.fetch(), step.layout, 0)]
        if step.effect is not None and not step.is_cut:
            try:
                return self._run(step, step.effect)
            except (RuntimeError, IndexError, TypeError, ValueError, TooLarge):
                # No CPU kernel for this dtype, drawn operands that it refuses, or one too large.
                step.is_cut = True
        generator = self._generator(step)
        # A weight may be a variance or a scale, which must not be negative.
        positive = isinstance(step, Source)
        return [
            _draw(layout.dtype, -(-nbytes // layout.dtype.itemsize), generator, positive)
            for layout, nbytes in _slots(step)
        ]

    def _run(self, step: Step, effect: Effect) -> list[Tensor]:
        step.invented = any(earlier.invented for earlier, _ in step.reads)
        held: dict[int, Contents] = dict(zip(effect.reads, step.reads, strict=True))
        operands, written, writes = [], {}, set(effect.writes)
        for index, layout in enumerate(operands_of(effect.call)):
            if index in held:
                earlier, slot = held[index]
                value = _original(earlier)
                if value is not None and index not in writes:
                    operands.append(_operand_from(value, layout, effect))
                    continue
                if value is None:
                    assert earlier.values is not None
                    value = earlier.values[slot]
                step.drawn |= earlier.drawn
                if index in writes:
                    count = _size(earlier, slot) // value.element_size()
                    flat = value if _is_opaque(layout) else value.as_strided((count,), (1,))
                    value = written[index] = flat.clone()
                operands.append(view_of(value, layout))
            elif index in writes:
                written[index] = _blank(layout, 0)
                operands.append(view_of(written[index], layout))
            else:
                operands.append(torch.zeros((), dtype=layout.dtype).expand(layout.shape))
        generator = self._generator(step) if effect.is_random else None
        results: list[Tensor] = []
        template_of(run_for_real(effect.call, operands, generator), results)
        if "empty" in effect.call.name:
            results = [result.zero_() for result in results]
        values = [
            _laid_out(result, output.layout, output.nbytes) if output.nbytes else result
            for result, output in zip(results, effect.outputs, strict=True)
        ]
        # Outputs that are parts of one new storage, as those of `chunk` after a copy.
        for result, output in zip(results, effect.outputs, strict=True):
            if output.sibling is not None:
                first = effect.outputs[output.sibling]
                whole = _blank(first.layout, first.nbytes)
                if values[output.sibling].numel() != whole.numel():
                    view_of(whole, first.layout).copy_(results[output.sibling])
                    values[output.sibling] = whole
                view_of(values[output.sibling], output.layout).copy_(result)
        return values + [written[index] for index in effect.writes]


def _operand_from(original: Tensor, layout: Layout, effect: Effect) -> Tensor:
    """Return what a replayed call gets for a tensor of the user's."""
    if effect.kernels and all(kernel.name in _ROW_COPIES for kernel in effect.kernels):
        return view_of(original.detach(), layout)
    if min(layout.info.nbytes, layout.span) > CAP_BYTES:
        raise TooLarge(layout)
    return _copied(original, layout)


def _cost(step: Step) -> int:
    """Count the bytes that a step's values hold. Copies of the user's tensors do not last."""
    return 0 if _original(step) is not None else sum(nbytes for _, nbytes in _slots(step))


def _is_large_unknown(step: Step) -> bool:
    return isinstance(step, Source) and not step.known and step.layout.span > _SMALL_WEIGHT_BYTES
