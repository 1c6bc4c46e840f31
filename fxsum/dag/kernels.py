"""Kernels: operators as a GPU would run them, and functions that make one from its sizes."""

from __future__ import annotations

from math import gcd
from typing import Literal, NamedTuple, TypeAlias

from fxsum.plans.mesh import Axis

Family = Literal[
    "linear",  # matrix products, with or without weights
    "convolution",
    "attention",
    "recurrent",
    "embedding",
    "normalization",  # softmax too
    "pooling",  # resampling too
    "elementwise",
    "reduction",
    "movement",  # copies, casts, concatenation, indexing
    "view",
    "creation",
    "collective",  # between devices
    "other",
]
# How a kernel walks its operands: all as one array, the same with several dtypes, along one
# dimension, or across each other.
KernelLayout = Literal["flat", "casting", "strided", "transposed", "channels first"]
CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"]
# What both operands are rounded to where the GPU has a rate for it; "" for the kernel's dtype.
ComputeFormat = Literal["", "tf32", "fp8", "fp4", "int8", "float32", "float16", "bfloat16"]

HALVES = ("float16", "bfloat16")
ALIGNED = 16  # the bytes of the widest load, at which tensor cores want rows to start
_ELEMENT_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "fp8": 1}


class Product(NamedTuple):
    """Products of a rows×inner matrix and an inner×columns one, as many as `matrices`."""

    matrices: int
    rows: int
    columns: int
    inner: int
    weight_format: str = ""  # that the right operand is stored in, if it is quantised
    compute_format: ComputeFormat = ""
    is_grouped: bool = False  # each matrix is an expert, and `rows` is their mean
    alignment: int = ALIGNED  # the bytes that the rows of all three matrices start at multiples of


class Convolution(NamedTuple):
    """A convolution, or one of its gradients. The channels are those of one group."""

    groups: int
    positions: int  # of the output, in the whole batch
    out_channels: int
    in_channels: int
    window: int  # its elements
    compute_format: ComputeFormat = ""
    stride: int = 1  # the product over the axes


class Recurrence(NamedTuple):
    """The products of a recurrent layer, which run one step after another."""

    steps: int  # of all layers and directions
    rows: int
    columns: int
    inner: int
    compute_format: ComputeFormat = ""


class Attention(NamedTuple):
    """Fused attention. `queries` and `keys` are those of one sequence."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    key_width: int
    value_width: int
    is_causal: bool = False
    has_mask: bool = False  # a tensor that is added to the scores, and skips no work
    computed_share: float = 1.0  # of the scores; a causal mask, a window or a block mask skips some
    compute_format: ComputeFormat = ""


class Collective(NamedTuple):
    """An exchange between devices."""

    kind: CollectiveKind
    nbytes: int  # of the whole tensor; for `all_to_all` and `send`, of one device's
    devices: int
    reach: int  # the consecutive devices that they are spread evenly among
    overlaps: bool = False  # it runs beside the computation
    is_once: bool = False  # it runs only with a step's last micro-batch
    is_direct: bool = False  # a serving engine's, which reads peers' memory where that is faster
    axis: Axis = "data"  # the kind of parallelism that it serves

    @property
    def moved_bytes(self) -> int:
        """What one device sends: all but its own part, and in an all-reduce that twice."""
        if self.kind == "send":
            return self.nbytes
        passes = 2 if self.kind == "all_reduce" else 1
        return passes * self.nbytes * (self.devices - 1) // self.devices


class Rows(NamedTuple):
    """The rows that a layer norm, a softmax or an interpolation works on, each by itself."""

    rows: int
    length: int


Detail: TypeAlias = Product | Convolution | Recurrence | Attention | Collective | Rows


class Kernel(NamedTuple):
    """One operator as a GPU would run it: all that its time follows from."""

    name: str  # the operator's, without a namespace
    family: Family
    dtype: str = ""  # of its activations
    macs: int = 0  # that it executes, so under a causal mask about half of those that are counted
    flops: int = 0  # besides
    read_bytes: int = 0
    written_bytes: int = 0
    layout: KernelLayout = "flat"
    detail: Detail | None = None

    @property
    def moved_bytes(self) -> int:
        """What a device sends to others."""
        return self.detail.moved_bytes if isinstance(self.detail, Collective) else 0


# Python waits until the GPU has finished, to read a value or a size.
HOST_SYNC = Kernel("host_sync", "movement")


class Packing(NamedTuple):
    """How a quantised weight is stored and multiplied."""

    format: str  # such as "int4" or "fp8"
    element_bytes: float  # with its share of the scales
    compute_format: ComputeFormat = ""  # "" if only the weight is quantised


def product(
    rows: int,
    columns: int,
    inner: int,
    dtype: str = "bfloat16",
    *,
    matrices: int = 1,
    packing: Packing | None = None,
) -> Kernel:
    """Make a linear layer's kernel: `rows` tokens, `inner` inputs and `columns` outputs."""
    size = _ELEMENT_BYTES[dtype]
    format, weight_size, compute_format = packing or Packing("", size)
    alignment = gcd(columns * size, inner * size, ALIGNED)
    return Kernel(
        "mm",
        "linear",
        dtype,
        macs=matrices * rows * columns * inner,
        read_bytes=round(matrices * inner * (rows * size + columns * weight_size)),
        written_bytes=matrices * rows * columns * size,
        detail=Product(matrices, rows, columns, inner, format, compute_format, False, alignment),
    )


def visited_experts(experts: int, rows: int) -> int:
    """Count the experts that get at least one of `rows` tokens, if each picks one at random."""
    return max(round(experts * (1 - (1 - 1 / experts) ** rows)), 1)


def grouped_product(
    rows: int,
    columns: int,
    inner: int,
    dtype: str = "bfloat16",
    *,
    experts: int,
    packing: Packing | None = None,
) -> Kernel:
    """Make one layer of a device's `experts`, which share `rows` rows: tokens times top-k."""
    size, visited = _ELEMENT_BYTES[dtype], visited_experts(experts, rows)
    format, weight_size, compute_format = packing or Packing("", size)
    return Kernel(
        "_grouped_mm",
        "linear",
        dtype,
        macs=rows * columns * inner,
        read_bytes=round(inner * (rows * size + visited * columns * weight_size)),
        written_bytes=rows * columns * size,
        detail=Product(visited, -(-rows // visited), columns, inner, format, compute_format, True),
    )


def expert_layer(
    tokens: int,
    hidden: int,
    ffn: int,
    dtype: str = "bfloat16",
    *,
    experts: int,
    top_k: int,
    devices: int = 1,
    packing: Packing | None = None,
) -> list[Kernel]:
    """Make one device's kernels for gated experts, from sorting the tokens to summing the results.

    The `experts` are spread whole over `devices`, which all see the `tokens`.
    """
    size, picks = _ELEMENT_BYTES[dtype], tokens * top_k
    rows, own = -(-picks // devices), -(-experts // devices)
    return [
        elementwise(4 * picks, 4 * picks),
        grouped_product(rows, 2 * ffn, hidden, dtype, experts=own, packing=packing),
        elementwise(2 * rows * ffn * size, rows * ffn * size),
        grouped_product(rows, hidden, ffn, dtype, experts=own, packing=packing),
        elementwise(picks * hidden * size, tokens * hidden * size),
    ]


def causal_share(queries: int, keys: int, window: int | None = None) -> float:
    """Return the share of scores left if the queries are the last keys, and each sees `window`."""

    def up_to(length: int) -> int:
        seen = min(length, window or length)
        return seen * (seen + 1) // 2 + (length - seen) * seen

    return (up_to(keys) - up_to(max(keys - queries, 0))) / max(queries * keys, 1)


def attention(
    batch: int,
    queries: int,
    keys: int,
    dtype: str = "bfloat16",
    *,
    heads: int,
    kv_heads: int,
    key_width: int,
    value_width: int | None = None,
    is_causal: bool = True,
    window: int | None = None,
    cache_dtype: str | None = None,
) -> Kernel:
    """Make the forward kernel of attention. `keys` includes the new tokens, which are `queries`.

    A prefill has as many queries as keys, and a decoding step one. `cache_dtype` may be "fp8".
    """
    value_width = value_width or key_width
    keys = min(keys, queries + window - 1) if window else keys
    share = causal_share(queries, keys, window) if is_causal else 1.0
    scores, widths = round(batch * heads * queries * keys * share), key_width + value_width
    query_bytes = batch * heads * queries * _ELEMENT_BYTES[dtype]
    cache_bytes = batch * kv_heads * keys * widths * _ELEMENT_BYTES[cache_dtype or dtype]
    sizes = batch, heads, kv_heads, queries, keys, key_width, value_width
    return Kernel(
        "attention",
        "attention",
        dtype,
        macs=scores * widths,
        flops=5 * scores,
        read_bytes=query_bytes * key_width + cache_bytes,
        written_bytes=query_bytes * value_width,
        detail=Attention(*sizes, is_causal, False, share, "fp8" if cache_dtype == "fp8" else ""),
    )


def elementwise(read_bytes: int, written_bytes: int) -> Kernel:
    """Make one pass over contiguous memory, such as an activation or a fused norm."""
    return Kernel("pass", "elementwise", read_bytes=read_bytes, written_bytes=written_bytes)


def collective(
    kind: CollectiveKind,
    nbytes: int,
    devices: int,
    reach: int | None = None,
    *,
    overlaps: bool = False,
    is_once: bool = False,
    is_direct: bool = False,
    axis: Axis = "data",
) -> Kernel:
    """Make a collective among `devices`, which are neighbours unless spread among `reach`."""
    detail = Collective(kind, nbytes, devices, reach or devices, overlaps, is_once, is_direct, axis)
    return Kernel(kind, "collective", read_bytes=nbytes, detail=detail)


def collective_kind(operator: str) -> CollectiveKind:
    """Return the kind that moves as many bytes as one of torch's collective operators."""
    name = operator.replace("_", "")
    if name.startswith("allreduce"):
        return "all_reduce"
    if name.startswith("alltoall"):
        return "all_to_all"
    if name in ("send", "recv"):
        return "send"
    return "reduce_scatter" if name.startswith("reduce") else "all_gather"
