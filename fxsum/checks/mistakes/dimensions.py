"""What an operation does with each dimension of its operands."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum, auto
from typing import TypeAlias

from fxsum import _torch
from fxsum.fake.history import Call
from fxsum.fake.layout import Layout
from fxsum.fake.operators import traits_of
from fxsum.shape_prop.record import Record, record_of


class Use(Enum):
    WEIGHTED = auto()  # summed with weights, or with a window
    REDUCED = auto()
    NORMALISED = auto()  # each element depends on the others, as under softmax
    ATTENDED = auto()
    STEPPED = auto()  # by a recurrent layer
    PICKED = auto()  # one index is taken
    UNKNOWN = auto()


# For each dimension of an operand, the result's dimension that it becomes, or how it is used up.
Dims: TypeAlias = "tuple[int | Use, ...]"
# An operator's operand's shape, its `Dims` or None for a reshape, and its result's shape.
Link: TypeAlias = "tuple[tuple[int, ...], Dims | None, tuple[int, ...]]"

# These leave every element where it is in row-major order. Batch norm mixes samples by design.
_IN_ORDER = frozenset(
    """
    view _unsafe_view unsqueeze squeeze squeeze_ unsqueeze_ clone _to_copy detach alias
    native_dropout native_batch_norm tril triu
    """.split()
)
_REDUCTIONS = frozenset(
    "sum mean amax amin max min prod var std var_mean logsumexp linalg_vector_norm".split()
    + "argmax argmin any all".split()
)
_ALONG = {
    **dict.fromkeys(("_softmax", "_log_softmax", "_safe_softmax"), Use.NORMALISED),
    **dict.fromkeys(("cumsum", "cumprod", "sort", "topk", "glu"), Use.UNKNOWN),
    **dict.fromkeys(("slice", "split", "split_with_sizes", "unsafe_split"), Use.UNKNOWN),
}
_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm")


def _aligned(rank: int, result_rank: int) -> Dims:
    return tuple(range(result_rank - rank, result_rank))


def _using(rank: int, used: Iterable[int], use: Use, keeps_rank: bool = True) -> Dims:
    """Map dimensions in order, except that some are used up."""
    gone = {dim % rank for dim in used}
    kept = [dim for dim in range(rank) if keeps_rank or dim not in gone]
    return tuple(use if dim in gone else kept.index(dim) for dim in range(rank))


def _short_name(call: Call) -> str:
    return call.name.removeprefix("aten::")


def _is_elementwise(call: Call) -> bool:
    return isinstance(call.op, _torch.OpOverload) and traits_of(call.op).is_elementwise


def _of_operator(call: Call, before: tuple[int, ...], after: tuple[int, ...]) -> Dims | None:
    """Return what an operator does with its first operand, or None if there is no rule for it."""
    name, rank = _short_name(call), len(before)
    if name == "expand" or _is_elementwise(call):
        return _aligned(rank, len(after))
    if name in ("t", "transpose", "permute"):
        order = list(call.args[1] if name == "permute" else range(rank))
        if name != "permute":
            first, second = call.args[1:] or (0, -1)
            order[first], order[second] = order[second], order[first]
        return tuple([dim % rank for dim in order].index(dim) for dim in range(rank))
    if name in ("select", "unbind"):
        use = Use.PICKED if name == "select" else Use.UNKNOWN
        return _using(rank, [call.argument("dim")], use, keeps_rank=False)
    if name in _ALONG:
        dim = call.argument("dim")
        if name == "slice" and after[dim] in (1, before[dim]):
            return _using(rank, [dim] if after[dim] < before[dim] else [], Use.PICKED)
        return _using(rank, [dim], _ALONG[name])
    if name in _REDUCTIONS and "dim" in traits_of(call.op).parameters:
        dims = call.argument("dim")
        dims = [dims] if isinstance(dims, int) else dims or range(rank)
        return _using(rank, dims, Use.REDUCED, keeps_rank=len(after) == rank)
    if name in ("native_layer_norm", "rms_norm"):
        count = call.args[1] if name == "rms_norm" else len(call.args[1])
        return _using(rank, range(-count, 0), Use.WEIGHTED)
    if name in ("convolution", "native_group_norm"):
        return _using(rank, range(1, rank), Use.WEIGHTED)
    if "pool" in name or name.startswith("upsample"):
        count = next((count for count in (1, 2, 3) if f"{count}d" in name), rank)
        return _using(rank, range(-count, 0), Use.WEIGHTED)
    if "pad" in name and len(after) == rank:
        return _using(rank, (dim for dim in range(rank) if before[dim] != after[dim]), Use.UNKNOWN)
    return None


def chain_of(operation: Record, place: int) -> list[Link] | None:
    """Follow the first operand through an operation's operators to one of its results.

    Return None unless each operator has a rule and takes what the one before it gave.
    """
    shape, links = operation.operands[0].tensor.shape, list[Link]()
    for call in operation.operators:
        first = call.args[0] if call.args else None
        if not isinstance(first, Layout):
            continue  # it makes a constant
        if first.shape != shape or not shape or not call.outputs:
            return None
        is_last = call is operation.operators[-1] and place < len(call.outputs)
        after = call.outputs[place if is_last else 0].shape
        dims = None
        if _short_name(call) not in _IN_ORDER and not (dims := _of_operator(call, shape, after)):
            return None
        links.append((shape, dims, after))
        shape = after
    return links if shape == operation.outputs[place].shape else None


def _of_product(ranks: list[int], result_rank: int) -> list[Dims] | None:
    *added, left, right = ranks
    if min(left, right) < 2:
        return None
    rows, columns = _aligned(left, result_rank), _aligned(right, result_rank)
    return [
        *(_aligned(rank, result_rank) for rank in added),
        (*rows[:-1], Use.WEIGHTED),
        (*columns[:-2], Use.WEIGHTED, columns[-1]),
    ]


def _of_einsum(operation: Record, ranks: list[int]) -> list[Dims] | None:
    first = operation.operands[0].node
    nodes = (node for node in (first.users if first else ()) if record_of(node) is operation)
    equation = next((node.args[0] for node in nodes), None)
    if not isinstance(equation, str) or "->" not in equation or "." in equation:
        return None
    terms, _, result = equation.replace(" ", "").partition("->")
    each: list[Dims] = [
        tuple(result.index(letter) if letter in result else Use.WEIGHTED for letter in term)
        for term in terms.split(",")
    ]
    return each if list(map(len, each)) == ranks else None


def _of_recurrent(operation: Record, ranks: list[int], place: int) -> list[Dims] | None:
    if ranks[0] != 3 or not any(call.name == "fxsum::recurrent" for call in operation.operators):
        return None
    is_batch_first = operation.operators[-1].name == "aten::transpose"
    batch = 0 if is_batch_first and not place else 1
    data: Dims = (batch, Use.STEPPED) if is_batch_first else (Use.STEPPED, batch)
    states: Dims = Use.UNKNOWN, batch, Use.WEIGHTED
    others = (states if rank == 3 else (Use.UNKNOWN,) * rank for rank in ranks[1:])
    return [(*data, Use.WEIGHTED), *others]


def dims_of(operation: Record, place: int) -> list[Dims] | None:
    """Return the `Dims` of each operand whose values reach a result, for the operations that
    combine several. Return None for any other.
    """
    ranks = [len(operand.tensor.shape) for operand in operation.operands]
    label, rank, calls = operation.label, len(operation.outputs[place].shape), operation.operators
    if operation.family == "view":
        return None
    unknown: list[Dims] = [(Use.UNKNOWN,) * each for each in ranks]
    if label.endswith("_like") or label.startswith("new_"):
        return []
    if label == "linear":
        return [_using(ranks[0], [-1], Use.WEIGHTED), *unknown[1:]]
    if label == "normalize" and calls[0].name == "aten::linalg_vector_norm":
        return [_using(rank, calls[0].argument("dim") or range(rank), Use.NORMALISED)]
    if label in _PRODUCTS:
        return _of_product(ranks, rank) or unknown
    if label == "einsum":
        return _of_einsum(operation, ranks) or unknown
    if label == "embedding" and "int" in operation.operands[0].tensor.dtype:
        return [tuple(range(ranks[0])), *unknown[1:]]
    if operation.function == "scaled_dot_product_attention" and ranks[:3] == [rank] * 3:
        keys = (*range(rank - 2), Use.ATTENDED, Use.WEIGHTED)
        masks = ((*_aligned(each, rank)[:-1], Use.UNKNOWN) for each in ranks[3:])
        return [_using(rank, [-1], Use.WEIGHTED), keys, keys, *masks]
    if operation.family == "recurrent":
        return _of_recurrent(operation, ranks, place) or unknown
    if calls and calls[-1].name in ("aten::cat", "aten::stack") and label in ("cat", "stack"):
        dim = calls[-1].argument("dim") % rank
        if label == "stack":
            return [tuple(other for other in range(rank) if other != dim)] * len(ranks)
        return [_using(rank, [dim], Use.UNKNOWN)] * len(ranks) if {*ranks} == {rank} else unknown
    is_masking = label in ("masked_fill", "where") or "dropout" in label
    if is_masking or (
        calls and all(map(_is_elementwise, calls)) and operation.family != "movement"
    ):
        return [_aligned(each, rank) for each in ranks]
    return None
