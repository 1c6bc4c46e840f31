"""The distinct parameters and buffers of a copied model."""

from __future__ import annotations

import re
from math import prod
from typing import Any

import torch

from fxsum import _torch
from fxsum.dag.records import Weight
from fxsum.fake.conversion import Converter
from fxsum.fake.layout import Layout
from fxsum.fake.storage import Resident
from fxsum.fake.tensor import USUAL_FAKES, Fake
from fxsum.model.subject import Subject
from fxsum.spec import dtype_name

# torch.ao keeps a layer's packed weights in a private helper module.
_HELPER_MODULE = re.compile(r"(^|\.)_(packed_params|all_weight_values)\b.*")


def _logical_shape(tensor: Fake) -> tuple[int, ...]:
    """Return a weight's true shape. bitsandbytes packs two values in a byte, and records it."""
    recorded = getattr(tensor.__dict__.get("quant_state"), "shape", None)
    return tensor.fx_layout.shape if recorded is None else tuple(recorded)


class Inventory:
    """The weights of a model, each once."""

    def __init__(self, subject: Subject, converter: Converter) -> None:
        self.weights: dict[Resident, Weight] = {}
        self.parameters: list[Fake] = []
        self.layouts: dict[Resident, Layout] = {}  # of the parameters
        self.shapeless: list[str] = []  # the modules that have lazy weights
        # Those that use parameters which no module lists, and the line of the first use.
        self.unregistered: dict[str, str] = {}
        self.unsaved: list[str] = []  # the buffers that are not persistent
        for table in (_torch.PARAMETERS, _torch.BUFFERS):
            for owner, module in subject.modules.items():
                for key, tensor in module.__dict__[table].items():
                    if tensor is not None:
                        self._add(owner, key, tensor, table is _torch.BUFFERS)
                        if table is _torch.BUFFERS and key in _torch.unsaved_buffers(module):
                            self.unsaved.append(f"{owner}.{key}".lstrip("."))
                if table is _torch.PARAMETERS and subject.copier.has_script_objects:
                    for _, handle in _torch.script_objects(module):
                        for layout, resident in converter.packed(handle).parts:
                            self._add_packed(_HELPER_MODULE.sub("", owner), layout, resident)

    def first_dtype(self) -> torch.dtype:
        """Return the floating dtype of the first layers, where inputs go."""
        usable = None
        for parameter in self.parameters:
            dtype = parameter.fx_layout.dtype
            if dtype.is_floating_point and dtype.itemsize > 1:
                if len(parameter.fx_layout.shape) > 1:
                    return dtype
                usable = usable or dtype
        return usable or torch.get_default_dtype()

    def add_unregistered(self, user: str, source: str, parameter: Fake) -> None:
        self._add(user, "<unregistered>", parameter, is_buffer=False)
        self.unregistered.setdefault(user, source)

    def _add_packed(self, owner: str, layout: Layout, resident: Resident) -> None:
        name = f"{owner}.{'weight' if len(layout.shape) > 1 else 'bias'}".lstrip(".")
        weight = Weight(
            name,
            owner,
            layout.shape,
            layout.info.dtype,
            layout.numel,
            resident.nbytes,
            False,
            False,
        )
        self.weights.setdefault(resident, weight)
        self.layouts[resident] = layout

    def _add(self, owner: str, key: str, tensor: Any, is_buffer: bool) -> None:
        name = f"{owner}.{key}" if owner else key
        if type(tensor) not in USUAL_FAKES:
            tensor = _torch.local_part(tensor) if _torch.is_dtensor(tensor) else tensor
            if not isinstance(tensor, Fake):
                self.shapeless.append(owner)
                return
        resident, layout = tensor.fx_storage.resident, tensor.fx_layout
        if resident is None:  # forward put it there
            return
        first, trainable = self.weights.get(resident), not is_buffer and tensor.requires_grad
        if not is_buffer and (first is None or not self._is_listed(tensor)):
            self.parameters.append(tensor)
            self.layouts.setdefault(resident, layout)
        if first is None:
            shape = _logical_shape(tensor) if resident.shape is None else resident.shape
            dtype = resident.stored_as or dtype_name(resident.dtype or layout.dtype)
            self.weights[resident] = Weight(
                name, owner, shape, dtype, prod(shape), resident.nbytes, trainable, is_buffer
            )
        else:
            self.weights[resident] = first._replace(
                aliases=(*first.aliases, name), trainable=first.trainable or trainable
            )

    def _is_listed(self, parameter: Fake) -> bool:
        return any(parameter is known for known in self.parameters)
