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
from torch import Tensor

from fxsum import _torch
from fxsum._utils import process
from fxsum._utils.limits import LimitReached
from fxsum._utils.trees import tensors_by_path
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
from fxsum.tracing.backward import BackwardLog
from fxsum.tracing.losses import candidates, loss_of, refuse_real_leaves
from fxsum.tracing.optimizers import optimizer_state
from fxsum.tracing.recorder import FAILED_CALL, Recorder
from fxsum.tracing.scopes import FAILED_MODULE, Scopes
from fxsum.tracing.trace import Failure, Finding, Gradient, Observation, Port, Step, Trace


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
        self.recorder = Recorder(converter, conditions.macs_of, options["autocast"])
        self.recorder.checks_large_indices = conditions.checks_large_indices
        self.recorder.substitutes.is_unfused = conditions.is_unfused
        self.recorder.pretends_gpu = conditions.pretends_gpu
        self.inventory = Inventory(self.subject, converter)
        self.inputs = Inputs(self.subject, self.recorder)
        self.inputs.has_other_values = conditions.has_other_values
        self.failure: Failure | None = None
        self._arguments: Arguments | None = None
        self._result: Any = None
        self._outputs: list[Port] = []
        self._step: Step | None = None
        self._lacks_loss = self._has_new_parameters = self._grew = False

    def prepare(self, arguments: Arguments) -> Arguments:
        """Make the model ready to be called, and return the arguments with fake tensors."""
        recorder, subject, conditions = self.recorder, self.subject, self.conditions
        floating, corrected = self.inventory.first_dtype(), conditions.input_dtypes
        with recorder.scopes.muted(), torch.no_grad():
            recorder.with_modes(partial(subject.set_training, conditions.is_training))
        if conditions.warms_up:
            inputs = Inputs(subject, recorder)
            self._warm_up(
                inputs.copied(arguments, floating, corrected, conditions.arrays_as_tensors)
            )
        for name, module in subject.modules.items():
            recorder.scopes.watch(name, module)
        return self.inputs.copied(arguments, floating, corrected, conditions.arrays_as_tensors)

    def _warm_up(self, arguments: Arguments) -> None:
        """Call the model once, unrecorded, and take what that builds as part of it."""
        subject = self.subject
        with self.failure_caught(), self.recorder.scopes.muted():
            self.call(torch.no_grad()(lambda: subject.entry(*arguments.args, **arguments.kwargs)))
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
        changes: list[Change] = [self.recorder.autocast.follow_regions]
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
        work = partial(subject.entry, *arguments.args, **arguments.kwargs)
        if subject.entry is not subject.root:
            work = partial(recorder.scopes.run, "", subject.entry, arguments.args, arguments.kwargs)
        with self.failure_caught(), ExitStack() as stack:
            if self.conditions.is_training:
                log = recorder.backward = BackwardLog(recorder.kernels, recorder.scopes)
                hooks = torch.autograd.graph.saved_tensors_hooks(
                    lambda tensor: log.save(tensor, recorder.inside is not None), lambda kept: kept
                )
                if self.conditions.hooks_saved_tensors:
                    stack.enter_context(hooks)
                    log.own_hooks = _torch.saved_tensor_hooks()
            self._result = self.call(work)
            self._grew = self._has_new_parameters and any(self._built_parameters())
            if self.conditions.is_training:
                refuse_real_leaves(self._result, recorder.converter)
            seen: set[int] = set()
            for path, tensor in tensors_by_path(self._result):
                operand = operand_of(recorder.converter.adopt(tensor))
                self._outputs.append(Port(path or "output", operand, id(tensor) in seen))
                seen.add(id(tensor))
        if self.inventory.shapeless:
            self.inventory = Inventory(subject, recorder.converter)
        self._list_unregistered()

    def _list_unregistered(self) -> None:
        """Add the parameters that the call used and no module lists, as those in a plain list."""
        recorder, weights = self.recorder, self.inventory.weights
        for resident, parameter in recorder.converter.parameters.items():
            node = recorder.propagator.weight_nodes.get(resident)
            if resident not in weights and node is not None and node.users:
                call = record_of(next(iter(node.users))).call
                self.inventory.add_unregistered(recorder.scopes.calls[call].module, parameter)

    def backward(self) -> None:
        """Run the backward pass of a training step, and step its optimizer."""
        recorder, log = self.recorder, self.recorder.backward
        assert log is not None
        log.begin(candidates(self._result))
        with self.failure_caught(in_backward=True):
            changes = self._stand_ins()
            loss = loss_of(self._result)
            self._lacks_loss = loss is None
            if loss is not None and recorder.kernels.node > len(self.inputs.ports):
                run_with(changes, partial(recorder.with_modes, partial(_differentiate, loss, log)))
        log.end()
        if self.failure is None:
            parameters, optimizer = self.inventory.parameters, self.conditions.options["optimizer"]
            gradients = [
                Gradient(grad.fx_layout.shape, _bytes_of(grad), grad.fx_storage.block)
                for parameter in parameters
                if isinstance(grad := parameter.grad, Fake)
            ]
            state = optimizer_state(recorder, parameters, optimizer) if optimizer else []
            self._step = Step(gradients, state)

    def _observations(self) -> Iterator[Observation]:
        state, subject = self.recorder.converter.state, self.subject
        # An array that is handed straight back to the caller steered nothing.
        leaves = _torch.tree_leaves(self._result) if self.recorder.readings.observations else ()
        returned = {id(leaf) for leaf in leaves if isinstance(leaf, numpy.ndarray)}
        for observation, answer in self.recorder.readings.observations:
            if id(answer) not in returned:
                yield observation
        flags: dict[Finding, bool] = {
            "strays": state.has_strays,
            "addresses": state.gave_addresses,
            "arrays": self.inputs.has_arrays,
            "offloaded": subject.is_offloaded,
            "sharded": subject.copier.is_sharded,
            "invented": self.recorder.kernels.values.gave_invented,
            "grew": self._grew,
            "no-loss": self._lacks_loss,
        }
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
            step=self._step,
            failure=self.failure,
        )
        # Break the cycles, as the garbage collector takes twice as long to free the rest.
        for module in subject.modules.values():
            Scopes.unwatch(module)
        for holder in (recorder.kernels, recorder, subject, self):
            vars(holder).clear()
        return trace


def _bytes_of(gradient: Fake) -> int:
    parts = gradient.fx_storage.parts
    return (
        sum(part.fx_layout.info.nbytes for part in parts) if parts else gradient.fx_storage.nbytes
    )


def _differentiate(loss: Tensor, log: BackwardLog) -> None:
    with torch.enable_grad():
        if loss.is_complex():
            loss = torch.view_as_real(loss.resolve_conj())
        if loss.dim():
            log.is_counting = False
            loss = loss.sum()
            log.is_counting = True
        torch.autograd.backward(loss)


def _in_plain_containers(value: Any) -> Any:
    """Return a result in dicts, lists and tuples, as fx can write no other containers."""
    if isinstance(value, Mapping):
        return {key: _in_plain_containers(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = map(_in_plain_containers, value)
        return list(items) if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, Tensor | bool | int | float | str):
        return value
    return tuple(tensor for _, tensor in tensors_by_path(value)) or None
