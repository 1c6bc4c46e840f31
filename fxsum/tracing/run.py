"""One run of a model's copy, from its arguments to a `Trace`."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from fxsum._utils import process
from fxsum._utils.limits import LimitReached
from fxsum._utils.random_state import reseed, state_of
from fxsum._utils.trees import is_mapping, tensors_by_path
from fxsum._utils.undo import Change, Undo, run_with, unwind
from fxsum.fake.conversion import Converter
from fxsum.fake.history import Call
from fxsum.fake.tensor import Fake
from fxsum.model.inputs import Arguments
from fxsum.model.inventory import Inventory
from fxsum.model.subject import Subject
from fxsum.plans import Plan
from fxsum.shape_prop.record import operand_of, record_of
from fxsum.shape_prop.values.escaped import escaped_value
from fxsum.tracing.arguments import Inputs
from fxsum.tracing.leftovers import Leftovers
from fxsum.tracing.recorder import FAILED_CALL, Recorder
from fxsum.tracing.scopes import FAILED_MODULE, Scopes
from fxsum.tracing.step import losses
from fxsum.tracing.step.training import TrainingStep
from fxsum.tracing.step.updates import Updates
from fxsum.tracing.trace import Failure, Finding, Observation, Port, Step, Trace
from fxsum.what_if.buffers import Kind
from fxsum.what_if.changes import Changes, autocast_of
from fxsum.what_if.parallel.plans import Pair


@dataclass(frozen=True)
class Conditions:
    """How a run is made. All after the third are corrections that earlier runs suggested."""

    plan: Plan
    macs_of: Callable[[Call], int]
    checks_large_indices: bool = False  # slower, for a search that must not pass a table's end
    input_dtypes: Mapping[int, torch.dtype] = field(default_factory=dict)
    arrays_as_tensors: bool = False
    needs_autograd: bool = False  # in an inference call, as for forces from an energy
    needs_stand_ins: bool = False
    pretends_gpu: bool = True  # unless the model runs only on the CPU's side of its branches
    needs_true_views: bool = False  # as autograd is turned on in the middle of an inference call
    is_unfused: bool = False  # attention and recurrent layers are written out
    hooks_saved_tensors: bool = True  # which torch.func forbids
    warms_up: bool = False  # a first call builds some of the model, and is not recorded
    is_under_way: bool = False  # the function steps by itself, so a first call makes its state
    follows_a_step: bool = False  # an unrecorded step first leaves what the model keeps
    seed: int | None = None  # for the model's own random generators
    probes: bool = False  # drawn values are `Probe`s, and the run ends if one is used
    pairs: Sequence[Pair] | None = None  # of layers to split, where the model's plan has none
    has_other_values: bool = False  # than ones, in the integer inputs that state none
    masks_cover_context: bool = True  # a state-space model's cover only the new tokens

    @property
    def is_training(self) -> bool:
        return self.plan.is_training


class Run:
    """Call `prepare`, `forward` and `backward` as far as they apply, and then `finish`."""

    def __init__(self, model: Callable[..., Any], conditions: Conditions) -> None:
        plan = conditions.plan
        converter = Converter(escaped_value, plan.dtype)
        self.conditions = conditions
        self.subject = Subject(model, converter)
        self.recorder = Recorder(
            converter, conditions.macs_of, autocast_of(plan), conditions.probes
        )
        self.recorder.checks_large_indices = conditions.checks_large_indices
        self.recorder.substitutes.is_unfused = conditions.is_unfused
        self.recorder.propagator.needs_true_views = (
            conditions.is_training or conditions.needs_autograd or conditions.needs_true_views
        )
        self.recorder.has_dtensors = bool(self.subject.dtensors)
        timeline = self.recorder.kernels.timeline
        self._changes = Changes(self.subject, converter, timeline, plan, conditions.pairs)
        self.inventory = Inventory(self.subject, converter)
        self.updates = Updates(self.recorder)
        self._training: TrainingStep | None = None
        self.inputs = Inputs(self.subject, self.recorder)
        self.inputs.has_other_values = conditions.has_other_values
        self.failure: Failure | None = None
        self._arguments: Arguments | None = None
        self._result: Any = None
        self._outputs: list[Port] = []
        self._step: Step | None = None
        self._has_stepped = self._has_new_parameters = self._grew = self._has_own_loss = False
        self._loss = self.subject.copier.copy(plan.loss, is_hook=True)
        self._built_weights: list[Fake] = []
        generators = self.subject.copier.generators
        if conditions.seed is not None:
            for number, generator in enumerate(generators):
                reseed(generator, conditions.seed * len(generators) + number)
        self._generator_states = list(map(state_of, generators))

    def leftovers_removed(self, undo: Undo) -> None:
        """Afterwards, take back what the run has left outside the model's copy."""
        undo.append(partial(unwind, self.recorder.kernels.shared.undo))
        Leftovers(self.subject, self.recorder.converter.state).removed(undo)

    def prepare(self, arguments: Arguments) -> Arguments:
        """Make the model ready to be called, and return the arguments with fake tensors."""
        recorder, subject, conditions = self.recorder, self.subject, self.conditions
        floating, corrected = self.inventory.first_dtype(), conditions.input_dtypes
        with recorder.scopes.muted(), torch.no_grad():
            recorder.with_modes(partial(subject.set_training, conditions.is_training))

        def copied(inputs: Inputs) -> Arguments:
            return inputs.copied(arguments, floating, corrected, conditions.arrays_as_tensors)

        if conditions.is_training:
            self._training = TrainingStep(recorder, self.updates, self._changes, conditions.plan)
            self._training.copy_hooks(subject.copier)
        if conditions.warms_up and not conditions.is_under_way:
            self._warm_up(copied(Inputs(subject, recorder)))
        if conditions.is_under_way or conditions.plan.accumulation > 1:
            fsdp = None if conditions.is_under_way else self._changes.fsdp
            with fsdp.earlier_micro_batch() if fsdp else nullcontext():
                self._earlier_step(copied(Inputs(subject, recorder)))
        elif conditions.follows_a_step and self._training is not None:
            self._earlier_step(copied(Inputs(subject, recorder)))
            self._training.drop_gradients()
        for name, module in subject.modules.items():
            recorder.scopes.watch(name, module)
        prepared = copied(self.inputs)
        self._let_go_of_weights()
        return prepared

    def _let_go_of_weights(self) -> None:
        """Let each weight that `forward` drops be freed, and count that on the timeline."""
        converter, timeline = self.recorder.converter, self.recorder.kernels.timeline
        self.subject.copier.forget()
        converter.let_go()
        if self._training is None:  # in training, an optimizer holds the parameters
            self.inventory.parameters.clear()
            for resident in self.inventory.weights:
                converter.parameters.pop(resident, None)
        for _, fake in converter.residents():
            fake.fx_storage.note_freeing(timeline)
        for fake in self._built_weights:
            fake.fx_storage.note_freeing(timeline)
        self._built_weights.clear()

    def _warm_up(self, arguments: Arguments) -> None:
        """Call the model once, unrecorded, and take what that builds as part of it."""
        subject = self.subject
        with self.failure_caught(), self.recorder.scopes.muted():
            self.call(torch.no_grad()(lambda: subject.entry(*arguments.args, **arguments.kwargs)))
        self._adopt_built_weights()

    def _earlier_step(self, arguments: Arguments) -> None:
        """Run forward and backward unrecorded, for the gradients and the state that they leave."""
        with self.recorder.scopes.muted():
            with self.failure_caught():
                self._run_entry(arguments)
            if self.failure is None:
                self._differentiate()
        # The recorded call fails in the same way, and can say where.
        self._result = self.failure = None
        self._adopt_built_weights()

    def _adopt_built_weights(self) -> None:
        subject = self.subject
        subject.name_modules()
        for tensor in chain(subject.root.parameters(), subject.root.buffers()):
            if isinstance(tensor, Fake) and tensor.fx_storage.resident is None:
                tensor.fx_storage.make_resident()
                self._built_weights.append(tensor)
        self.inventory = Inventory(subject, self.recorder.converter)

    def _built_parameters(self) -> Iterator[bool]:
        """Tell for each of the model's parameters whether the call has made it."""
        for parameter in self.subject.root.parameters():
            yield isinstance(parameter, Fake) and parameter.fx_storage.resident is None

    def _note_parameter(self, *registration: object) -> None:
        self._has_new_parameters = True

    @contextmanager
    def failure_caught(self, in_backward: bool = False) -> Iterator[None]:
        try:
            yield
        except (Exception, LimitReached) as error:
            module, call = vars(error).pop(FAILED_MODULE, ""), vars(error).pop(FAILED_CALL, ())
            self.failure = Failure(error, module, *call)._replace(in_backward=in_backward)

    def _stand_ins(self) -> list[Change]:
        changes: list[Change] = [self.recorder.autocast.follow_regions, self.updates.watch]
        changes += process.gpu_stood_in, process.other_accelerators_hidden
        if self.conditions.needs_stand_ins:
            changes += [process.stand_ins, partial(process.launches_taken_by, self.recorder.launch)]
        if self.conditions.pretends_gpu:
            changes.append(process.gpu_pretended)
        return changes

    def call(self, work: Callable[[], Any]) -> Any:
        """Call `work` in the state that `forward` runs in."""
        recorder, conditions = self.recorder, self.conditions
        changes = self._stand_ins()
        changes.append(
            lambda undo: process.registration_watched(undo, "parameter", self._note_parameter)
        )
        changes.append(recorder.autocast.turn_on)
        needs_grad = conditions.is_training or conditions.needs_autograd

        def traced() -> Any:
            with torch.set_grad_enabled(needs_grad), recorder.converter.state:
                return recorder.with_modes(work)

        return run_with(changes, traced)

    def forward(self, arguments: Arguments) -> None:
        """Call the model with arguments from `prepare`."""
        recorder, subject = self.recorder, self.subject
        self._arguments = arguments  # a real caller holds them too
        self.inputs.add_to_graph(arguments)
        shapes = [port.operand.tensor.shape for port in self.inputs.ports]
        recorder.readings.images = sum(prod(shape[:-3]) for shape in shapes if len(shape) in (3, 4))
        with self.failure_caught():
            self._run_entry(arguments)
            self._grew = self._has_new_parameters and any(self._built_parameters())
        if self.inventory.shapeless:
            self.inventory = Inventory(subject, recorder.converter)
        self._list_unregistered()

    def _run_entry(self, arguments: Arguments) -> None:
        """Call the model, and then the loss if one is given. Only its result stays alive."""
        recorder, subject, training = self.recorder, self.subject, self._training
        call = partial(subject.entry, *arguments.args, **arguments.kwargs)
        if subject.entry is not subject.root:
            call = partial(recorder.scopes.run, "", subject.entry, arguments.args, arguments.kwargs)
        loss = self._loss
        outputs = self._outputs = []

        def work() -> Any:
            result = call()
            outputs.extend(self._ports(result))
            recorder.scopes.run_in_root(self._changes.end_forward)
            if loss is None and self._keeps_only_the_loss(result):
                return losses.output_named(result, "loss")
            if isinstance(loss, str):
                return losses.output_named(result, loss)
            return result if loss is None else recorder.scopes.run_in_root(partial(loss, result))

        with ExitStack() as stack:
            if training is not None:
                training.parameters, training.own_backward_ended = self.inventory.parameters, None
                if self.conditions.hooks_saved_tensors:
                    stack.enter_context(training.log.hooks(lambda: recorder.inside is not None))
            self._result = self.call(work)
        if training is not None:
            losses.refuse_real_leaves(self._result, recorder.converter)
            if callable(loss):
                outputs.append(*self._ports({"loss": losses.checked_loss(self._result)}))

    def _keeps_only_the_loss(self, result: Any) -> bool:
        has_loss = isinstance(getattr(result, "loss", None), Tensor)
        self._has_own_loss = has_loss and self.conditions.plan.framework.passes_labels
        return self._has_own_loss

    def _ports(self, result: Any) -> Iterator[Port]:
        seen: set[int] = set()
        for path, tensor in tensors_by_path(result):
            operand = operand_of(self.recorder.converter.adopt(tensor))
            yield Port(path or "output", operand, id(tensor) in seen)
            seen.add(id(tensor))

    def _list_unregistered(self) -> None:
        """Add the parameters that the call used and no module lists, as those in a plain list."""
        recorder, weights = self.recorder, self.inventory.weights
        for resident, parameter in recorder.converter.parameters.items():
            node = recorder.propagator.weight_nodes.get(resident)
            if resident not in weights and node is not None and node.users:
                call = record_of(next(iter(node.users))).call
                self.inventory.add_unregistered(recorder.scopes.calls[call].module, parameter)

    def _losses(self, training: TrainingStep) -> list[Tensor]:
        """Return what the backward pass starts from, and tell the step what that is."""
        given, ended = self.conditions.plan.loss, training.own_backward_ended
        given = "loss" if self._has_own_loss else given
        if given is not None:
            name = getattr(given, "__name__", type(given).__name__).replace(
                "<lambda>", "a function"
            )
            training.loss = f"the output {given}" if isinstance(given, str) else f"given by {name}"
            return [losses.checked_loss(self._result)]
        found = losses.default_losses(self._result)
        if ended is not None:
            # A module may differentiate on the way to its output. A step function is done.
            is_done = self.updates.optimizers or self.subject.entry is not self.subject.root
            later = [item for item in found if getattr(item[1], "fx_source", -1) >= ended]
            if is_done or not later:
                self._has_stepped = True
                return []
            found = later
        training.loss = losses.described(found)
        return [tensor for _, tensor in found]

    def _differentiate(self) -> None:
        training = self._training
        assert training is not None
        training.parameters = self.inventory.parameters
        outputs = (tensor for _, tensor in losses.named_outputs(self._result))
        work = partial(training.backward, outputs, self._losses(training))
        with self.failure_caught(in_backward=True):
            run_with(self._stand_ins(), partial(self.recorder.with_modes, work))

    def backward(self) -> None:
        """Run the backward pass of a training step, and step its optimizer."""
        training, optimizer = self._training, self.conditions.plan.optimizer
        assert training is not None
        self._differentiate()
        if self.failure is None and optimizer:
            modules = self.subject.modules.values()
            tables = [module.weight for module in modules if isinstance(module, nn.Embedding)]
            update = partial(training.update, optimizer, tables)
            run_with(self._stand_ins(), partial(self.recorder.with_modes, update))
        if self.failure is None:
            self._step = training.finish()

    def _observations(self) -> Iterator[Observation]:
        state, subject = self.recorder.converter.state, self.subject
        readings = self.recorder.readings
        yield from readings.observations
        flags: dict[Finding, bool] = {
            "strays": state.has_strays,
            "addresses": state.gave_addresses,
            "arrays": self.inputs.has_arrays,
            "offloaded": self._changes.is_offloaded,
            "own-draws": list(map(state_of, subject.copier.generators)) != self._generator_states,
            "may-only-print": readings.may_only_print,
            "missed-views": self.recorder.propagator.missed_views,
            "invented": self.recorder.kernels.values.gave_invented,
            "grew": self._grew,
            "no-loss": self._step is not None and not self._step.loss,
            "stepped": self._has_stepped,
        }
        yield from (Observation(kind, "", detail) for kind, detail in self._changes.remarks.items())
        yield from (Observation(finding) for finding, is_seen in flags.items() if is_seen)
        left = self.recorder.readings.first_array
        if left is not None and self.recorder.readings.arrays_taken > left[1]:
            yield Observation("numpy", left[0])
        yield from (Observation("lazy", module) for module in self.inventory.shapeless)
        if not subject.is_function:
            yield from (Observation("unregistered", owner) for owner in self.inventory.unregistered)

    def _with_dropped_weights(
        self, timeline: Sequence[tuple[int, int]], kinds: dict[int, Kind]
    ) -> tuple[tuple[int, int], ...]:
        """Give their kinds to the weights that `forward` dropped, and to those in their place."""
        weights, nodes = self.inventory.weights, self.recorder.propagator.weight_nodes
        used = (resident for resident, node in nodes.items() if resident and node.users)
        for resident in (*weights, *used):
            if not resident.is_on_host:
                is_parameter = resident in weights and not weights[resident].is_buffer
                kinds[resident.block] = "weights" if is_parameter else "buffers"
        root = self.subject.root
        kind: Kind
        for kind, tensors in ("buffers", root.buffers()), ("weights", root.parameters()):
            for tensor in tensors:
                if isinstance(tensor, Fake) and tensor.fx_storage.born >= len(self.inputs.ports):
                    kinds[tensor.fx_storage.block] = kind
        # A constant that nothing used was never counted.
        return tuple(
            (block, nbytes if block >= 0 or block in kinds else 0) for block, nbytes in timeline
        )

    def _leaves_tensors(self, trace: Trace) -> bool:
        """Whether any of a step's activations outlives its result and its arguments."""
        assert self._step is not None
        self._result = self._arguments = None
        others = {*self._step.gradient_blocks, *self._step.state_blocks, *trace.buffer_kinds}
        timeline = self.recorder.kernels.timeline

        def is_any_alive() -> bool:
            return (
                sum([nbytes for block, nbytes in timeline if block >= 0 and block not in others])
                > 0
            )

        if not is_any_alive():
            return False
        gc.collect(0)  # a real run's collector would free what only a cycle holds
        return is_any_alive()

    def finish(self) -> Trace:
        """Close the graph, and return what the run has left. The run is useless afterwards."""
        recorder, subject, propagator = self.recorder, self.subject, self.recorder.propagator
        for resident, layout in self.inventory.layouts.items():
            if resident not in propagator.weight_nodes:
                propagator.add_weight(layout, resident)
        propagator.add_output(_in_plain_containers(self._result))
        timeline, kinds = tuple(recorder.kernels.timeline), self._changes.buffers.kinds
        if timeline and min(timeline)[0] < 0:
            timeline = self._with_dropped_weights(timeline, kinds)
        trace = Trace(
            name=subject.name,
            graph=propagator.graph,
            modules=subject.infos(),
            classes={name: type(module) for name, module in subject.modules.items()},
            calls=tuple(recorder.scopes.calls),
            weights=self.inventory.weights,
            inputs=tuple(self.inputs.ports),
            outputs=tuple(self._outputs),
            timeline=timeline,
            callers_blocks=self.inputs.blocks,
            read_by_python=frozenset(recorder.readings.operations),
            observations=tuple(dict.fromkeys(self._observations())),
            buffer_kinds=kinds,
            settings=self._changes.settings,
            step=self._step,
            split=self._changes.split,
            unplanned=self._changes.unplanned,
            failure=self.failure,
        )
        if self._step is not None and self._leaves_tensors(trace):
            trace = trace.noting("kept")
        # Break the cycles, as the garbage collector takes twice as long to free the rest.
        for module in subject.modules.values():
            Scopes.unwatch(module)
        for holder in (recorder.kernels, recorder, self.updates, self._changes, subject, self):
            vars(holder).clear()
        return trace


def _in_plain_containers(value: Any) -> Any:
    """Return a result in dicts, lists and tuples, as fx can write no other containers."""
    if is_mapping(value):
        return {key: _in_plain_containers(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = map(_in_plain_containers, value)
        return list(items) if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, Tensor | bool | int | float | str):
        return value
    return tuple(tensor for _, tensor in tensors_by_path(value)) or None
