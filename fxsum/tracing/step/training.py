"""`TrainingStep`: runs what follows the forward pass, and notes what it leaves in memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.undo import run_with
from fxsum.errors import FxsumError, named
from fxsum.fake.storage import Resident, Storage
from fxsum.fake.tensor import Fake
from fxsum.model.copying import Copier
from fxsum.plans.options import OptimizerFactory
from fxsum.plans.plan import Plan
from fxsum.tracing.recorder import Recorder
from fxsum.tracing.step import losses, optimizers
from fxsum.tracing.step.updates import Updates
from fxsum.tracing.trace import Gradient, Step
from fxsum.what_if.changes import Changes
from fxsum.what_if.weights import first_rows, new_weight


def _storages(tensor: Fake) -> list[Storage]:
    return [part.fx_storage for part in tensor.fx_storage.parts or (tensor,)]


def _is_stepped_elsewhere(weight: Fake) -> bool:
    """Whether FSDP keeps it on the host, or it is an expert of another device."""
    resident = weight.fx_storage.resident
    if resident is None:
        return False
    is_on_host = resident.is_on_host and resident.dtype is not None
    return is_on_host or (resident.is_expert and not resident.nbytes)


def _summed(terms: Sequence[Tensor]) -> list[Tensor]:
    real = (
        torch.view_as_real(loss.resolve_conj()) if loss.is_complex() else loss for loss in terms
    )
    return [loss.sum() if loss.dim() else loss for loss in real]


class TrainingStep:
    """One run's backward passes and optimizers."""

    def __init__(self, recorder: Recorder, updates: Updates, changes: Changes, plan: Plan) -> None:
        assert recorder.backward is not None
        self.log = recorder.backward
        self.has_stepped = False  # the traced function has run the whole step itself
        self._loss = ""  # in words
        self._own_backward_ended: int | None = None  # before this operation, if there was one
        self._parameters: Sequence[Fake] = ()  # the model's
        self._gradients: dict[Resident | None, list[Gradient]] = {}
        self._recorder, self._updates, self._plan = recorder, updates, plan
        self._changes = changes
        self._gradient_blocks: set[int] = set()
        self._blanks: list[weakref.ref[Tensor]] = []
        self._fused_bytes = self._updated_bytes = self._master_bytes = 0
        recorder.divert_backward(self._own_backward)

    def begin(self, parameters: Sequence[Fake]) -> None:
        """Get ready for a forward pass of a model with these parameters."""
        self._parameters, self._own_backward_ended = parameters, None

    def copy_hooks(self, copier: Copier) -> None:
        """Give the fake weights the gradient hooks of the real ones."""
        fake: Any
        for real, fake in self._recorder.converter.residents():
            before, after = _torch.gradient_hooks(real)
            if (before or after) and fake.requires_grad:
                for hook in (before or {}).values():
                    fake.register_hook(copier.copy(hook, is_hook=True))
                # Those that follow may step an optimizer, and drop the gradient.
                fake.register_post_accumulate_grad_hook(lambda done: self._note_gradients([done]))
                for hook in (after or {}).values():
                    fake.register_post_accumulate_grad_hook(copier.copy(hook, is_hook=True))

    def give_gradients(self, parameters: Sequence[Fake]) -> None:
        """Give the weights blank gradients, in place of those of earlier micro-batches."""
        self._parameters = parameters
        for weight in self._trainable():
            weight.grad = blank = torch.empty_like(weight)
            self._blanks.append(weakref.ref(blank))
            self._gradient_blocks.add(cast(Fake, blank).fx_storage.block)

    @property
    def has_blank_gradients(self) -> bool:
        """Whether `give_gradients` gave one that a real step would not have."""
        blanks = [reference() for reference in self._blanks]
        is_unused = (blank is None or not _torch.version_of(blank) for blank in blanks)
        return bool(blanks) and (self._recorder.has_sparse_gradients or any(is_unused))

    def drop_gradients(self) -> None:
        """Do as `zero_grad` does between two steps."""
        for weight in self._trainable():
            self._changes.buffers.drop_gradient(weight)
        if self._changes.fsdp:
            self._changes.fsdp.drop_gradients()

    def _own_backward(self, outputs: Iterable[Tensor], work: Callable[[], Any]) -> None:
        self._run_backward(outputs, work)
        self._own_backward_ended = self._recorder.kernels.node
        self._loss = "that of the step's own backward()"

    def _run_backward(self, outputs: Iterable[Tensor], work: Callable[[], Any]) -> None:
        self.log.begin(outputs)
        try:
            run_with([self._recorder.autocast.turn_off], work)
            if fsdp := self._changes.fsdp:
                self._recorder.with_modes(fsdp.end_backward)
                for resident, nbytes in fsdp.gradient_bytes.items():
                    self._gradients[resident] = [Gradient((), nbytes, -1)]
        finally:
            self.log.end()
        self._note_gradients(self._trainable())

    @cached_property
    def _first_memory(self) -> dict[int, Resident | None]:
        """Each parameter's memory before `forward` could point it elsewhere, by its id."""
        return {id(fake): was for was, fake in self._recorder.converter.parameters.items()}

    def _note_gradients(self, parameters: Iterable[Fake]) -> None:
        found: dict[Resident | None, list[Gradient]] = {}  # two parameters may share their memory
        for parameter in parameters:
            if (gradient := self._changes.buffers.gradient_of(parameter)) is not None:
                storages = _storages(gradient)
                nbytes = sum(storage.nbytes for storage in storages)
                if gradient.fx_storage.parts:  # the indices may be a view of a larger input
                    nbytes = sum(part.fx_layout.info.nbytes for part in gradient.fx_storage.parts)
                memory = self._first_memory.get(id(parameter), parameter.fx_storage.resident)
                found.setdefault(memory, []).append(
                    Gradient(gradient.fx_layout.shape, nbytes, storages[-1].block)
                )
                self._gradient_blocks.update(storage.block for storage in storages)
        self._gradients |= found

    def _trainable(self) -> list[Fake]:
        """List the weights that need a gradient, whether or not a module lists them."""
        listed = {weight.fx_storage.resident for weight in self._parameters}
        others = (fake for _, fake in self._recorder.converter.residents())
        weights = [*self._parameters, *(w for w in others if w.fx_storage.resident not in listed)]
        if (
            self._plan.mesh.tensor * self._plan.mesh.expert > 1
        ):  # the whole weights that it replaced are still there
            weights = list(self._parameters)
        found = {
            id(weight): weight for weight in weights if weight.requires_grad and weight.is_leaf
        }
        return list(found.values())

    def losses_in(self, result: Any, given: Any, is_function: bool) -> list[Tensor]:
        """Return what the backward pass starts from. `given` is the `loss` option."""
        if given is not None:
            name = getattr(given, "__name__", type(given).__name__)
            maker = f"given by {name.replace('<lambda>', 'a function')}"
            self._loss = f"the output {given}" if isinstance(given, str) else maker
            return [losses.checked_loss(result)]
        found, ended = losses.default_losses(result), self._own_backward_ended
        if ended is not None:
            # A module may differentiate on the way to its output. A step function is done.
            found = [item for item in found if getattr(item[1], "fx_source", -1) >= ended]
            if self._updates.optimizers or is_function or not found:
                self.has_stepped = True
                return []
        self._loss = losses.described(found)
        return [tensor for _, tensor in found]

    def backward(self, parameters: Sequence[Fake], result: Any, terms: Sequence[Tensor]) -> None:
        """Differentiate the sum of `terms`. Call it under the recorder's modes."""

        def work() -> None:
            with torch.enable_grad():
                with self.log.uncounted():
                    sums = _summed(terms)
                torch.autograd.backward(sums)

        self._parameters = parameters  # `forward` may have built more
        outputs = (tensor for _, tensor in losses.named_outputs(result))
        self._run_backward(outputs, work if terms and self.log.has_operations else int)

    def update(self, optimizer: str | OptimizerFactory, tables: Sequence[Tensor]) -> None:
        """Take the optimizer's step. Call it under the recorder's modes."""
        if self._updates.optimizers:
            raise FxsumError(
                named("optimizer") + " would add an optimizer to a function that steps its own.",
                option="optimizer",
            )
        with self._recorder.progress.rehearsing():
            own = (weight for weight in self._trainable() if not _is_stepped_elsewhere(weight))
            stepped = {id(weight): self._as_stepped(weight) for weight in own}
        shapes = {table.shape for table in tables}
        factory, traced, name, fused = optimizers.planned(optimizer, [*stepped.values()], shapes)
        fused = [weight for weight in fused if weight.grad is not None]
        wide = tables if self._plan.framework.has_float32_table_moments else ()
        in_float32 = {id(stepped.get(id(table))) for table in wide}
        self._fused_bytes = optimizers.fused_state_bytes(name, fused, in_float32)
        self._updated_bytes = sum(weight.fx_layout.info.nbytes for weight in fused)
        if factory is not None and traced:
            self._step_twice(factory, traced)

    def _as_stepped(self, weight: Fake) -> Fake:
        """Return a weight as this device's optimizer sees it: whole, or its shard in its dtype."""
        resident, converter = weight.fx_storage.resident, self._recorder.converter
        mesh = self._plan.mesh
        is_split = mesh.is_zero and not mesh.shards_weights
        shards = mesh.holders(resident.is_expert)[0].devices if resident and is_split else 1
        if resident is None or (shards == 1 and resident.dtype is None and resident.shape is None):
            return weight
        shape, dtype = (
            first_rows(weight.shape, shards * resident.shards),
            resident.dtype or weight.dtype,
        )
        has_master = mesh.is_zero and dtype.itemsize < 4
        shard = new_weight(converter, tuple(shape), torch.float32 if has_master else dtype)
        if has_master and resident in self._gradients:
            self._master_bytes += shard.fx_layout.info.nbytes
        if resident in self._gradients:  # which is on the timeline already
            shard.grad = new_weight(converter, shape, shard.dtype, is_trainable=False)
        return shard

    def _step_twice(self, factory: OptimizerFactory, weights: list[Any]) -> None:
        """The first step makes the state, and the second is one of a run that is under way."""
        try:
            with self._recorder.progress.rehearsing():
                optimizer: Any = factory(weights)
                if not isinstance(optimizer, torch.optim.Optimizer):
                    raise TypeError(f"it returned a {type(optimizer).__name__}")
                if not all(isinstance(held, Fake) for held in optimizers.parameters_of(optimizer)):
                    raise TypeError("it holds the model's own parameters, not those it was given")
                optimizer.step(lambda: 0.0)
            optimizer.step(lambda: 0.0)
        except Exception as error:
            raise FxsumError(
                f"The optimizer could not take a step: {error}. Pass a function from parameters to "
                "an optimizer, as in lambda parameters: torch.optim.SGD(parameters, momentum=0.9).",
                option="optimizer",
            ) from error

    def finish(self) -> Step:
        """Return all that the memory pass needs."""
        adopt, updates = self._recorder.converter.adopt, self._updates
        tensors = optimizers.state_tensors(updates.optimizers)
        state = {storage for tensor in tensors for storage in _storages(adopt(tensor))}
        return Step(
            loss=self._loss,
            gradients=self._gradients,
            gradient_blocks=frozenset(self._gradient_blocks),
            recomputed_blocks=frozenset(self.log.recomputed_blocks),
            state_blocks=frozenset(storage.block for storage in state) - {-1},
            state_bytes=self._fused_bytes
            + self._master_bytes
            + sum(storage.nbytes for storage in state),
            updates=tuple(updates.spans),
            update_operators=tuple(self._recorder.update_operators),
            fused_bytes=(self._updated_bytes, self._fused_bytes),
        )
