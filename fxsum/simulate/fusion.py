"""The kernels that are left once a compiler has fused the work between matrix products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod

from fxsum.dag.kernels import HALVES, Kernel
from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Node, Work


def _stays(kernel: Kernel) -> bool:
    """Whether it is a library's kernel, which nothing is fused into."""
    return bool(kernel.macs) or kernel.family in ("other", "collective")


def _kept(kernels: Sequence[Kernel]) -> Iterator[Kernel]:
    """Yield the products. A compiler lays images out as convolutions want them."""
    return (kernel._replace(layout="flat") for kernel in kernels if _stays(kernel))


def _fused_traffic(measurements: Measurements) -> dict[int, tuple[int, int]]:
    """Return the bytes that each fusible node still reads from memory, and writes to it."""
    nodes, graph = measurements.nodes, measurements.graph
    is_view = [node["kind"] == "operation" and not node["kernels"] for node in nodes]
    fusible = {
        number
        for number, node in enumerate(nodes)
        if node["kernels"] and not any(map(_stays, node["kernels"]))
    }
    takers: list[list[int]] = [[] for _ in nodes]  # past any views
    for number in reversed(range(len(nodes))):
        for target in graph.successors(number):
            takers[number] += takers[target] if is_view[target] else [target]
    traffic: dict[int, tuple[int, int]] = {}
    element_bytes: dict[int, float] = {}  # of each output that is in memory; 0 for the others
    origins, latest = list(range(len(nodes))), -1
    for number, node in enumerate(nodes):
        sources = list(graph.predecessors(number))
        if is_view[number]:
            origins[number] = origins[sources[0]] if sources else number
            continue
        if number in fusible:
            read = 0.0
            for source in sources:
                origin, tensor = origins[source], graph.edges[source, number]["tensor"]
                if origin not in fusible:
                    read += tensor.nbytes
                elif origin != latest:  # which this kernel has just computed
                    read += prod(tensor.shape) * element_bytes[origin]
            element_bytes[number] = _stored_as(
                node, [nodes[at] for at in takers[number]], fusible.issuperset(takers[number])
            )
            written = (
                prod(node["outputs"][0].shape) * element_bytes[number] if node["outputs"] else 0
            )
            is_cache = any(nodes[origins[source]]["is_cache"] for source in sources)
            # A serving engine writes new keys and values into its cache in place.
            is_append = is_cache and node["name"] == "cat"
            most = sum(kernel.read_bytes for kernel in node["kernels"])
            traffic[number] = (0, 0) if is_append else (min(round(read), most), round(written))
        latest = number
    return traffic


def _stored_as(node: Node, takers: list[Node], are_fusible: bool) -> float:
    """Return the bytes of each element of a fusible node's output in memory; 0 if it is not."""
    is_reduced = node["family"] in ("reduction", "pooling")
    if not node["outputs"] or (are_fusible and len(takers) < 2 and not is_reduced):
        return 0
    output = node["outputs"][0]
    own = output.nbytes / max(prod(output.shape), 1)
    dtypes = [kernel.dtype for taker in takers for kernel in taker["kernels"] if kernel.macs]
    is_cast = len(dtypes) >= len(takers) and all(dtype in HALVES for dtype in dtypes)
    return min(own, 2) if is_cast and dtypes else own


def calls_of(node: Node) -> int:
    """Count the calls that the CPU makes for a node: its own, and autograd's."""
    return (node["kind"] == "operation") + bool(node["backward_kernels"])


def work_of(measurements: Measurements) -> Work:
    """Gather a report's kernels, forward and backward, as they are and as they would be fused."""
    eager: Counter[Kernel] = Counter()
    fused: Counter[Kernel] = Counter()
    traffic, calls = _fused_traffic(measurements), 0
    for number, node in enumerate(measurements.nodes):
        forward, backward = node["kernels"], node["backward_kernels"]
        calls += calls_of(node)
        eager.update(forward + backward)
        fused.update(_kept(forward + backward))
        read, written = traffic.get(number, (0, 0))
        if read or written:
            kernel = Kernel("fused", node["family"], forward[0].dtype, 0, 0, read, written)
            # Its backward pass reads what it saved and the gradient, and writes another.
            fused[kernel] += 1 + 2 * bool(backward)
    return Work(tuple(eager.items()), tuple(fused.items()), calls)
