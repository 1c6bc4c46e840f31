"""The pass that writes costs and parameters into the records of a trace's nodes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fxsum.costs.composites import price_of
from fxsum.costs.kernels import Descriptions
from fxsum.costs.registry import Prices
from fxsum.dag.kernels import HOST_SYNC, Packing
from fxsum.dag.records import Weight
from fxsum.shape_prop.record import Record
from fxsum.tracing.trace import Trace


def annotate(trace: Trace, prices: Prices) -> None:
    """Set each record's module, costs and parameters. A second call gives the same records."""
    for record in trace.weight_records.values():
        record.params = record.trainable_params = record.param_bytes = 0
    descriptions, packings, calls = Descriptions(prices), _packings(trace), trace.calls
    known: dict[object, tuple[Any, ...]] = {}  # most operations have a twin
    for operation in trace.operations:
        operation.params = operation.trainable_params = operation.param_bytes = 0
        operation.module = calls[operation.call].module
        packing = packings.get(operation.number)
        key = operation.operators, operation.function, packing
        if (found := known.get(key)) is None:
            kernels = descriptions.of_all(operation.operators, packing)
            found = known[key] = kernels, *price_of(operation, prices)
        (
            operation.kernels,
            operation.family,
            operation.macs,
            operation.flops,
            operation.uncounted,
        ) = found
        if operation.number in trace.read_by_python:
            operation.kernels += (HOST_SYNC,)
        if operation.backward:
            operators = tuple(call for step in operation.backward for call in step.operators)
            operation.backward_kernels = descriptions.of_all(operators, _for_gradients(packing))
            counted = (step for step in operation.backward if step.is_counted)
            backward = [prices.of_all(step.operators) for step in counted]
            operation.backward_macs = sum(price.macs for price in backward)
            operation.backward_flops = sum(price.flops for price in backward)
            operation.uncounted += tuple(name for price in backward for name in price.uncounted)
    _give_products_to_owners(trace)
    _place_parameters(trace)


def _for_gradients(packing: Packing | None) -> Packing | None:
    """Return a weight's packing in the backward pass, which does not quantise gradients."""
    if packing is not None and packing.compute_format in ("fp8", "fp4", "int8"):
        return packing._replace(compute_format="")
    return packing


def _packings(trace: Trace) -> dict[int, Packing]:
    """Return the packing of each operation that reads a quantised weight, by its number."""
    return {
        number: Packing(resident.stored_as, resident.element_bytes, resident.compute_format)
        for resident in trace.weights
        if resident.stored_as
        for number in trace.users.get(resident, ())
    }


def _give_products_to_owners(trace: Trace) -> None:
    """Give a product to the submodule whose weight it uses, if Python never called that."""
    called = {call.module for call in trace.calls}
    owners: dict[Record, set[str]] = {}
    for resident, users in trace.users.items():
        weight = trace.weights.get(resident)
        if weight is not None and weight.module not in called and len(weight.shape) > 1:
            for operation in filter(None, map(trace.operation, users)):
                if operation.macs and _is_within(weight.module, operation.module):
                    owners.setdefault(operation, set()).add(weight.module)
    for operation, modules in owners.items():
        if len(modules) == 1:
            [operation.module] = modules


def _is_within(name: str, ancestor: str) -> bool:
    return name != ancestor and (not ancestor or name.startswith(f"{ancestor}."))


def _own_user(trace: Trace, weight: Weight, users: Iterable[int]) -> Record | None:
    """Return the first operation of a weight's own module that uses it, a view only if need be."""
    view, operations, first = None, trace.operations, len(trace.inputs)
    for number in users:
        operation = operations[number - first] if number - first < len(operations) else None
        if operation is not None and operation.module == weight.module:
            if operation.family != "view":
                return operation
            view = view or operation
    return view


def _place_parameters(trace: Trace) -> None:
    """Count each parameter once: on an operation of its own module, or else on its own node."""
    for resident, weight in trace.weights.items():
        if not weight.is_buffer:
            record = _own_user(trace, weight, trace.users.get(resident, ()))
            if record is None:
                record = trace.weight_records[resident]
                record.module, record.counts_its_weight = weight.module, True
            record.params += weight.numel
            record.trainable_params += weight.numel * weight.trainable
            record.param_bytes += weight.nbytes
