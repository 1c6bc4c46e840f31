"""Finds the key-value cache or recurrent state among a call's outputs."""

from __future__ import annotations

from collections.abc import Sequence

from fxsum.costs.registry import Price
from fxsum.tracing.inputs import is_cache_path
from fxsum.tracing.recorder import Operand
from fxsum.tracing.run import Run

_REARRANGING = ("view", "movement")


def _attended_storages(run: Run, prices: Sequence[Price]) -> set[int]:
    """The nodes that made what attention read as keys and values, before any rearranging."""
    first, operations = len(run.inputs), run.recorder.operations
    pending: list[Operand] = []
    for operation, price in zip(operations, prices, strict=True):
        operands = operation.operands
        if price.family == "attention":
            pending += operands[1:3]
        elif (
            price.macs
            and len(operands) == 2
            and all(each.resident is None and len(each.tensor.shape) > 2 for each in operands)
        ):
            pending.append(operands[1])  # attention written out as two products
    storages, seen = set(), set()
    while pending:
        operand = pending.pop()
        storages.add(operand.born)
        index = operand.source - first
        if 0 <= index < len(operations) and index not in seen:
            seen.add(index)
            if prices[index].family in _REARRANGING and operations[index].operands:
                pending.append(operations[index].operands[0])
    return storages - {-1}


def _is_recurrent_state(run: Run, prices: Sequence[Price], operand: Operand) -> bool:
    index = operand.born - len(run.inputs)
    if not 0 <= index < len(prices):
        return False
    return prices[index].family == "recurrent" or run.recorder.operations[
        index
    ].function.name.endswith("_cell")


def cache_outputs(run: Run, prices: Sequence[Price]) -> list[bool]:
    """For each output, whether it is cache: by its name, or else by how the call used it."""
    flags = [
        is_cache_path(path) and len(operand.tensor.shape) > 1 for path, operand, _ in run.outputs
    ]
    if not any(flags) and len(flags) > 1:
        attended = _attended_storages(run, prices)
        main = run.outputs[0].operand
        flags = [
            (operand.born in attended and operand.born != main.born and "hidden" not in path)
            or (
                _is_recurrent_state(run, prices, operand)
                and number > 0
                and not _is_sequence(run, operand)
            )
            for number, (path, operand, _) in enumerate(run.outputs)
        ]
    return [flag and not port.is_repeat for flag, port in zip(flags, run.outputs, strict=True)]


def _is_sequence(run: Run, operand: Operand) -> bool:
    """A recurrent layer's first result is its output at every step, which is no state."""
    outputs = run.recorder.operations[operand.born - len(run.inputs)].outputs
    return len(outputs) > 1 and operand.tensor.nbytes not in (each.nbytes for each in outputs[1:])
