"""One run of a model's copy, from its arguments to a `Trace`.

A `Run` owns one call's state, under fixed `Conditions`. Its `Progress` is the phase, and whether
that is recorded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fxsum._utils import process
from fxsum._utils.frames import spelt
from fxsum._utils.limits import LimitReached
from fxsum._utils.random_state import reseed, state_of
from fxsum._utils.trees import is_mapping, tensors_by_path
from fxsum._utils.undo import Change, Undo, run_with, unwind
from fxsum.dag.events import Kind
from fxsum.dag.roles import is_cache_path
from fxsum.fake.conversion import Converter
from fxsum.fake.tensor import Fake
from fxsum.model.inputs import Arguments
from fxsum.model.inventory import Inventory
from fxsum.model.subject import Subject
from fxsum.shape_prop.record import operand_of, record_of
from fxsum.shape_prop.values.escaped import escaped_value
from fxsum.tracing.arguments import Inputs
from fxsum.tracing.conditions import Conditions
from fxsum.tracing.dataflow import Dataflow
from fxsum.tracing.generating.windows import limit_of
from fxsum.tracing.leftovers import Leftovers
from fxsum.tracing.lifetimes import is_any_alive, kinds_of_dropped_weights
from fxsum.tracing.recorder import FAILED_CALL, Recorder
from fxsum.tracing.scopes import FAILED_MODULE, Scopes
from fxsum.tracing.step import losses
from fxsum.tracing.step.training import TrainingStep
from fxsum.tracing.step.updates import Updates
from fxsum.tracing.trace import Failure, Finding, Observation, Port, Step, Trace
from fxsum.what_if.changes import Changes


class Run:
    """Call `prepare`, `forward` and `backward` as far as they apply, and then `finish`."""

    def __init__(self, model: Callable[..., Any], conditions: Conditions) -> None:
        plan = conditions.plan
        converter = Converter(escaped_value, plan.dtype)
        self.conditions = conditions
        self.subject = Subject(model, converter)
        self.recorder = Recorder(converter, conditions, bool(self.subject.dtensors))
        self.progress, timeline = self.recorder.progress, self.recorder.kernels.timeline
        self._changes = Changes(self.subject, converter, timeline, plan, conditions.pairs)
        self.inventory = Inventory(self.subject, converter)
        self.updates = Updates(self.progress, timeline)
        self._dataflow = Dataflow(self.progress, self.recorder.kernels)
        if plan.is_fused:
            self.recorder.kernels.on_effect = self._dataflow.note
        self._training: TrainingStep | None = None
        self.inputs = Inputs(self.subject, self.recorder, conditions.has_other_values)
        self.failure: Failure | None = None
        self._arguments: Arguments | None = None
        self._result: Any = None
        self._outputs: list[Port] = []
        self._step: Step | None = None
        self._has_new_parameters = self._grew = self._has_own_loss = False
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
        with self.progress.rehearsing(), torch.no_grad():
            recorder.with_modes(partial(subject.set_training, conditions.is_training))

        def copied(inputs: Inputs) -> Arguments:
            return inputs.copied(arguments, floating, corrected, conditions.arrays_as_tensors)

        if conditions.is_training:
            self._training = TrainingStep(recorder, self.updates, self._changes, conditions.plan)
            self._training.copy_hooks(subject.copier)
        if conditions.warms_up and not conditions.is_under_way:
            self._warm_up(copied(Inputs(subject, recorder)))
        if self._takes_blank_gradients():
            assert self._training is not None
            with self.progress.rehearsing():
                recorder.with_modes(
                    partial(self._training.give_gradients, self.inventory.parameters)
                )
        elif conditions.is_under_way or conditions.plan.accumulation > 1:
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

    def _takes_blank_gradients(self) -> bool:
        """Whether earlier micro-batches need not run, as gradients may be all that they leave."""
        conditions = self.conditions
        is_plain = not (self._changes.fsdp or self.subject.dtensors or conditions.warms_up)
        return conditions.plan.accumulation > 1 and is_plain and not conditions.makes_gradients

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
        with self.failure_caught(), self.progress.rehearsing():
            self.call(torch.no_grad()(lambda: subject.entry(*arguments.args, **arguments.kwargs)))
        self._adopt_built_weights()

    def _earlier_step(self, arguments: Arguments) -> None:
        """Run forward and backward unrecorded, for the gradients and the state that they leave."""
        with self.progress.rehearsing():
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

    def _note_parameter(self, module: nn.Module, *registration: object) -> None:
        self._has_new_parameters = True
        if not any(module is known for known in self.subject.modules.values()):
            self.recorder.note_here("built-anew", type(module).__name__)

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
        if self.conditions.plan.compiled and not self.conditions.plan.framework.has_own_layers:
            changes.append(process.compiling_pretended)
        return changes

    def call(self, work: Callable[[], Any]) -> Any:
        """Call `work` in the state that `forward` runs in."""
        recorder, conditions = self.recorder, self.conditions
        changes = self._stand_ins()
        changes.append(
            lambda undo: process.registration_watched(undo, "parameter", self._note_parameter)
        )
        changes.append(partial(process.warnings_watched, recorder.note_warning))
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
                training.begin(self.inventory.parameters)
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
            port = Port(path or "output", operand, id(tensor) in seen)
            if is_cache_path(path):
                port = port._replace(limit=limit_of(result, path, self.subject.modules.values()))
            yield port
            seen.add(id(tensor))

    def _list_unregistered(self) -> None:
        """Add the parameters that the call used and no module lists, as those in a plain list."""
        recorder, weights = self.recorder, self.inventory.weights
        for resident, parameter in recorder.converter.parameters.items():
            node = recorder.propagator.weight_nodes.get(resident)
            if resident not in weights and node is not None and node.users:
                user = record_of(next(iter(node.users)))
                module = recorder.scopes.calls[user.call].module
                self.inventory.add_unregistered(module, spelt(user.place), parameter)

    def _differentiate(self) -> None:
        training, result = self._training, self._result
        assert training is not None
        given = "loss" if self._has_own_loss else self.conditions.plan.loss
        terms = training.losses_in(result, given, self.subject.entry is not self.subject.root)
        work = partial(training.backward, self.inventory.parameters, result, terms)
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
        yield from self.recorder.readings.findings()
        flags: dict[Finding, bool] = {
            "strays": state.has_strays,
            "addresses": state.gave_addresses,
            "arrays": self.inputs.has_arrays,
            "offloaded": self._changes.is_offloaded,
            "own-draws": list(map(state_of, subject.copier.generators)) != self._generator_states,
            "missed-views": self.recorder.propagator.missed_views,
            "invented": self.recorder.kernels.values.gave_invented,
            "grew": self._grew,
            "blank-gradients": self._training is not None and self._training.has_blank_gradients,
            "no-loss": self._step is not None and not self._step.loss,
            "stepped": self._training is not None and self._training.has_stepped,
        }
        yield from (Observation(kind, "", detail) for kind, detail in self._changes.remarks.items())
        yield from (Observation(finding) for finding, is_seen in flags.items() if is_seen)
        yield from (Observation("lazy", module) for module in self.inventory.shapeless)
        if not subject.is_function:
            for owner, source in self.inventory.unregistered.items():
                yield Observation("unregistered", owner, source=source)

    def _timeline(self) -> tuple[tuple[tuple[int, int], ...], dict[int, Kind]]:
        """Return the timeline so far, and the kinds of the blocks that hold no activations."""
        timeline, kinds = tuple(self.recorder.kernels.timeline), self._changes.buffers.kinds
        if not timeline or min(timeline)[0] >= 0:
            return timeline, kinds
        nodes = self.recorder.propagator.weight_nodes.items()
        used = (resident for resident, node in nodes if resident and node.users)
        root, weights, inputs = self.subject.root, self.inventory.weights, len(self.inputs.ports)
        kinds = kinds | kinds_of_dropped_weights(root, weights, used, inputs)
        # A constant that nothing used was never counted.
        counted = ((block, size if block >= 0 or block in kinds else 0) for block, size in timeline)
        return tuple(counted), kinds

    def finish(self) -> Trace:
        """Close the graph, and return what the run has left. The run is useless afterwards."""
        recorder, subject, propagator = self.recorder, self.subject, self.recorder.propagator
        for resident, layout in self.inventory.layouts.items():
            if resident not in propagator.weight_nodes:
                propagator.add_weight(layout, resident)
        propagator.add_output(_in_plain_containers(self._result))
        timeline, kinds = self._timeline()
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
            dataflow=self._dataflow.accesses,
            split=self._changes.split,
            unplanned=self._changes.unplanned,
            failure=self.failure,
            trails=propagator.trails,
            unsaved_buffers=frozenset(self.inventory.unsaved),
        )
        self._result = self._arguments = None
        if step := self._step:
            lasting = {*step.gradient_blocks, *step.state_blocks, *kinds}
            if is_any_alive(recorder.kernels.timeline, lasting):
                trace = trace.noting("kept")
        for module in subject.modules.values():
            Scopes.unwatch(module)
        recorder.close()
        subject.close()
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
