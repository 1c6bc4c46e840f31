"""The cache of each layer: how it grows with the tokens, and by how many bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from fxsum.dag.measurements import Measurements
from fxsum.dag.records import Node

CacheKind = Literal["full", "window", "chunk", "latent", "recurrent"]
_REARRANGING = ("view", "movement")
_MOST_STEPS = 64  # operations between a cached tensor and a product that reads it


class LayerCache(NamedTuple):
    """The tensors of one kind that one module leaves in the cache."""

    module: str
    kind: CacheKind  # a "latent" one is multiplied by weights before attention reads it
    outputs: tuple[int, ...]  # their nodes
    nbytes: int
    bytes_per_token: int  # of one sequence; 0 for a recurrent state
    limit: int | None  # the tokens in a window or a chunk


def _readers(measurements: Measurements, output: int) -> Iterator[Node]:
    """Yield the nearest products that take a cached tensor, or what it was rearranged from."""
    nodes, graph, lineage = measurements.nodes, measurements.graph, [output]
    for number in lineage:
        if number == output or nodes[number]["family"] in _REARRANGING:
            lineage += sorted(graph.predecessors(number))[-1:]
    for number in lineage[:_MOST_STEPS]:
        pending = [number]
        for at in pending:
            for taker in graph.successors(at) if len(pending) < _MOST_STEPS else ():
                if nodes[taker]["macs"]:
                    yield nodes[taker]
                elif taker not in pending and nodes[taker]["module"] == nodes[number]["module"]:
                    pending.append(taker)


def _cache_of(measurements: Measurements, output: int, tokens: int) -> LayerCache:
    node, batch = measurements.nodes[output], measurements.batch or 1
    shape, _, nbytes = node["outputs"][0]
    maker = max(measurements.graph.predecessors(output), default=output)
    stated: CacheKind = "chunk" if "chunk" in node["arguments"] else "window"
    limit = node["arguments"].get(stated)
    lengths = (tokens,) if limit is None else (tokens, limit, limit - 1)
    length = next((size for size in (*shape[-2:-1], *shape[1:2]) if size in lengths), 0)
    # A recurrent state may happen to be as wide as the input is long, but nothing reads its last.
    reader = next(_readers(measurements, output), None) if length else None
    module = measurements.nodes[maker]["module"]
    if reader is None:
        return LayerCache(module, "recurrent", (output,), nbytes, 0, None)
    kind: CacheKind = stated if limit else "latent" if reader["weights"] else "full"
    return LayerCache(module, kind, (output,), nbytes, nbytes // (batch * length), limit)


def caches_of(measurements: Measurements) -> list[LayerCache]:
    """List what each module of a language model leaves in the cache that the call returns."""
    new = (measurements.tokens or 0) // (measurements.batch or 1)
    tokens = new + (measurements.settings["context"] or 0)
    found: dict[tuple[str, bool], LayerCache] = {}
    for number, node in enumerate(measurements.nodes):
        if node["kind"] == "output" and node["is_cache"]:
            cache = _cache_of(measurements, number, tokens)
            key = cache.module, cache.kind == "recurrent"
            if other := found.get(key):
                cache = (other if other.kind == "latent" else cache)._replace(
                    outputs=other.outputs + cache.outputs,
                    nbytes=other.nbytes + cache.nbytes,
                    bytes_per_token=other.bytes_per_token + cache.bytes_per_token,
                )
            found[key] = cache
    return list(found.values())
