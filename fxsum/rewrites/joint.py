"""The joint graph of a forward and a backward pass, as torch.compile's partitioner is given it.

Views are left out, a write in place makes a new value, and equal values are computed once.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Literal

from fxsum import _torch
from fxsum.costs.registry import Prices
from fxsum.fake.history import Call
from fxsum.fake.operators import traits_of
from fxsum.rewrites.timeline import made_in
from fxsum.tracing.dataflow import Access
from fxsum.tracing.trace import Trace

# A "library" kernel is called as it is. All others are fused, though the partitioner counts on that
# only for the "cheap" ones, which it may recompute, and for the "random" ones.
Sort = Literal["library", "cheap", "random", "other"]

_LIBRARY_FAMILIES = ("linear", "convolution", "attention", "recurrent", "collective", "other")
_CHEAP_FAMILIES = ("elementwise", "normalization", "creation")
_UNFUSED = frozenset("sort topk histc bincount nonzero _ctc_loss _ctc_loss_backward".split())
_CHEAP = frozenset(
    """
    clone copy _to_copy index _unsafe_index index_select gather tril triu roll repeat
    upsample_nearest2d sum mean var std var_mean amax max min argmax any logsumexp norm
    linalg_vector_norm nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
    mse_loss mse_loss_backward native_dropout_backward
    """.split()
)
_SOFTMAXES = ("_softmax", "_log_softmax", "_safe_softmax")
# These take their second operand only for its shape.
_SHAPED_BY_THE_INPUT = (
    "nll_loss_backward",
    "nll_loss2d_backward",
    "max_pool2d_with_indices_backward",
    "max_pool3d_with_indices_backward",
)
# fxsum's own operators, and the results that CUDA's backward kernels read besides their operands.
_READ_AGAIN = {"attention": slice(None), "rms_norm": slice(1, None), "recurrent": slice(-1, None)}


@dataclass(eq=False, slots=True)
class Value:
    """What a storage holds between two writes."""

    block: int
    nbytes: int
    maker: Operator | None = None  # None for an input, a weight or a buffer
    readers: list[Operator] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Operator:
    name: str
    sort: Sort
    access: Access
    order: int
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)

    @property
    def is_forward(self) -> bool:
        return self.access.during == "forward"


def _short_name(call: Call) -> str:
    return call.name.partition("::")[2].removesuffix("_")


def _sort_of(prices: Prices, call: Call) -> Sort:
    price, name = prices.of_operator(call), _short_name(call)
    if price.macs or price.family in _LIBRARY_FAMILIES or name in _UNFUSED:
        return "library"
    if not isinstance(call.op, _torch.OpOverload) or not call.name.startswith(("aten", "fxsum")):
        return "library"
    if traits_of(call.op).is_random:
        return "random"
    return "cheap" if price.family in _CHEAP_FAMILIES or name in _CHEAP else "other"


class JointGraph:
    """The operators of a trace in order. `lasting` has the blocks that outlive the compiled code.

    A value that only the compiler's decompositions have gets a block past the timeline's end.
    """

    def __init__(self, trace: Trace, prices: Prices, lasting: Container[int]) -> None:
        self.operators: list[Operator] = []
        self._trace, self._lasting = trace, lasting
        self._sort_of = cache(lambda call: _sort_of(prices, call))
        self._written = {block for access in trace.dataflow for block in access.writes}
        self._values: dict[int, Value] = {}  # the latest of each block
        self._twins: dict[tuple[object, ...], list[Value]] = {}
        self._masks: dict[Value, Value] = {}  # of a ReLU's result
        self._read_again: dict[tuple[str, Value], list[Value]] = {}
        self._new_blocks = count(len(trace.timeline) + 1)
        for access in trace.dataflow:
            self._add(access)
        self._drop_dead_code()

    def _value(self, block: int) -> Value:
        if block not in self._values:
            is_input = block in self._trace.callers_blocks
            self._values[block] = Value(block, self._trace.timeline[block][1] if is_input else 0)
        return self._values[block]

    def _append(
        self, name: str, sort: Sort, access: Access, inputs: list[Value], outputs: list[Value]
    ) -> None:
        operator = Operator(name, sort, access, len(self.operators), inputs, outputs)
        for value in outputs:
            value.maker = operator
        self.operators.append(operator)

    def _inputs(self, name: str, access: Access) -> list[Value]:
        inputs = [self._value(block) for block, _ in access.reads]
        if name in _SHAPED_BY_THE_INPUT:
            del inputs[1]
        elif name == "threshold_backward":
            inputs[1] = self._masks.get(inputs[1], inputs[1])
        elif name.endswith("_backward"):
            for value in inputs[:2]:
                inputs += self._read_again.get((name.removesuffix("_backward"), value), ())
        return inputs

    def _add(self, access: Access) -> None:
        name, sort = _short_name(access.call), self._sort_of(access.call)
        inputs = self._inputs(name, access)
        if name == "cat" and len(set(inputs)) == 1:  # Inductor makes that a broadcast
            sort = "cheap"
        outputs = [Value(*made) for made in made_in(self._trace, access.start, access.stop)]
        blocks = [value.block for value in outputs]
        is_private = not any(it in self._written or it in self._lasting for it in blocks)
        if sort in ("cheap", "other") and is_private and not access.writes:
            twins = self._twins.setdefault((access.call, access.during, *inputs), outputs)
            if twins is not outputs:
                self._values.update(zip(blocks, twins, strict=True))
                return
        outputs += [Value(block, self._value(block).nbytes) for block in access.writes]
        self._values.update((value.block, value) for value in outputs)
        if outputs:
            self._decompose(name, sort, access, inputs, outputs)

    def _decompose(
        self, name: str, sort: Sort, access: Access, inputs: list[Value], outputs: list[Value]
    ) -> None:
        """Append an operator, with those parts of it that the partitioner can save in its place."""
        if name in _SOFTMAXES and (result := access.call.output).numel:
            rows = result.numel // (result.shape or (1,))[access.call.args[1]]
            totals = Value(next(self._new_blocks), 2 * 4 * rows)  # a float32 maximum and a sum
            self._append("amax", "cheap", access, inputs, [totals])
            inputs = [*inputs, totals]
        elif name == "native_dropout":
            self._append("rand", "random", access, [], outputs[1:])
            sort, inputs, outputs = "cheap", inputs + outputs[1:], outputs[:1]
        elif name in ("max_pool2d_with_indices", "max_pool3d_with_indices"):
            outputs[1].nbytes //= 8  # offsets within the window, in place of int64 indices
        elif name in _READ_AGAIN and access.call.name.startswith("fxsum"):
            masks = inputs[3:] if name == "attention" else []
            hidden = outputs[_READ_AGAIN[name]] + masks
            self._read_again.setdefault((name, inputs[0]), []).extend(hidden)
        self._append(name, sort, access, inputs, outputs)
        if name == "relu" and access.during == "forward":
            mask = self._masks[outputs[0]] = Value(next(self._new_blocks), access.call.output.numel)
            self._append("le", "cheap", access, outputs, [mask])

    def is_result(self, value: Value) -> bool:
        """Whether a value leaves the compiled code, as an output or a gradient does."""
        if self._values.get(value.block) is not value or value.maker is None:
            return False
        is_unread = value.maker.access.during == "backward" and not value.readers
        return is_unread or value.block in self._lasting or value.block < 0

    def _drop_dead_code(self) -> None:
        """Keep the operators that lead to a result, and give each value its readers, last first."""
        live = []
        for operator in reversed(self.operators):
            is_used = any(value.readers or self.is_result(value) for value in operator.outputs)
            if is_used or operator.sort == "library":
                live.append(operator)
                for value in dict.fromkeys(operator.inputs):
                    value.readers.append(operator)
        self.operators = live[::-1]

    def forward_values(self) -> Iterator[Value]:
        return (value for it in self.operators if it.is_forward for value in it.outputs)
