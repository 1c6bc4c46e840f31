"""Where one axis of an input lies after each operation, or what has become of it.

While it is intact, an axis is a step: the element at the flat index i belongs to the sample
`i // step % size`. No reshape changes that, however it cuts the dimensions.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum
from math import prod
from typing import TypeAlias

from fxsum.checks.mistakes.dimensions import Dims, Use, chain_of, dims_of
from fxsum.shape_prop.record import Operand, Record
from fxsum.tracing.trace import Trace

Shape: TypeAlias = tuple[int, ...]
_RESHAPES = frozenset("view reshape flatten unflatten squeeze unsqueeze contiguous".split())
# With the rank of one sample.
_LAYERS = {"conv1d": 2, "conv2d": 3, "conv3d": 4, "max_pool2d": 3, "adaptive_avg_pool2d": 3}
_LAYERS |= dict.fromkeys(("linear", "batch_norm", "layer_norm", "group_norm", "rms_norm"), 1)


class Fate(Enum):
    """What became of an axis. Where two tensors meet, the later of these wins."""

    POOLED = 1  # reduced away; it mixes samples if it comes back to them
    UNKNOWN = 2
    PAIRED = 3  # each sample against each, as in attention's scores or a contrastive loss
    MIXED = 4
    FEATURES = 5  # a layer took it for features, so it is no batch


State: TypeAlias = "int | Fate | None"  # None for a tensor that does not depend on the input


def covered_dims(shape: Shape, step: int, size: int) -> list[int]:
    """List the dimensions along which the sample changes."""
    found, stride = [], 1
    for dim in reversed(range(len(shape))):
        if shape[dim] > 1 and stride % (step * size) and step % (stride * shape[dim]):
            found.append(dim)
        stride *= shape[dim]
    return found[::-1]


def has_own_dim(shape: Shape, step: int, size: int) -> bool:
    return [shape[dim] for dim in covered_dims(shape, step, size)] == [size]


def _is_torn(shape: Shape, step: int, size: int) -> bool:
    """Whether some dimension cuts samples into unequal parts, which no sound reshape does."""
    strides = (prod(shape[dim:]) for dim in range(1, len(shape)))
    return any(
        stride % edge and edge % stride for stride in strides for edge in (step, step * size)
    )


class Axis:
    """Follows one axis of an input through a trace."""

    def __init__(self, trace: Trace, port: int, dim: int, is_training: bool) -> None:
        tensor = trace.inputs[port].operand.tensor
        self.size, self._is_training = tensor.shape[dim], is_training
        self.is_features = dim == len(tensor.shape) - 1 and "float" in tensor.dtype
        self.is_folded = False  # a layer got rows that a reshape had cut across the samples
        # Rows of features may be one sequence or set, and attention over them is then meant.
        self._has_sequences = len(tensor.shape) > 1 + ("float" in tensor.dtype)
        self._states: dict[int, State | dict[Shape, State]] = {port: prod(tensor.shape[dim + 1 :])}
        states, known = self._states, dict[object, "State | dict[Shape, State]"]()
        for operation in trace.operations:
            given = []
            for operand in operation.operands:
                state = states.get(operand.source)
                is_plain = operand.writer <= operand.source and type(state) is not dict
                given.append(state if is_plain else self.of(operand))
            key = operation.operators, *given  # most operations have a twin
            if key not in known:
                known[key] = self._after(operation, given)  # type: ignore[arg-type]
            states[operation.number] = known[key]

    def of(self, operand: Operand) -> State:
        """Return the axis's state in an operand."""
        state = self._states.get(operand.source)
        if isinstance(state, dict):
            state = state.get(operand.tensor.shape, Fate.UNKNOWN)
        if operand.writer > operand.source and self._states.get(operand.writer) is not None:
            return Fate.UNKNOWN
        return state

    def _after(self, operation: Record, given: list[State]) -> State | dict[Shape, State]:
        if not operation.outputs or given.count(None) == len(given):
            return None
        if step := self._usual_step(operation, given):
            return step
        by_shape: dict[Shape, State] = {}
        for place, output in enumerate(operation.outputs):
            state = self._in_output(operation, given, place)
            by_shape[output.shape] = _merged([by_shape.get(output.shape), state])
        return by_shape if len(by_shape) > 1 else state

    def _usual_step(self, operation: Record, given: list[State]) -> int | None:
        """Answer quickly for a reshape, and for a layer whose first dimension is the axis."""
        first, shape = given[0], operation.outputs[0].shape
        if type(first) is not int or not shape or len(operation.outputs) > 1:
            return None
        before, label = operation.operands[0].tensor.shape, operation.label
        if label in _RESHAPES:
            return first if prod(shape) == prod(before) else None
        if label not in _LAYERS and (operation.family != "elementwise" or label == "einsum"):
            return None
        is_first = before[:1] == shape[:1] == (self.size,) and first * self.size == prod(before)
        is_alone = given.count(None) == len(given) - 1 or (shape == before and {*given} == {first})
        has_batch = len(before) == len(shape) > _LAYERS.get(label, 0)
        return prod(shape[1:]) if is_first and is_alone and has_batch else None

    def _in_output(self, operation: Record, given: list[State], place: int) -> State:
        shape = operation.outputs[place].shape
        if not shape or 0 in shape:
            return None  # a loss, or a statistic of the whole tensor
        if (each := dims_of(operation, place)) is not None:
            moved = (
                self._moved(state, operand.tensor.shape, dims, shape)
                for state, operand, dims in zip(given, operation.operands, each, strict=False)
            )
            is_product = operation.family == "linear" and shape == (self.size, self.size)
            if is_product and not any(operand.resident for operand in operation.operands):
                return Fate.PAIRED  # with another input's samples, perhaps
            is_weighting = operation.family == "linear" and int in map(type, given)
            if is_weighting and Fate.PAIRED in given and self._has_sequences and len(shape) > 2:
                return Fate.MIXED if prod(shape[:-2]) > 1 else Fate.PAIRED
            return _merged(moved)
        if (chain := chain_of(operation, place)) is None:
            return _merged(Fate.UNKNOWN if type(state) is int else state for state in given)
        state = given[0]
        for before, dims, after in chain:
            state = state if dims is None else self._moved(state, before, dims, after)
        return state

    def _moved(self, state: State, before: Shape, dims: Dims, after: Shape) -> State:
        """Return the state in a result, given what becomes of each dimension of an operand."""
        if state is Fate.MIXED and before[:1] == (self.size,) and dims[0] is Use.REDUCED:
            return Fate.POOLED  # as in attention over a set
        if not isinstance(state, int):
            return state
        is_first = before[:1] == after[:1] == (self.size,) and state * self.size == prod(before)
        if is_first and dims[0] == 0:
            return prod(after[1:])
        covered = covered_dims(before, state, self.size)
        targets = [dims[dim] for dim in covered]
        if uses := [target for target in targets if isinstance(target, Use)]:
            return self._used(uses[0], state, before, covered, dims)
        places = [target for target in targets if isinstance(target, int)]
        sizes = [before[dim] for dim in covered]
        if not places or [after[place] for place in places] != sizes:
            return Fate.UNKNOWN
        if places != sorted(places) or prod(after[places[0] : places[-1] + 1]) != prod(sizes):
            return Fate.MIXED if _is_torn(before, state, self.size) else Fate.UNKNOWN
        step, rest = divmod(state * prod(after[places[-1] + 1 :]), prod(before[covered[-1] + 1 :]))
        return Fate.UNKNOWN if rest else step

    def _used(self, use: Use, step: int, shape: Shape, covered: Sequence[int], dims: Dims) -> State:
        """Return the fate of an axis along which an operation works."""
        if use is Use.UNKNOWN:
            return Fate.UNKNOWN
        if not has_own_dim(shape, step, self.size):
            # Another dimension of the batch's size is what the code takes for the batch.
            has_decoy = any(
                size == self.size and isinstance(dim, int)
                for size, dim in zip(shape[:2], dims, strict=False)
            )
            is_packed = use in (Use.ATTENDED, Use.NORMALISED) and len(covered) == 1
            if use is Use.WEIGHTED and len(covered) > 1 and dims[covered[0]] == 0:
                self.is_folded |= self._has_sequences or _is_torn(shape, step, self.size)
                has_decoy |= self.is_folded
            is_wrong = _is_torn(shape, step, self.size) or (has_decoy and not is_packed)
            if is_wrong and use is not Use.PICKED:
                return Fate.MIXED
            return Fate.FEATURES if use is Use.WEIGHTED and len(covered) == 1 else Fate.UNKNOWN
        if use in (Use.ATTENDED, Use.STEPPED):
            batch = shape[0] if use is Use.ATTENDED and covered[0] else prod(shape[:2]) // self.size
            return Fate.MIXED if self._has_sequences and batch > 1 else Fate.FEATURES
        if use is Use.REDUCED:  # in training, this may be a batch norm that is written out
            return None if self._is_training else Fate.POOLED
        return Fate.MIXED if use is Use.NORMALISED else Fate.FEATURES


def _merged(states: Iterable[State]) -> State:
    """Return the state of a tensor that is computed from tensors in these states."""
    distinct = set(states) - {None}
    if len(distinct) < 2:
        return distinct.pop() if distinct else None
    fates = [state for state in distinct if isinstance(state, Fate)]
    worst = max(fates, key=lambda fate: fate.value, default=Fate.PAIRED)
    return Fate.MIXED if worst is Fate.POOLED else worst
