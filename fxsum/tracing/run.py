"""One run of a model's copy: the forward pass and, for training, the backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils import process
from fxsum._utils.limits import LimitReached
from fxsum._utils.undo import Change, run_with
from fxsum.errors import FxsumError
from fxsum.fake.conversion import Twins
from fxsum.fake.tensor import Fake, Storage, alias_of
from fxsum.model.copying import Copier
from fxsum.model.inputs import (
    Arguments,
    dtype_by_name,
    is_cache_path,
    positional_names,
    tensors_by_path,
)
from fxsum.model.inventory import Inventory
from fxsum.model.subject import Subject
from fxsum.shape_prop.effects import Call, replaced
from fxsum.shape_prop.values.escaped import caches_cleared
from fxsum.spec import Spec
from fxsum.tracing.losses import loss_of, refuse_real_leaves
from fxsum.tracing.recorder import FAILED_CALL, Failure, Operand, Recorder, operand_of
from fxsum.tracing.scopes import FAILED_MODULE, Scopes


@dataclass(frozen=True)
class Conditions:
    """How a run is made. The last five are corrections that earlier, failed runs suggested."""

    macs_of: Callable[[Call], int]
    train: bool = False
    dtype: torch.dtype | None = None
    autocast: torch.dtype | None = None
    checks_large_indices: bool = False
    input_dtypes: Mapping[int, torch.dtype] = field(default_factory=dict)
    arrays_as_tensors: bool = False
    needs_autograd: bool = False  # in an inference call, as for forces from an energy
    needs_stand_ins: bool = False
    masks_cover_context: bool = True  # a state-space model's cover only the new tokens


class Port(NamedTuple):
    """A tensor that goes into or comes out of the call."""

    path: str
    operand: Operand
    is_repeat: bool = False  # the same tensor came earlier under another path


class Run:
    """After a failure, `error` is set and the rest is as far as it got."""

    def __init__(self, model: Callable[..., Any], conditions: Conditions) -> None:
        self.conditions = conditions
        self.twins = Twins(conditions.dtype)
        self.subject = Subject(model, self.twins)
        self.recorder = Recorder(self.twins, conditions.macs_of, conditions.autocast)
        self.recorder.checks_large_indices = conditions.checks_large_indices
        self.inventory = Inventory(self.subject, self.twins)
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        self.guesses: dict[int, int] = {}  # an input whose dtype is guessed: its node to its number
        self.has_arrays = False
        self.lacks_loss = False
        self.varies = False  # another run, on other draws of Python's or NumPy's, went otherwise
        self.result: Any = None
        self.error: BaseException | None = None
        self.failed_call: Failure | None = None
        self.failed_module = ""
        self.saved: list[tuple[int, int]] = []  # for backward: the node that saved it, its bytes
        self.grads: list[tuple[Fake, int, int]] = []  # a parameter, its gradient's bytes and birth
        self.backward_start = 0
        self._saved: list[tuple[int, weakref.ref[Fake]]] = []
        self._arguments: Arguments | None = None
        self._guessed: list[weakref.ref[Fake]] = []
        self._names: list[str] = []

    def close(self) -> None:
        """Break the cycles, as the garbage collector takes twice as long to free the rest."""
        recorder = self.recorder
        _torch.unlink_nodes(recorder.propagator.graph)
        for module in self.subject.modules.values():
            Scopes.unwatch(module)
        for holder in (recorder.kernels, recorder, self.subject, self):
            vars(holder).clear()

    def with_modes(self, work: Callable[[], Any]) -> Any:
        with self.recorder.operators, self.recorder:
            return work()

    def prepare(self, arguments: Arguments) -> Arguments:
        """The arguments with placeholders for tensors, and the model ready to be called."""
        recorder, subject = self.recorder, self.subject
        names = positional_names(subject.entry, len(arguments.args))
        guessed: list[Fake] = []
        name = ""

        def placeholder(given: Tensor | Spec) -> Fake:
            if isinstance(given, Tensor):
                return self.twins.make(given, recorder.inputs)
            dtype = given.dtype or self.conditions.input_dtypes.get(len(guessed))
            fake = self._from_spec(given, dtype or dtype_by_name(name) or self._floating_dtype())
            if given.dtype is None:
                guessed.append(fake)
            return fake

        copier = Copier(placeholder, subject.copier)
        copies = []
        for name, value in (*zip(names, arguments.args, strict=True), *arguments.kwargs.items()):
            copies.append(
                copier.copy(
                    replaced(value, numpy.ndarray, self._array) if _has_array(value) else value,
                    name,
                )
            )
        self._guessed, self._names = [weakref.ref(each) for each in guessed], names
        with recorder.scopes.muted(), torch.no_grad():
            self.with_modes(partial(subject.set_training, self.conditions.train))
        for name, module in subject.modules.items():
            recorder.scopes.watch(name, module)
        keywords = dict(zip(arguments.kwargs, copies[len(names) :], strict=True))
        return Arguments(tuple(copies[: len(names)]), keywords)

    def _array(self, array: numpy.ndarray[Any, Any]) -> Any:
        self.has_arrays = True
        return torch.as_tensor(array.copy()) if self.conditions.arrays_as_tensors else array

    def _floating_dtype(self) -> torch.dtype:
        """That of the first layers, where inputs go: the first matrix, or any floating weight."""
        layouts = [each.fx_layout for each in self.inventory.parameters]
        usable = [
            each for each in layouts if each.dtype.is_floating_point and each.dtype.itemsize > 1
        ]
        matrices = (each for each in usable if len(each.shape) > 1)
        first = next(matrices, usable[0] if usable else None)
        return torch.get_default_dtype() if first is None else first.dtype

    def _from_spec(self, spec: Spec, dtype: torch.dtype) -> Fake:
        shape = tuple(size for size in spec.shape if isinstance(size, int))
        if shape != spec.shape:
            raise FxsumError(
                f"The shape {spec.shape} has a named dimension. Pass a number for it, or call "
                "fxsum.scaling, which takes names."
            )
        is_continuous = dtype.is_floating_point or dtype.is_complex
        fill = 1 if spec.fill is None and not is_continuous else spec.fill
        layout = self.twins.layouts.dense(shape, self.twins.cast(dtype))
        return self.twins.given(layout, fill, self.recorder.inputs)

    def _add_inputs(self, arguments: Arguments) -> None:
        recorder = self.recorder
        numbers = {id(each()): number for number, each in enumerate(self._guessed)}
        named = (*zip(self._names, arguments.args, strict=True), *arguments.kwargs.items())
        for name, value in named:
            for path, tensor in tensors_by_path(value, name):
                fake, node = self.twins.adopt(tensor), len(self.inputs)
                storage = fake.fx_storage
                if storage.ledger is not None:
                    storage.move_to(
                        recorder.past if is_cache_path(name) else recorder.inputs, storage.nbytes
                    )
                    storage.born = storage.writer = node
                fake.fx_source = node
                recorder.propagator.add_input(path, fake)
                self.inputs.append(Port(path, operand_of(fake)))
                if id(fake) in numbers:
                    self.guesses[node] = numbers[id(fake)]
        recorder.kernels.node = len(self.inputs)
        shapes = [port.operand.tensor.shape for port in self.inputs]
        recorder.images = sum(prod(shape[:-3]) for shape in shapes if len(shape) in (3, 4))

    @contextmanager
    def failure_caught(self) -> Iterator[None]:
        try:
            yield
        except (Exception, LimitReached) as error:
            self.error = error
            self.failed_call = vars(error).pop(FAILED_CALL, None)
            self.failed_module = vars(error).pop(FAILED_MODULE, "")

    def call(self, work: Callable[[], Any]) -> Any:
        """Call `work` in the state that `forward` runs in."""
        autocast, conditions = self.recorder.autocast, self.conditions
        changes: list[Change] = [
            partial(caches_cleared, self.subject.entry, self.subject.modules.values())
        ]
        if conditions.needs_stand_ins:
            changes.append(process.stand_ins)
        if autocast is not None:
            changes += [partial(autocast.turn_on, device) for device in ("cuda", "cpu")]
        needs_grad = conditions.train or conditions.needs_autograd

        def traced() -> Any:
            with torch.set_grad_enabled(needs_grad), self.twins.layouts.trace:
                return self.with_modes(work)

        return run_with(changes, traced)

    def forward(self, arguments: Arguments) -> None:
        """Call the model with arguments from `prepare`."""
        recorder, subject = self.recorder, self.subject
        self._arguments = arguments  # a real caller holds them too
        self._add_inputs(arguments)
        recorder.tracks_autograd = self.conditions.train
        with self.failure_caught(), ExitStack() as stack:
            if self.conditions.train:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, _same))
            work = partial(subject.entry, *arguments.args, **arguments.kwargs)
            if subject.entry is not subject.root:
                work = partial(
                    recorder.scopes.run, "", subject.entry, arguments.args, arguments.kwargs
                )
            self.result = self.call(work)
            if self.conditions.train:
                refuse_real_leaves(self.result, self.twins)
            seen: set[int] = set()
            for path, tensor in tensors_by_path(self.result):
                operand = operand_of(self.twins.adopt(tensor))
                self.outputs.append(Port(path or "output", operand, id(tensor) in seen))
                seen.add(id(tensor))
        if self.inventory.shapeless:
            self.inventory = Inventory(subject, self.twins)

    def _save(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Fake):
            return tensor
        with _torch.no_function_modes():
            alias = alias_of(tensor)  # the tensor itself would close a cycle through its grad_fn
        kernels = self.recorder.kernels
        # A custom autograd function saves its tensors after its last operation is over.
        self._saved.append((kernels.node - (not self.recorder.is_inside), weakref.ref(alias)))
        return alias

    def _count_saved(self) -> None:
        counted: set[Storage] = set()
        for node, reference in self._saved:
            alias = reference()
            if alias is not None and alias.fx_storage.ledger and alias.fx_storage not in counted:
                counted.add(alias.fx_storage)
                self.saved.append((node, alias.fx_storage.nbytes))

    def _differentiate(self, loss: Tensor) -> None:
        backward = self.recorder.backward
        assert backward is not None
        with torch.enable_grad():
            if loss.is_complex():
                loss = torch.view_as_real(loss.resolve_conj())
            if loss.dim():
                loss = loss.sum()
                node, _, high = backward.pop()
                backward.append((node, (), high))  # the sum is not the model's
            torch.autograd.backward(loss)

    def backward(self) -> None:
        recorder = self.recorder
        self._count_saved()
        recorder.backward = []
        self.backward_start = recorder.kernels.node
        recorder.scopes.begin_backward()
        with self.failure_caught():
            # Checkpointing turns the CPU's flag on again itself.
            changes = [partial(recorder.autocast.turn_on, "cuda")] if recorder.autocast else []
            loss = loss_of(self.result)
            self.lacks_loss = loss is None
            if loss is not None and recorder.operations:
                run_with(changes, partial(self.with_modes, partial(self._differentiate, loss)))
        recorder.scopes.end_backward()
        for parameter in self.inventory.parameters:
            if isinstance(parameter.grad, Fake):
                storage = parameter.grad.fx_storage
                self.grads.append((parameter, storage.nbytes, storage.born))


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _has_array(value: Any) -> bool:
    return any(isinstance(leaf, numpy.ndarray) for leaf in _torch.tree_leaves(value))
