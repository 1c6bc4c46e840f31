"""Hangs each operator of a backward pass on the forward operation that it belongs to."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.trees import tensors_by_path
from fxsum.fake.history import Call
from fxsum.fake.storage import Storage
from fxsum.fake.tensor import Fake, alias_of
from fxsum.shape_prop.kernels import Kernels
from fxsum.shape_prop.record import BackwardStep, Record
from fxsum.tracing.losses import autograd_nodes
from fxsum.tracing.scopes import Scopes


class BackwardLog:
    """Follows autograd through a training step."""

    def __init__(self, kernels: Kernels, scopes: Scopes) -> None:
        self.is_running = False
        self.is_counting = True  # off for work that is the step's and not the model's
        self._kernels, self._scopes = kernels, scopes
        self._records: dict[int, Record] = {}
        # Autograd numbers its nodes. Those up to each of these numbers belong to that owner.
        self._sequence_numbers: list[int] = []
        self._owners: list[Record] = []
        self._saved: list[tuple[int, weakref.ref[Fake]]] = []
        self._last_stop = 0
        self.own_hooks: object = None  # the saved-tensor hooks that call `save`
        self._has_other_hooks = False

    def claim(self, record: Record) -> None:
        """Give an operation the autograd nodes that were made since the last claim."""
        self._records[record.number] = record
        self._sequence_numbers.append(_torch.next_sequence_number())
        self._owners.append(record)
        self._has_other_hooks |= (
            self.own_hooks is None or _torch.saved_tensor_hooks() != self.own_hooks
        )

    def save(self, tensor: Tensor, is_inside_a_call: bool) -> Tensor:
        """Note a tensor that autograd saves, and return what it is to keep."""
        if not isinstance(tensor, Fake):
            return tensor
        with _torch.no_function_modes():
            alias = alias_of(tensor)  # the tensor itself would close a cycle through its grad_fn
        # A custom autograd function saves its tensors after its last operation is over.
        self._saved.append((self._kernels.node - (not is_inside_a_call), weakref.ref(alias)))
        return alias

    def _saved_past_our_hooks(self, outputs: Iterable[Tensor]) -> Iterator[tuple[int, Any]]:
        """Yield what autograd's nodes hold, where the model has its own hooks or allows none."""
        for node in autograd_nodes(outputs):
            number = self._owner_of(_torch.autograd_number(node)).number
            for _, tensor in tensors_by_path(_torch.saved_by(node)):
                if isinstance(tensor, Fake):
                    yield number, weakref.ref(tensor)

    def _owner_of(self, autograd_number: int) -> Record:
        at = bisect_right(self._sequence_numbers, autograd_number)
        return self._owners[min(at, len(self._owners) - 1)]

    def begin(self, outputs: Iterable[Tensor]) -> None:
        """Count what is saved now, and take all that follows as the backward pass."""
        if self._has_other_hooks:
            self._saved += self._saved_past_our_hooks(outputs)
        counted: set[Storage] = set()
        for number, reference in self._saved if self._owners else ():
            alias = reference()
            if alias is not None and alias.fx_storage.resident is None:
                storage = alias.fx_storage
                if storage not in counted:
                    counted.add(storage)
                    self._records.get(number, self._owners[0]).saved_bytes += storage.nbytes
        self._saved.clear()
        self.is_running, self._last_stop = True, len(self._kernels.timeline)
        self._scopes.begin_backward()

    def end(self) -> None:
        self.is_running = False
        self._scopes.end_backward()

    def charge(self, operators: tuple[Call, ...]) -> None:
        """Hang operators that have just run on their forward operation."""
        recomputed, running = self._scopes.recomputed_node(), _torch.running_backward_node()
        if recomputed is not None:
            owner = self._records[recomputed]
        elif running is None:
            owner = self._owners[-1]
        else:
            owner = self._owner_of(running)
        if torch.is_grad_enabled():
            self.claim(owner)
        start, self._last_stop = self._last_stop, len(self._kernels.timeline)
        step = BackwardStep(operators if self.is_counting else (), start, self._last_stop)
        if isinstance(owner.backward, list):
            owner.backward.append(step)
        else:
            owner.backward = [step]
        self._kernels.node += 1
