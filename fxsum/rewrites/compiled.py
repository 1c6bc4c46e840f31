"""`compiled`: the storages that are left of a trace under torch.compile, and their lifetimes.

Inductor fuses the work between two library kernels, so that has no temporaries. It frees a buffer
after its last use, or writes a result of the same size over it.
"""

from __future__ import annotations

from collections.abc import Collection

from fxsum.costs.registry import Prices
from fxsum.rewrites.joint import JointGraph, Operator, Value
from fxsum.rewrites.partition import saved_values
from fxsum.rewrites.timeline import Edits, ends_of, made_in, retimed
from fxsum.tracing.trace import Trace

_MOST_SOURCES = 8  # that one fused value reads: Inductor's realize_acc_reads_threshold


class _Buffers:
    """Decides which values are written to memory, and finds the last operator that reads each."""

    def __init__(self, graph: JointGraph, saved: Collection[Value]) -> None:
        self.last_readers: dict[Value, Operator] = {}  # of the values that are in memory
        self._graph, self._saved = graph, saved
        self._sources: dict[Value, set[Value]] = {}  # in memory, from which a fused one follows
        self._saved_sources: dict[Value, set[Value]] = {}  # the same for the backward pass
        self._next_kernels = _next_library_kernels(graph.operators)
        for operator in graph.operators:
            self._add(operator)

    def _read(self, operator: Operator, by_forward: bool) -> set[Value]:
        """Return the buffers behind an operator's inputs, when it runs in one of the passes."""
        found: set[Value] = set()
        for value in operator.inputs:
            if value.maker is not None:
                is_recomputed = value.maker.is_forward and not by_forward
                found |= (self._saved_sources if is_recomputed else self._sources)[value]
        return found

    def _is_written(self, value: Value, maker: Operator, sources: set[Value]) -> bool:
        if maker.sort == "library" or value in self._saved or self._graph.is_result(value):
            return True
        readers = [it for it in value.readers if it.is_forward == maker.is_forward]
        if len(sources) > _MOST_SOURCES or any(reader.sort == "library" for reader in readers):
            return True
        # A later kernel computes it again, unless that would keep twice its bytes alive.
        kept = sum(source.nbytes for source in sources if source not in self._saved)
        is_read_later = bool(readers) and readers[0].order > self._next_kernels[maker.order]
        return is_read_later and kept >= 2 * value.nbytes

    def _add(self, operator: Operator) -> None:
        sources = self._read(operator, operator.is_forward)
        for value in operator.outputs:
            if self._is_written(value, operator, sources):
                self._sources[value] = {value}
                self.last_readers |= dict.fromkeys((*sources, value), operator)
            else:
                self._sources[value] = sources
            if value in self._saved:
                self._saved_sources[value] = {value}
            elif operator.is_forward:
                is_cheap = operator.sort == "cheap"  # no other is recomputed
                self._saved_sources[value] = self._read(operator, False) if is_cheap else set()


def _next_library_kernels(operators: list[Operator]) -> dict[int, int]:
    """Return for each operator's order that of the first library kernel after it."""
    found, following = {}, operators[-1].order + 1 if operators else 0
    for operator in reversed(operators):
        found[operator.order] = following
        if operator.sort == "library":
            following = operator.order
    return found


def _accumulates(trace: Trace, operator: Operator) -> bool:
    """Whether an operator adds to the gradient that an earlier micro-batch has left."""
    if trace.step is None or operator.name != "add" or not operator.access.writes:
        return False
    total = operator.inputs[0]
    return total.maker is None and total.block in trace.step.gradient_blocks


def _edits(trace: Trace, graph: JointGraph, buffers: _Buffers) -> Edits:
    made = (made_in(trace, access.start, access.stop) for access in trace.dataflow)
    edits = Edits({block: 0 for events in made for block, _ in events})
    results = set()
    for value, last in buffers.last_readers.items():
        block, maker = value.block, value.maker
        assert maker is not None
        if block > len(trace.timeline):
            edits.starts[block] = maker.access.start
        elif block not in edits.sizes:  # a weight, a buffer or an input is written to
            continue
        edits.sizes[block] = value.nbytes
        is_reused = last is not maker and last.sort != "library"
        is_reused &= any(result.nbytes == value.nbytes for result in last.outputs)
        end = last.access.start if is_reused else last.access.stop
        if _accumulates(trace, last):  # the compiled backward pass returns all gradients at once
            end = graph.operators[-1].access.stop
        edits.ends[block] = max(end, edits.ends.get(block, 0))
        if graph.is_result(value):
            results.add(block)
    for block in results:
        del edits.ends[block]
    return edits


def _count_saved(trace: Trace, saved: Collection[Value]) -> None:
    """Give each saved value's bytes to the first operation that reads it, or else that makes it."""
    for operation in trace.operations:
        operation.saved_bytes = 0
    for value in {value.block: value for value in saved}.values():
        owners = [reader for reader in reversed(value.readers) if reader.is_forward]
        first = owners[0] if owners else value.maker
        owner = trace.operation(first.access.node) if first else None
        (owner or trace.operations[0]).saved_bytes += value.nbytes


def as_compiled(trace: Trace, prices: Prices) -> Trace:
    """Return the trace of the same call or step with the memory that it has under torch.compile."""
    freed = ends_of(trace)
    lasting = {block for block, _ in trace.timeline if block not in freed}
    lasting.update(trace.step.gradient_blocks if trace.step else (), trace.buffer_kinds)
    graph = JointGraph(trace, prices, lasting)
    saved = saved_values(graph) if trace.step else set()
    _count_saved(trace, saved)
    return retimed(trace, _edits(trace, graph, _Buffers(graph, saved)))
