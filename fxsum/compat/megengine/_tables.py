"""The three tables: their rows, their running sums and their text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from fxsum.compat._layers import first_tensor
from fxsum.compat._study import Study
from fxsum.compat.megengine._operations import flops_of
from fxsum.compat.megengine._values import UNKNOWN, Moments, moments_of
from fxsum.dag.records import ModuleCall, Nested, tensors_in
from fxsum.errors import printable
from fxsum.spec import as_dtype

Row = dict[str, Any]
_SHORT_NAMES = {"weight": "w", "bias": "b"}


class Table(NamedTuple):
    rows: list[Row]  # the last is "total"
    amount: int  # bytes or operations
    dims: int = 0


def scaled(number: float, unit: str = "") -> str:
    """Three decimals, in powers of 1024 for bytes and of 1000 for all else."""
    base, infix = (1024, "i") if unit == "B" else (1000, "")
    prefix = ""
    for letter in "KMGTPE":
        if number >= base:
            number, prefix = number / base, letter + infix
    return f"{number:.3f} {prefix}{unit}"


def text_of(columns: Sequence[str], rows: Iterable[Row]) -> str:
    lines = [list(columns), *([str(row.get(name, "")) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * width for width in widths]
    padded = (map(str.ljust, cells, widths) for cells in [rule, *lines, rule])
    return "\n".join("  ".join(cells).rstrip() for cells in padded)


def _summed(rows: list[Row], column: str, bar_length: int, dims_column: str = "") -> Table:
    """Adds the shares, and puts text in place of the numbers in `column`."""
    unit, bar = ("B", "size_bar") if column == "size" else ("OPs", "bar")
    amounts = [row[column] for row in rows]
    total, largest, running = sum(amounts), max(amounts, default=0), 0
    for row, amount in zip(rows, amounts, strict=True):
        running += amount
        row[column], row[f"{column}_cum"] = scaled(amount, unit), scaled(running, unit)
        row["ratio"] = amount / (total or 1)
        row["percentage"] = f"{row['ratio']:.2%}"
        row[bar] = "#" * (bar_length * amount // (largest or 1))
    dims = {dims_column: sum(row[dims_column] for row in rows)} if dims_column else {}
    return Table(
        [*rows, {"name": "total", **dims, column: scaled(total, unit)}], total, *dims.values()
    )


def _label(study: Study, name: str) -> str:
    return printable(name) or study.class_name(name)


def _naming(study: Study, call: ModuleCall) -> Row:
    return {"name": _label(study, call.module), "class_name": study.class_name(call.module)}


def _typing(dtype: str, shape: tuple[int, ...]) -> Row:
    return {"dtype": dtype, "shape": shape, "nbits": 8 * as_dtype(dtype).itemsize}


def _shapes(value: Nested) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in tensors_in(value)]


def parameter_table(study: Study, bar_length: int) -> Table:
    """Each distinct parameter, in the order of the operations that hold them."""
    holders = dict.fromkeys(node["module"] for node in study.data.nodes if node["params"])
    order = {name: place for place, name in enumerate(holders)}
    tensors = dict(study.modules[""].named_parameters())
    rows = []
    for weight in sorted(study.parameters, key=lambda record: order.get(record.module, len(order))):
        key = printable(weight.name.rpartition(".")[2])
        rows.append(
            {
                "name": f"{_label(study, weight.module)}-{_SHORT_NAMES.get(key, key)}",
                **_typing(weight.dtype, weight.shape),
                **moments_of(tensors.get(weight.name)),
                "param_dim": weight.numel,
                "size": weight.nbytes,
            }
        )
    return _summed(rows, "size", bar_length, "param_dim")


def operation_table(study: Study, calls: Iterable[ModuleCall], bar_length: int) -> Table:
    rows = []
    for call in calls:
        flops = flops_of(study, call)
        shapes = {
            "input_shapes": _shapes((*call.args, *call.kwargs)),
            "output_shapes": _shapes(call.result),
        }
        rows.append({**_naming(study, call), **shapes, "flops_num": flops, "flops": flops})
    return _summed(rows, "flops", bar_length)


def activation_table(
    study: Study,
    calls: Sequence[ModuleCall],
    moments: Mapping[str, list[Moments]] | None,
    bar_length: int,
) -> Table:
    """With no `moments`, the rows have no mean and no deviation."""
    counts = Counter(call.module for call in calls)
    # Where values steered the real run another way, its calls cannot be paired with the report's.
    paired = {
        name: iter(values)
        for name, values in (moments or {}).items()
        if len(values) == counts[name]
    }
    rows = []
    for call in calls:
        values = next(paired[call.module]) if call.module in paired else UNKNOWN
        if output := first_tensor(call.result):
            rows.append(
                {
                    **_naming(study, call),
                    **_typing(output.dtype, output.shape),
                    **({} if moments is None else values),
                    "act_dim": prod(output.shape),
                    "size": output.nbytes,
                }
            )
    return _summed(rows, "size", bar_length, "act_dim")
