"""Hangs each operator of a backward pass on the forward operation that it belongs to."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.trees import tensors_by_path
from fxsum.fake.history import Call
from fxsum.fake.storage import Storage
from fxsum.fake.tensor import Fake, alias_of
from fxsum.shape_prop.kernels import Kernels
from fxsum.shape_prop.record import BackwardStep, Record
from fxsum.shape_prop.shapes import Mismatch
from fxsum.tracing.progress import Progress
from fxsum.tracing.scopes import Scopes
from fxsum.tracing.step.losses import autograd_nodes
from fxsum.tracing.step.offloading import following_moves

# The backward pass numbers its calls from here, apart from the operations of any forward pass.
_FIRST_NUMBER = 2**40


class _Saved(NamedTuple):
    tensor: Fake
    counter: Tensor  # a plain tensor that shares the original's count of writes
    version: int
    number: int  # of the operation that saved it


class Overwritten(RuntimeError):
    """The backward pass needs a tensor that has been changed in place since it was saved."""

    def __init__(self, tensor: Fake, saver: Record | None) -> None:
        super().__init__(f"needs a {tensor.fx_layout} tensor that was changed in place afterwards")
        self.saver = saver
        written_by: tuple[str, Any] = getattr(tensor.fx_storage, "written_by", ("a call", None))
        self.writer, self.place = written_by


class BackwardLog:
    """Follows autograd through a training step."""

    def __init__(self, kernels: Kernels, scopes: Scopes, progress: Progress) -> None:
        self._is_counting = True
        self._kernels, self._scopes, self._progress = kernels, scopes, progress
        self._last_nodes: dict[str, int] = {}  # by module, to charge for its recomputation
        self._records: dict[int, Record] = {}
        # Autograd numbers its nodes. Those up to each of these numbers belong to that owner.
        self._sequence_numbers: list[int] = []
        self._owners: list[Record] = []
        self._saved: list[tuple[int, weakref.ref[Fake]]] = []
        self._last_stop = 0
        self._latest: Record | None = None  # the owner of the last operators
        self.own_hooks: object = None  # the saved-tensor hooks that call `_save`
        self._has_other_hooks = self._has_packed = False
        self._next_number, self._forward_number = _FIRST_NUMBER, 0
        self.recomputed_blocks: set[int] = set()  # what checkpointing makes again
        self.in_inference_mode: set[int] = set()  # the operations that ran under it
        self._selected: dict[int, Any] = {}  # the stores of selective checkpoints

    @property
    def has_operations(self) -> bool:
        return bool(self._owners) or self._progress.is_silent

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Count no FLOPs inside, as that work is the step's and not the model's."""
        self._is_counting = False
        yield
        self._is_counting = True

    def hooks_to_follow(self) -> Any:
        """Return hooks to use in place of the model's own, or None if it has none just now."""
        hooks = _torch.saved_tensor_hooks()
        if hooks in (None, self.own_hooks) or _torch.is_checkpoints_hook(hooks[0]):
            return None
        pack, unpack = hooks
        return following_moves(pack if _torch.SHOWS_PACKED else partial(self._noted, pack), unpack)

    def _noted(self, pack: Callable[[Tensor], Any], tensor: Tensor) -> Any:
        """Run the model's own hook, and note the tensors that it keeps."""
        packed = pack(tensor)
        kept = (fake for _, fake in tensors_by_path(packed) if isinstance(fake, Fake))
        self._saved += [(self._kernels.node, weakref.ref(fake)) for fake in kept]
        return packed

    def claim(self, record: Record) -> None:
        """Give an operation the autograd nodes that were made since the last claim."""
        self._records[record.number] = record
        self._sequence_numbers.append(_torch.next_sequence_number())
        self._owners.append(record)
        self._has_other_hooks |= (
            self.own_hooks is None or _torch.saved_tensor_hooks() != self.own_hooks
        )
        self._has_packed |= _torch.saved_tensor_hooks() is not None
        if _torch.count_dispatch_modes() > 1 and self._progress.phase != "backward":
            stores = (mode.storage for mode in _torch.selective_checkpoints())
            self._selected |= {id(store): store for store in stores}

    @contextmanager
    def hooks(self, is_inside_a_call: Callable[[], bool]) -> Iterator[None]:
        """Note each tensor that autograd saves inside the block."""
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: self._save(tensor, is_inside_a_call()), self._unpack
        ):
            self.own_hooks = _torch.saved_tensor_hooks()
            yield

    def _save(self, tensor: Tensor, is_inside_a_call: bool) -> Tensor | _Saved:
        """Note a tensor that autograd saves, and return what it is to keep."""
        if not isinstance(tensor, Fake):
            if _torch.is_dtensor(tensor):
                local = self._kernels.converter.adopt(_torch.local_part(tensor))
                self._saved.append((self._kernels.node, weakref.ref(local)))
            return tensor
        if tensor.fx_storage.born in self.in_inference_mode:
            raise Mismatch(
                f"cannot save {tensor.fx_layout} for the backward pass, as it was made under "
                "torch.inference_mode()",
                "Use torch.no_grad() there, or clone() the tensor.",
            )
        with _torch.no_modes():
            alias = alias_of(tensor)  # the tensor itself would close a cycle through its grad_fn
            counter = Tensor.detach(tensor) if tensor.fx_layout.stored is None else alias
            version = _torch.version_of(counter)
        # A custom autograd function saves its tensors after its last operation is over.
        number = self._kernels.node - (not is_inside_a_call)
        self._saved.append((number, weakref.ref(alias)))
        return _Saved(alias, counter, version, number)

    def _unpack(self, saved: Tensor | _Saved) -> Tensor:
        """Return a saved tensor. Autograd leaves it to hooks to check that it is as it was."""
        if not isinstance(saved, _Saved):
            return saved
        with _torch.no_function_modes():
            if _torch.version_of(saved.counter) != saved.version:
                raise Overwritten(saved.tensor, self._records.get(saved.number))
        return saved.tensor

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
        can_look = _torch.SHOWS_PACKED or not self._has_packed
        if self._has_other_hooks and can_look and not self._progress.is_silent:
            self._saved += self._saved_past_our_hooks(outputs)
        for _, kept in tensors_by_path(self._selected):
            if isinstance(kept, Fake):
                self._saved.append((kept.fx_storage.born, weakref.ref(kept)))
        self._selected.clear()
        counted: set[Storage] = set()
        for number, reference in self._saved if self._owners else ():
            alias = reference()
            if alias is not None and alias.fx_storage.resident is None:
                storage = alias.fx_storage
                if storage not in counted:
                    counted.add(storage)
                    self._records.get(number, self._owners[0]).saved_bytes += storage.nbytes
        self._saved.clear()
        self._last_stop, self._last_nodes = len(self._kernels.timeline), self._scopes.last_nodes()
        self._forward_number, self._kernels.node = self._kernels.node, self._next_number
        self._progress.enter("backward")

    def end(self) -> None:
        self._progress.enter("forward")
        self._next_number, self._kernels.node = self._kernels.node, self._forward_number

    def charge(self, operators: tuple[Call, ...]) -> None:
        """Hang operators that have just run on their forward operation."""
        self._kernels.node += 1
        if self._progress.is_silent:
            return
        recomputed = self._last_nodes.get(self._scopes.module)
        running = _torch.running_backward_node()
        if recomputed is not None:
            owner = self._records[recomputed]
        elif running is None:
            owner = self._owners[-1]
        else:
            owner = self._owner_of(running)
        start, self._last_stop = self._last_stop, len(self._kernels.timeline)
        if torch.is_grad_enabled():
            self.claim(owner)
            self.recomputed_blocks.update(
                range(start, self._last_stop) if self._is_counting else ()
            )
        is_accumulating = running == _torch.ACCUMULATING
        if is_accumulating:
            owner = self._latest or owner
        self._latest = owner
        is_counted = self._is_counting and not is_accumulating
        step = BackwardStep(operators, start, self._last_stop, is_counted, torch.is_grad_enabled())
        if isinstance(owner.backward, list):
            owner.backward.append(step)
        else:
            owner.backward = [step]
