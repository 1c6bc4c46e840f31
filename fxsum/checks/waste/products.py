"""Matrix products that leave the tensor cores idle, and waits for the GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from fxsum.checks.waste.registry import Dag, Edit, Waste, waste
from fxsum.dag.kernels import ALIGNED, HALVES, HOST_SYNC, Kernel, Product
from fxsum.errors import named

_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum")
_MULTIPLE = 8
_NARROWEST = 32  # a narrower side is a count of classes or channels, and costs next to nothing
_FEWEST_MACS, _FEWEST_ROWS = 10**7, 16
_LEAST_SHARE = 0.02  # of the MACs, for unaligned layers of one width
_LEAST_TIME = 0.1  # of the whole time, for products in float32
_MOST_WAITING = 0.4
_FEWEST_READS = 3


def _changed(dag: Dag, numbers: list[int], change: Callable[[Kernel], Kernel], edit: Edit) -> None:
    for number in numbers:
        node = dag.nodes[number]
        edit.kernels[number] = (
            [*map(change, node["kernels"])],
            [*map(change, node["backward_kernels"])],
        )


def _is_float32(kernel: Kernel) -> bool:
    detail = kernel.detail
    return kernel.dtype == "float32" and isinstance(detail, Product) and not detail.compute_format


def _in_tf32(kernel: Kernel) -> Kernel:
    if not (_is_float32(kernel) and isinstance(kernel.detail, Product)):
        return kernel
    return kernel._replace(detail=kernel.detail._replace(compute_format="tf32"))


def _in_float16(kernel: Kernel) -> Kernel:
    return kernel._replace(dtype="float16") if _is_float32(kernel) else kernel


@waste("float32-products")
def float32_products(dag: Dag) -> Iterator[Waste]:
    """Find products in float32 whose arithmetic takes much of the time on a GPU."""
    estimate, nodes = dag.measurements.estimate, dag.nodes
    if estimate is None or not estimate.seconds or not (gpu := dag.gpu):
        return
    waiting = sum(node["seconds"] for node in nodes if node["bound"] == "launches")
    if waiting > _MOST_WAITING * estimate.seconds:
        return  # Python sets the pace
    found = [at for at in dag.named(*_PRODUCTS) if any(map(_is_float32, nodes[at]["kernels"]))]
    slow = [at for at in found if nodes[at]["bound"] == "compute"]
    if sum(nodes[at]["seconds"] for at in slow) < _LEAST_TIME * estimate.seconds:
        return
    costliest = max(slow, key=lambda at: nodes[at]["seconds"])
    start = "matrix products run in float32, without tensor cores."
    if (gpu.tf32_tflops or 0) > gpu.float32_tflops:
        remedy = 'Call torch.set_float32_matmul_precision("high") for TF32, or use bfloat16.'
        yield Waste(costliest, f"{start} {remedy}", partial(_changed, dag, found, _in_tf32))
    elif (gpu.float16_tflops or 0) > gpu.float32_tflops:
        remedy = f"Use float16, which {named('autocast', repr('fp16'))} measures."
        yield Waste(costliest, f"{start} {remedy}", partial(_changed, dag, found, _in_float16))


def _aligned(kernel: Kernel) -> Kernel:
    if not isinstance(kernel.detail, Product):
        return kernel
    return kernel._replace(detail=kernel.detail._replace(alignment=ALIGNED))


@waste("unaligned")
def unaligned(dag: Dag) -> Iterator[Waste]:
    """Find costly linear layers in half precision that have a width which is no multiple of 8."""
    by_width: dict[int, list[int]] = defaultdict(list)
    for number in dag.named("linear", "addmm"):
        for kernel in dag.nodes[number]["kernels"]:
            sizes = kernel.detail
            if isinstance(sizes, Product) and sizes.alignment < ALIGNED and kernel.dtype in HALVES:
                odd = [width for width in (sizes.columns, sizes.inner) if width % _MULTIPLE]
                if odd and max(odd) > _NARROWEST and sizes.rows > _FEWEST_ROWS:
                    by_width[max(odd)].append(number)
    for width, numbers in by_width.items():
        macs = sum(dag.nodes[number]["macs"] for number in numbers)
        if macs >= max(_FEWEST_MACS, _LEAST_SHARE * dag.measurements.totals.macs):
            message = (
                f"a width of {width:,} is no multiple of {_MULTIPLE}, which slows tensor cores. "
                f"Pad it to {width + -width % _MULTIPLE:,}."
            )
            yield Waste(numbers[0], message, partial(_changed, dag, numbers, _aligned))


@waste("host-sync")
def host_sync(dag: Dag) -> Iterator[Waste]:
    """Find a line that makes Python wait for an activation again and again."""
    by_source: dict[str, list[int]] = defaultdict(list)
    for number, node in enumerate(dag.nodes):
        if node["kernels"] and node["kernels"][-1] == HOST_SYNC:
            by_source[node["source"]].append(number)
    message = (
        "Python reads a value, and each time waits for the GPU to catch up. Keep it as a tensor, "
        "and read all of them after the call."
    )
    for numbers in by_source.values():
        if len(numbers) >= _FEWEST_READS and _follows_a_weight(dag, numbers[-1]):
            yield from (Waste(at, message, partial(_without_sync, dag, at)) for at in numbers)


def _follows_a_weight(dag: Dag, number: int) -> bool:
    """Whether a tensor is sure to be on the GPU. Lengths and coin flips may be on the CPU."""
    pending, seen = [number], {number}
    for each in pending:
        if dag.nodes[each]["weights"]:
            return True
        pending += [source for source in dag.sources[each] if source not in seen]
        seen.update(dag.sources[each])
    return False


def _without_sync(dag: Dag, number: int, edit: Edit) -> None:
    node = dag.nodes[number]
    kept = [kernel for kernel in node["kernels"] if kernel != HOST_SYNC]
    edit.kernels[number] = kept, node["backward_kernels"]
