"""One run of a model's copy, from its arguments to a `Trace`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from math import prod
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from fxsum import _torch
from fxsum._utils import process
from fxsum._utils.limits import LimitReached
from fxsum._utils.trees import is_mapping, tensors_by_path
from fxsum._utils.undo import Change, run_with
from fxsum.fake.conversion import Converter
from fxsum.fake.history import Call
from fxsum.fake.tensor import Fake
from fxsum.model.inputs import Arguments
from fxsum.model.inventory import Inventory
from fxsum.model.subject import Subject
from fxsum.options import AnalysisOptions
from fxsum.shape_prop.record import operand_of, record_of
from fxsum.shape_prop.values.escaped import caches_cleared, escaped_value
from fxsum.tracing.arguments import Inputs
from fxsum.tracing.recorder import FAILED_CALL, Recorder
from fxsum.tracing.scopes import FAILED_MODULE, Scopes
from fxsum.tracing.step import losses
from fxsum.tracing.step.training import TrainingStep
from fxsum.tracing.step.updates import Updates
from fxsum.tracing.trace import Failure, Finding, Observation, Port, Step, Trace
from fxsum.what_if.changes import Changes, autocast_of


@dataclass(frozen=True)
class Conditions:
    """How a run is made. All after the third are corrections that earlier runs suggested."""

    options: AnalysisOptions
    macs_of: Callable[[Call], int]
    checks_large_indices: bool = False  # slower, for a search that must not pass a table's end
    input_dtypes: Mapping[int, torch.dtype] = field(default_factory=dict)
    arrays_as_tensors: bool = False
    needs_autograd: bool = False  # in an inference call, as for forces from an energy
    needs_stand_ins: bool = False
    pretends_gpu: bool = False
    is_unfused: bool = False  # attention and recurrent layers are written out
    hooks_saved_tensors: bool = True  # which torch.func forbids
    warms_up: bool = False  # a first call builds some of the model, and is not recorded
    is_under_way: bool = False  # the function steps by itself, so a first call makes its state
    has_other_values: bool = False  # than ones, in the integer inputs that state none
    masks_cover_context: bool = True  # a state-space model's cover only the new tokens

    @property
    def is_training(self) -> bool:
        return self.options["mode"] == "train"


class Run:
    """Call `prepare`, `forward` and `backward` as far as they apply, and then `finish`."""

    def __init__(self, model: Callable[..., Any], conditions: Conditions) -> None:
        options: Mapping[str, Any] = conditions.options
        converter = Converter(escaped_value, options["dtype"])
        self.conditions = conditions
        self.subject = Subject(model, converter)
        self.recorder = Recorder(converter, conditions.macs_of, autocast_of(options))
        self.recorder.checks_large_indices = conditions.checks_large_indices
        self.recorder.substitutes.is_unfused = conditions.is_unfused
        self.recorder.pretends_gpu = conditions.pretends_gpu
        self.recorder.has_dtensors = bool(self.subject.dtensors)
        timeline = self.recorder.kernels.timeline
        self._changes = Changes(self.subject, converter, timeline, options)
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
        self._has_stepped = self._has_new_parameters = self._grew = False

    def prepare(self, arguments: Arguments) -> Arguments:
        """Make the model ready to be called, and return the arguments with fake tensors."""
        recorder, subject, conditions = self.recorder, self.subject, self.conditions
        floating, corrected = self.inventory.first_dtype(), conditions.input_dtypes
        with recorder.scopes.muted(), torch.no_grad():
            recorder.with_modes(partial(subject.set_training, conditions.is_training))

        def copied(inputs: Inputs) -> Arguments:
            return inputs.copied(arguments, floating, corrected, conditions.arrays_as_tensors)

        if conditions.is_training:
            self._training = TrainingStep(recorder, self.updates, self._changes, conditions.options)
        if conditions.warms_up and not conditions.is_under_way:
            self._warm_up(copied(Inputs(subject, recorder)))
        if conditions.is_under_way or (conditions.options["accumulation"] or 1) > 1:
            self._earlier_step(copied(Inputs(subject, recorder)))
        for name, module in subject.modules.items():
            recorder.scopes.watch(name, module)
        return copied(self.inputs)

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
        if self.conditions.needs_stand_ins:
            changes += [process.stand_ins, partial(process.launches_taken_by, self.recorder.launch)]
        if self.conditions.pretends_gpu:
            changes.append(process.gpu_pretended)
        return changes

    def call(self, work: Callable[[], Any]) -> Any:
        """Call `work` in the state that `forward` runs in."""
        recorder, subject, conditions = self.recorder, self.subject, self.conditions
        changes = self._stand_ins()
        changes.append(partial(caches_cleared, subject.entry, subject.modules.values()))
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
        loss = subject.copier.copy(self.conditions.options["loss"])
        outputs = self._outputs = []

        def work() -> Any:
            result = call()
            outputs.extend(self._ports(result))
            recorder.scopes.run_in_root(self._changes.end_forward)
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
        given, ended = self.conditions.options["loss"], training.own_backward_ended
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
        training, optimizer = self._training, self.conditions.options["optimizer"]
        assert training is not None
        self._differentiate()
        if self.failure is None and optimizer:
            tables = {
                module.weight.shape
                for module in self.subject.modules.values()
                if isinstance(module, nn.Embedding)
            }
            update = partial(training.update, optimizer, tables)
            run_with(self._stand_ins(), partial(self.recorder.with_modes, update))
        if self.failure is None:
            self._step = training.finish()

    def _observations(self) -> Iterator[Observation]:
        state, subject = self.recorder.converter.state, self.subject
        # An array that is handed straight back to the caller steered nothing.
        leaves = _torch.tree_leaves(self._result) if self.recorder.readings.observations else ()
        returned = {id(leaf) for leaf in leaves if isinstance(leaf, numpy.ndarray)}
        for observation, answer in self.recorder.readings.observations:
            if id(answer) not in returned:
                yield observation
        is_full_training = self.conditions.is_training and not self.conditions.options["lora"]
        flags: dict[Finding, bool] = {
            "strays": state.has_strays,
            "addresses": state.gave_addresses,
            "arrays": self.inputs.has_arrays,
            "offloaded": subject.is_offloaded,
            "invented": self.recorder.kernels.values.gave_invented,
            "grew": self._grew,
            "no-loss": self._step is not None and not self._step.loss,
            "stepped": self._has_stepped,
            "frozen": self._changes.is_quantised and is_full_training,
        }
        if self._changes.unknown_method:
            yield Observation("quantisation", "", self._changes.unknown_method)
        yield from (Observation(finding) for finding, is_seen in flags.items() if is_seen)
        left = self.recorder.readings.first_array
        if left is not None and self.recorder.readings.arrays_taken > left[1]:
            yield Observation("numpy", left[0])
        yield from (Observation("lazy", module) for module in self.inventory.shapeless)
        if not subject.is_function:
            yield from (Observation("unregistered", owner) for owner in self.inventory.unregistered)

    def finish(self) -> Trace:
        """Close the graph, and return what the run has left. The run is useless afterwards."""
        recorder, subject, propagator = self.recorder, self.subject, self.recorder.propagator
        for resident, layout in self.inventory.layouts.items():
            if resident not in propagator.weight_nodes:
                propagator.add_weight(layout, resident)
        propagator.add_output(_in_plain_containers(self._result))
        trace = Trace(
            name=subject.name,
            graph=propagator.graph,
            modules=subject.infos(),
            classes={name: type(module) for name, module in subject.modules.items()},
            calls=tuple(recorder.scopes.calls),
            weights=self.inventory.weights,
            inputs=tuple(self.inputs.ports),
            outputs=tuple(self._outputs),
            timeline=tuple(recorder.kernels.timeline),
            callers_blocks=self.inputs.blocks,
            read_by_python=frozenset(recorder.readings.operations),
            observations=tuple(dict.fromkeys(self._observations())),
            buffer_kinds=self._changes.buffers.kinds,
            settings=self._changes.settings,
            step=self._step,
            failure=self.failure,
        )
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
