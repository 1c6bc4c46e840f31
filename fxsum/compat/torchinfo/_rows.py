"""The table's rows: the tree of calls, or of modules where nothing ran."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import nn

from fxsum._utils.numbers import is_whole
from fxsum.compat._layers import is_childless
from fxsum.compat._study import Study
from fxsum.compat.torchinfo.layer_info import LayerInfo
from fxsum.dag.records import ModuleCall, Nested, TensorInfo
from fxsum.errors import printable


def _kernel_size(module: nn.Module) -> int | list[int] | None:
    size: Any = getattr(module, "kernel_size", None)
    if is_whole(size):
        return int(size)
    return list(size) if isinstance(size, tuple | list) else None


def _leading(value: Nested) -> TensorInfo | None:
    """The tensor that stands for a nested value: its first item's, if that has one."""
    while value and not isinstance(value, TensorInfo):
        value = value[0]
    return value if isinstance(value, TensorInfo) else None


def _shown_shape(value: Nested, batch_dim: int | None) -> list[int]:
    tensor = _leading(value)
    shape = list(tensor.shape) if tensor else []
    # torchinfo shows a batch of 1 in a tuple's tensor, and a lone tensor as it is.
    if batch_dim is not None and tensor is not value and -len(shape) <= batch_dim < len(shape):
        shape[batch_dim] = 1
    return shape


class _Rows:
    def __init__(self, study: Study) -> None:
        self.rows: list[LayerInfo] = []
        self._study = study
        self._names: dict[LayerInfo, str] = {}
        self._listed: set[str] = set()
        self._at_depth: Counter[int] = Counter()
        self._paths: dict[str, dict[str, tuple[str, ...]]] = {}
        self._lazy = {note.place for note in study.data.notes if note.code == "lazy"}

    def add(self, name: str, key: str, parent: LayerInfo | None) -> LayerInfo:
        module, class_name = self._study.modules[name], self._study.class_name(name)
        depth = 0 if parent is None else parent.depth + 1
        self._at_depth[depth] += 1
        row = LayerInfo(
            module=module,
            class_name=class_name,
            var_name=printable(key) or class_name,
            depth=depth,
            depth_index=self._at_depth[depth],
            parent_info=parent,
            is_leaf_layer=is_childless(module),
            is_recursive=name in self._listed,
            kernel_size=_kernel_size(module),
            _weights=self._study.held(name),
            contains_lazy_param=bool(self._lazy)
            and any(below in self._lazy for _, below in self._study.descendants(name)),
        )
        if parent is not None:
            parent._below.append(row)
        self.rows.append(row)
        self._names[row] = name
        self._listed.add(name)
        return row

    def add_modules_below(self, top: LayerInfo) -> None:
        pending: list[tuple[str, str, LayerInfo, frozenset[str]]] = []

        def push_children(row: LayerInfo, above: frozenset[str]) -> None:
            above |= {self._names[row]}  # a module may hold its own parent
            children = self._study.children(self._names[row])[::-1]
            pending.extend((name, key, row, above) for key, name in children if name not in above)

        push_children(top, frozenset())
        while pending:
            name, key, parent, above = pending.pop()
            push_children(self.add(name, key, parent), above)

    def _path(self, caller: str, name: str) -> tuple[str, ...]:
        """The attributes that lead to a module from its caller; none if it was only lent to it."""
        if caller not in self._paths:
            self._paths[caller] = {below: path for path, below in self._study.descendants(caller)}
        return self._paths[caller].get(name, ())

    def _add_call(self, call: ModuleCall, caller: LayerInfo) -> LayerInfo:
        """Its row, under one for each container on the way, which calls in a row have in common."""
        *containers, own_key = self._path(self._names[caller], call.module) or [
            call.module.rpartition(".")[2]
        ]
        parent = caller
        for key in containers:
            name = dict(self._study.children(self._names[parent]))[key]
            last = parent._below[-1] if parent._below else None
            is_open = last is not None and not last.executed and self._names[last] == name
            parent = last if last and is_open else self.add(name, key, parent)
            parent.macs += self._study.macs(call)
        return self.add(call.module, own_key, parent)

    def add_calls(self, batch_dim: int | None) -> None:
        rows: dict[int, LayerInfo] = {}
        for number, call in enumerate(self._study.data.calls):
            if call.implied:
                continue
            if call.parent is None:
                row = self.add(call.module, "", None)
            else:
                row = self._add_call(call, rows[call.parent])
            rows[number], result = row, call.result
            if call.result_is_mapping and result and not isinstance(result, TensorInfo):
                result = result[-1:]  # torchinfo shows a dict's last value
            output = _leading(result)
            row.executed, row.macs = True, self._study.macs(call)
            row.input_size = _shown_shape(call.args, batch_dim)
            row.output_size = _shown_shape(result, batch_dim)
            row.output_bytes = output.nbytes if output else 0
            if isinstance(row.module, torch.jit.ScriptModule):  # its calls cannot be seen
                self.add_modules_below(row)

    def find_leftovers(self) -> None:
        study, leftovers = self._study, {}
        for name in self._listed:
            unlisted = study.descendants(name, lambda below: below not in self._listed)
            shown = {
                weight
                for _, part in unlisted
                for _, child in study.children(part)
                if child in self._listed
                for weight in study.held(child).values()
            }
            leftovers[name] = [held for held in study.held(name).values() if held not in shown]
        for row, name in self._names.items():
            row._leftover = leftovers[name]


def rows_of(study: Study, batch_dim: int | None) -> list[LayerInfo]:
    table = _Rows(study)
    if study.data.traced:
        table.add_calls(batch_dim)
    else:
        table.add_modules_below(table.add("", "", None))
    table.find_leftovers()
    return table.rows
