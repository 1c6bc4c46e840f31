"""The distinct parameters and buffers of a copied model."""

from __future__ import annotations

import re
from collections.abc import Iterator
from math import prod
from typing import Any

from torch import nn

from fxsum import _torch
from fxsum.dag.records import Weight
from fxsum.fake.conversion import Twins
from fxsum.fake.tensor import Fake, Layout, Storage
from fxsum.model.subject import Subject

# torch.ao keeps a layer's packed weights in a private helper module.
_HELPER_MODULE = re.compile(r"(^|\.)_(packed_params|all_weight_values)\b.*")


def _logical_shape(tensor: Fake) -> tuple[int, ...]:
    """bitsandbytes packs two values in a byte, and records the true shape beside them."""
    recorded = getattr(vars(tensor).get("quant_state"), "shape", None)
    return tensor.fx_layout.shape if recorded is None else tuple(recorded)


class Inventory:
    def __init__(self, subject: Subject, twins: Twins) -> None:
        self.weights: dict[Storage, Weight] = {}
        self.parameters: list[Fake] = []
        self.shapeless: list[tuple[str, str]] = []  # lazy ones: the module, the qualified name
        for table in (_torch.PARAMETERS, _torch.BUFFERS):
            for owner, module in subject.modules.items():
                for key, tensor in vars(module)[table].items():
                    if tensor is not None:
                        self._add(owner, key, tensor, table is _torch.BUFFERS)
                if table is _torch.PARAMETERS and subject.copier.has_script_objects:
                    for key, layout, storage in self._packed(module, twins):
                        self._add_packed(_HELPER_MODULE.sub("", owner), key, layout, storage)

    @staticmethod
    def _packed(module: nn.Module, twins: Twins) -> Iterator[tuple[str, Layout, Storage]]:
        for _, handle in _torch.script_objects(module):
            for layout, storage in twins.packed(handle).parts:
                yield "weight" if len(layout.shape) > 1 else "bias", layout, storage

    def _add_packed(self, owner: str, key: str, layout: Layout, storage: Storage) -> None:
        name = f"{owner}.{key}" if owner else key
        weight = Weight(
            name, owner, layout.shape, layout.info.dtype, layout.numel, storage.nbytes, False, False
        )
        self.weights.setdefault(storage, weight)

    def _add(self, owner: str, key: str, tensor: Any, is_buffer: bool) -> None:
        name = f"{owner}.{key}" if owner else key
        if not isinstance(tensor, Fake):
            self.shapeless.append((owner, name))
            return
        storage, trainable = tensor.fx_storage, tensor.requires_grad and not is_buffer
        first = self.weights.get(storage)
        if not is_buffer and (first is None or all(tensor is not each for each in self.parameters)):
            self.parameters.append(tensor)
        if first is None:
            shape, dtype = _logical_shape(tensor), tensor.fx_layout.info.dtype
            self.weights[storage] = Weight(
                name, owner, shape, dtype, prod(shape), storage.nbytes, trainable, is_buffer
            )
        else:
            self.weights[storage] = first._replace(
                aliases=(*first.aliases, name), trainable=first.trainable or trainable
            )
