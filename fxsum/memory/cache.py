"""Finds the key-value cache or recurrent state among a call's outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fxsum.costs.registry import Price
from fxsum.model.inputs import is_cache_path
from fxsum.tracing.recorder import Operand, Operation
from fxsum.tracing.run import Run

_REARRANGING = ("view", "movement")
_JOINING = ("cat", "stack")
_MOST_STEPS = 16  # of scaling, masking and dropout between attention's softmax and a product


class _Trail:
    """Walks back from a tensor through the operations that made it."""

    def __init__(self, run: Run, prices: Sequence[Price]) -> None:
        steps = zip(run.recorder.operations, prices, strict=True)
        self._steps = dict(enumerate(steps, len(run.inputs)))

    def origins(self, operands: Sequence[Operand]) -> set[int]:
        """The nodes that made their storages, and those that they were rearranged from."""
        pending, found, seen = list(operands), set(), set()
        while pending:
            operand = pending.pop()
            found.add(operand.born)
            if operand.source in self._steps and operand.source not in seen:
                seen.add(operand.source)
                operation, price = self._steps[operand.source]
                if price.family in _REARRANGING:
                    is_join = operation.function.label in _JOINING
                    pending += operation.operands if is_join else operation.operands[:1]
        return found - {-1}

    def _back_to_a_product(self, operand: Operand) -> Iterator[tuple[Operation, Price]]:
        nodes = [operand.source]
        for count, node in enumerate(nodes):
            if node in self._steps and count < _MOST_STEPS:
                operation, price = self._steps[node]
                yield operation, price
                if price.macs:
                    return
                nodes += [each.source for each in operation.operands if each.source not in nodes]

    def attended(self) -> Iterator[Operand]:
        """What attention read as keys and values, fused or written out as two products."""
        for operation, price in self._steps.values():
            if price.family == "attention":
                yield from operation.operands[1:3]
            elif price.macs and _is_of_activations(operation):
                path = list(self._back_to_a_product(operation.operands[0]))
                if any("softmax" in each.function.name for each, _ in path):
                    yield operation.operands[-1]
                    if path[-1][1].macs and _is_of_activations(path[-1][0]):
                        yield path[-1][0].operands[-1]

    def is_recurrent_state(self, node: int, operand: Operand) -> bool:
        if node not in self._steps:
            return False
        operation, price = self._steps[node]
        if operation.function.name.endswith("_cell"):
            return True
        # A recurrent layer's first result is its output at every step, which is no state.
        sizes = [each.nbytes for each in operation.outputs[1:]]
        return price.family == "recurrent" and operand.tensor.nbytes in sizes


def _is_of_activations(product: Operation) -> bool:
    return len(product.operands) > 1 and all(
        each.resident is None and len(each.tensor.shape) > 1 for each in product.operands
    )


def cache_outputs(run: Run, prices: Sequence[Price]) -> list[bool]:
    """For each output, whether it is cache: by its name, or else by how the call used it."""
    flags = [
        is_cache_path(path) and len(operand.tensor.shape) > 1 for path, operand, _ in run.outputs
    ]
    if not any(flags) and len(flags) > 1:
        trail = _Trail(run, prices)
        attended = trail.origins(list(trail.attended())) - {run.outputs[0].operand.born}
        for number, (path, operand, _) in enumerate(run.outputs[1:], 1):
            origins = trail.origins([operand])
            is_attended = "hidden" not in path and not attended.isdisjoint(origins)
            flags[number] = is_attended or any(
                trail.is_recurrent_state(node, operand) for node in origins
            )
    return [flag and not port.is_repeat for flag, port in zip(flags, run.outputs, strict=True)]
