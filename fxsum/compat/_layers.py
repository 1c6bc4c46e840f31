"""The rows and the footer of the tools that list one module call on each line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from math import prod
from typing import NamedTuple

from torch import nn

from fxsum.compat._study import Study, count, size
from fxsum.dag.records import ModuleCall, Nested, TensorInfo, tensors_in

MB = 1024**2


class Layer(NamedTuple):
    label: str  # "Conv2d-1"
    call: ModuleCall
    params: int
    param_bytes: int


def is_container(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential | nn.ModuleList)


def is_childless(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def layers_of(
    study: Study, is_listed: Callable[[nn.Module], bool], *, number_by_class: bool = False
) -> list[Layer]:
    """A row for each call of a listed module. The root has one only if no other module has."""
    calls = [call for call in study.calls if call.module and is_listed(study.modules[call.module])]
    calls = calls or study.calls[-1:]
    listed = {call.module for call in calls}
    apart = listed | {note.place for note in study.data.notes if note.code == "uncalled"}
    figures = {}
    for name in listed:
        # A module may use a child's weights without calling it, as attention does with `out_proj`.
        parts = study.descendants(name, lambda child: child not in apart)
        weights = {weight for _, part in parts for weight in study.own(part).values()}
        figures[name] = count(weights), size(weights)
    numbers: Counter[str] = Counter()
    layers = []
    for call in calls:
        class_name = study.class_name(call.module)
        series = class_name if number_by_class else ""
        numbers[series] += 1
        layers.append(Layer(f"{class_name}-{numbers[series]}", call, *figures[call.module]))
    return layers


def shapes_in(value: Nested, batch_size: int | None = None) -> object:
    """The same nesting in lists, with `batch_size` for each tensor's first dimension."""
    if isinstance(value, TensorInfo):
        keeps_first = batch_size is None or not value.shape
        return list(value.shape) if keeps_first else [batch_size, *value.shape[1:]]
    return None if value is None else [shapes_in(item, batch_size) for item in value]


def first_tensor(value: Nested) -> TensorInfo | None:
    return next(tensors_in(value), None)


def bytes_in(values: Iterable[Nested], batch_size: int | None = None) -> int:
    """The size of the tensors as `shapes_in` shows them, where a batch of -1 is one sample."""
    total = 0
    for tensor in tensors_in(tuple(values)):
        if batch_size is None or not tensor.shape or not prod(tensor.shape):
            total += tensor.nbytes
        else:
            total += tensor.nbytes // tensor.shape[0] * abs(batch_size)
    return total


def input_bytes(study: Study, batch_size: int | None = None) -> int:
    return bytes_in((node["outputs"] for node in study.data.inputs), batch_size)


def footer(
    study: Study,
    outputs: Iterable[Nested],
    batch_size: int | None,
    *,
    width: int,
    decimals: int = 2,
) -> list[str]:
    """Everything below the rows. Each output counts twice, for itself and for its gradient."""
    totals = study.data.totals
    sizes = {
        "Input size": input_bytes(study, batch_size),
        "Forward/backward pass size": 2 * bytes_in(outputs, batch_size),
        "Params size": totals.param_bytes,
    }
    sizes["Estimated Total Size"] = sum(sizes.values())
    return [
        "=" * width,
        f"Total params: {totals.params:,}",
        f"Trainable params: {totals.trainable_params:,}",
        f"Non-trainable params: {totals.params - totals.trainable_params:,}",
        "-" * width,
        *(f"{label} (MB): {nbytes / MB:.{decimals}f}" for label, nbytes in sizes.items()),
        "-" * width,
    ]
