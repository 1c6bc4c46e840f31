"""The two modes that turn a run of `forward` into an fx graph.

A function mode appends a node for each torch call. A dispatch mode sees the operators under it, so
one rule for `mm` serves every layer.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import FrameType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fxsum import _torch
from fxsum._utils import limits
from fxsum._utils.frames import Places, caller_outside_fxsum
from fxsum._utils.limits import LimitReached
from fxsum._utils.process import is_told_of_a_gpu
from fxsum._utils.trees import replaced
from fxsum.errors import FxsumError
from fxsum.fake.conversion import Converter
from fxsum.fake.devices import ON_A_GPU, on_the_cpu
from fxsum.fake.history import Call
from fxsum.fake.operators import traits_of
from fxsum.fake.storage import Storage
from fxsum.fake.tensor import USUAL_FAKES, Fake, alias_of
from fxsum.fake.wrappers import is_traced_through
from fxsum.shape_prop.effects import take_over
from fxsum.shape_prop.functions import Function, Handling, function_of
from fxsum.shape_prop.kernels import Kernels
from fxsum.shape_prop.propagation import Propagator, Runner, TorchCall
from fxsum.shape_prop.record import Record, operand_of
from fxsum.shape_prop.values import ranges
from fxsum.shape_prop.values.reading import AS_ARRAY, read
from fxsum.shape_prop.values.replay import Values
from fxsum.tracing.conditions import Conditions
from fxsum.tracing.overrides import (
    attention,
    sparse_gradients,
    substitutes,
    triton_launch,
    wrapped_weights,
)
from fxsum.tracing.overrides.autocast import Autocast, is_autocast_on
from fxsum.tracing.progress import Progress
from fxsum.tracing.readings import Readings
from fxsum.tracing.scopes import Scopes
from fxsum.tracing.step.backward import BackwardLog
from fxsum.tracing.step.losses import named_outputs, refuse_real_leaves
from fxsum.tracing.trace import Finding

OnBackward = Callable[[Iterable[Tensor], Callable[[], Any]], None]
_PASS, _RECORD = Handling.PASS, Handling.RECORD
_DETACH = torch.ops.aten.detach.default
_LIFT = torch.ops.aten.lift_fresh.default
_INDICES_BYTES, _LARGE_INDICES_BYTES = 2**20, 2**26  # the most that are checked against a table

# A failed call is noted on its exception. Keeping the exception here instead would keep the tensors
# of its frames alive after `forward` has caught it.
FAILED_CALL = "fxsum_call"


def _holds_traced_wrapper(arguments: Any) -> bool:
    tensors: list[Tensor] = []
    replaced(arguments, Tensor, tensors.append)
    return any(map(is_traced_through, tensors))


class _Operators(_torch.DispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.no_function_modes():
            return self._handle(op, types, args, kwargs or {})


class Recorder(_torch.FunctionMode):
    """Sees torch's Python API; its `operators` mode sees the ATen calls underneath."""

    def __init__(self, converter: Converter, conditions: Conditions, has_dtensors: bool) -> None:
        super().__init__()
        self.converter, self.progress = converter, Progress()
        itself, is_training = weakref.proxy(self), conditions.is_training  # so that no cycle forms
        self.kernels = Kernels(
            converter,
            Values(conditions.macs_of),
            lambda what: itself.readings.note_drawn(what),
            (lambda storages: itself._note_write(storages)) if is_training else None,
        )
        needs_true_views = is_training or conditions.needs_autograd or conditions.needs_true_views
        self.propagator = Propagator.of_new_graph(self.kernels, needs_true_views)
        self.scopes = Scopes(self.kernels, self.progress)
        self.readings = Readings(self.scopes, self.progress, conditions.probes)
        self.backward = (
            BackwardLog(self.kernels, self.scopes, self.progress) if is_training else None
        )
        self.update_operators: list[Call] = []  # those of the optimizers' steps
        self.operators = _Operators(self._on_operator)
        self.autocast = Autocast(
            conditions.plan.autocast_dtype, partial(self.readings.note, "autocast")
        )
        self.substitutes = substitutes.Substitutes(
            lambda tensor, purpose: itself._real(tensor, purpose),
            lambda tensor: itself._known(tensor),
            conditions.is_unfused,
            conditions.plan.mesh,
        )
        self.inside: Function | None = None  # the torch call that is under way
        self._most_index_bytes = _INDICES_BYTES
        if conditions.checks_large_indices:
            self._most_index_bytes = _LARGE_INDICES_BYTES
        self._has_dtensors, self.has_sparse_gradients = has_dtensors, False
        self._on_backward: OnBackward | None = None
        self._other_calls = 0
        self._places = Places()

    def divert_backward(self, on_backward: OnBackward) -> None:
        """Hand each `backward()` that the model calls itself to a function, with its outputs."""
        self._on_backward = on_backward

    def close(self) -> None:
        """Drop what refers back to this. The garbage collector would be slow to free the graph."""
        del self.operators, self._on_backward
        if self.backward is not None:
            self.backward.own_hooks = None

    def with_modes(self, work: Callable[[], Any]) -> Any:
        with self.operators, self:
            return work()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = function_of(func)
        handling = function.handling
        if kwargs is None:
            kwargs = {}
        if self._has_dtensors and _torch.is_in_torchs_fake_mode():
            return func(*args, **kwargs)
        if handling is _PASS:
            if function.name in ON_A_GPU and is_told_of_a_gpu(caller_outside_fxsum()):
                return ON_A_GPU[function.name]
            return func(*args, **kwargs)
        if handling is not _RECORD:
            return self._unrecorded(function, types, args, kwargs)
        # Under vmap the tensors are functorch's wrappers, and only the operators below are ours.
        if self.inside is not None or _torch.under_functorch():
            return self._run_function(function, args, kwargs)
        return self._record(function, args, kwargs, self._run_function)

    def _unrecorded(self, function: Function, types: Any, args: Any, kwargs: Any) -> Any:
        handling = function.handling
        if handling is Handling.READ:
            fake = self.converter.adopt(args[0])
            if self.progress.phase == "optimizer" and self._only_scales_an_update(function, fake):
                return 1.0
            self.kernels.is_repeatable = False
            self.kernels.shared.take_in([fake])
            self.readings.operations.add(fake.fx_source)
            if (
                function.name in AS_ARRAY
                and fake.fx_layout.numel > 1
                and (fake.is_floating_point() or fake.is_complex())
            ):
                self.readings.note_array()
            values, shared = self.kernels.values, self.kernels.shared
            return read(function, fake, (args[1:], kwargs), values, shared, self.readings.answer)
        if handling is Handling.REDIRECT:
            return self._redirect(function, args, kwargs)
        if handling is Handling.SET_DATA:
            return take_over(self.converter.adopt(args[0]), self.converter.adopt(args[1]))
        if function.name in ("backward", "grad") and self.progress.phase == "forward":
            self.readings.note("differentiates")
        if function.name == "backward":
            refuse_real_leaves(args[0], self.converter)
            if self._on_backward and self.progress.phase == "forward":
                outputs = (tensor for _, tensor in named_outputs(args[0]))
                return self._on_backward(
                    outputs, partial(self._unrecorded, function, types, args, kwargs)
                )
        with self:
            if handling is Handling.OPEN:
                return _torch.enter_function(function.callable, types, args, kwargs)
            return substitutes.run_control_flow(function.name, args, kwargs)

    def _only_scales_an_update(self, function: Function, fake: Fake) -> bool:
        """Whether an optimizer reads a number such as a norm, which is slow to compute."""
        is_number = function.name in ("item", "float") and fake.is_floating_point()
        values = self.kernels.values
        return is_number and not (
            values.is_cheap(fake, _INDICES_BYTES) or values.follows_from_scalars(fake)
        )

    def _redirect(self, function: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
        tensor, *rest = args
        if is_lazy(tensor) or is_traced_through(tensor) or _torch.under_functorch():
            return function.callable(*args, **kwargs)
        fake = self.converter.adopt(tensor)
        if function.fx_attribute is None and function.name in vars(Fake):
            return getattr(fake, function.name)()
        return function.callable(fake, *replaced(rest, Tensor, self.converter.adopt), **kwargs)

    def _run_function(self, function: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
        hooks = None if self.backward is None else self.backward.hooks_to_follow()
        if hooks is None:
            return self._run_substitute(function, args, kwargs)
        with hooks:
            return self._run_substitute(function, args, kwargs)

    def _run_substitute(self, function: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
        args, kwargs = on_the_cpu(function.name, args, kwargs)
        if not is_autocast_on():
            return self.substitutes.call(function, args, kwargs)
        run = partial(self.substitutes.call, function)
        return self.autocast.run(function.name, run, args, kwargs)

    def _on_operator(
        self, op: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not isinstance(op, _torch.OpOverload):
            raise FxsumError(f"the higher-order operator {op} cannot be traced.")
        if self._has_dtensors and _torch.is_in_torchs_fake_mode():
            return op(*args, **kwargs)
        for kind in types:
            if (
                kind not in USUAL_FAKES
                and not issubclass(kind, Fake)
                and _holds_traced_wrapper((args, kwargs))
            ):
                if any(map(_torch.is_dtensor, _torch.tree_leaves(args))):
                    self._has_dtensors = True
                    return NotImplemented  # torch then dispatches it, and we see the local calls
                with self.operators, self, _torch.with_function_modes():
                    return kind.__torch_dispatch__(op, types, args, kwargs)
        traits = traits_of(op)
        if traits.name in sparse_gradients.MAKERS or (
            self.has_sparse_gradients and any(map(sparse_gradients.parts_of, args))
        ):
            self.has_sparse_gradients = True
            with self.operators:
                result = sparse_gradients.run(self.kernels, op, args, kwargs)
            if result is not NotImplemented:
                return result
        if traits.is_composite:  # it arrives whole when autograd is off altogether
            with self.operators:
                return _torch.decompose(op, args, kwargs)
        if self.inside is not None:
            return self.kernels.run_known(op, traits, args, kwargs)
        # No Python function led here: TorchScript, vmap, or the backward pass.
        if op is _DETACH and isinstance(args[0], Fake):
            return alias_of(self.converter.adopt(args[0]))
        if self.backward is not None and self.progress.phase == "backward":
            self.kernels.begin()
            result = self.kernels.run_known(op, traits, args, kwargs)
            self.backward.charge(tuple(self.kernels.ran))
            return result
        if op is _LIFT:  # `torch.from_numpy` reaches no function mode
            self.readings.arrays_taken += 1
            if not isinstance(args[0], Fake):
                fake = self.converter.adopt(args[0])
                with _torch.no_modes():
                    self.kernels.shared.borrow(fake, args[0])
        function = function_of(op)
        if function.handling is _PASS:
            return self.kernels.run(op, args, kwargs)
        return self._record(function, args, kwargs, self._run_operator)

    def _run_operator(self, function: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
        return self.kernels.run(function.callable, args, kwargs)

    def _record(self, function: Function, args: tuple[Any, ...], kwargs: Any, run: Runner) -> Any:
        """Run a call of the model's. In the forward pass it becomes a node."""
        if torch.is_inference_mode_enabled():  # whose tensors could not be views of the others
            with _torch.inference_mode(False), torch.no_grad():
                first = self.kernels.node
                result = self._record(function, args, kwargs, run)
            if self.backward is not None and self.progress.phase == "forward":
                self.backward.in_inference_mode.update(range(first, self.kernels.node))
            return result
        tensors: list[Fake] = []
        uncacheable: list[Any] = []
        given = self.converter.cache_key((*args, kwargs) if kwargs else args, tensors, uncacheable)
        if uncacheable:
            if any(map(is_traced_through, uncacheable)):
                return self._pass_to_wrapper(function, args, kwargs)
            args, kwargs = replaced((args, kwargs), Tensor, self.converter.adopt)
            self.readings.arrays_taken += any(
                isinstance(value, numpy.ndarray) for value in uncacheable
            )
        if self.converter.has_wrappers and any(fake.fx_wrapper is not None for fake in tensors):
            uncacheable, run = tensors, partial(self._run_on_wrappers, run, tensors)
        propagator, shared = self.propagator, self.kernels.shared
        if shared.is_active:
            shared.take_in(tensors)
        key, effect = (None, None) if uncacheable else propagator.look_up(function, given, tensors)
        call = TorchCall(function, args, kwargs, tensors, bool(uncacheable), run, key, effect)
        phase, is_rehearsal = self.progress.phase, self.progress.is_rehearsal
        backward = self.backward if phase == "backward" else None
        record = None
        self.inside = function
        try:
            if phase != "forward" or is_rehearsal or (effect and effect.is_idle):
                result, _, operators = propagator.run_call(call)
            else:
                node = propagator.add_call(call)
                result, record, operators = propagator.run_node(node), node.meta.get("fxsum"), ()
        except Exception as error:
            vars(error)[FAILED_CALL] = function.name, function.label, list(map(operand_of, tensors))
            if backward is not None:  # checkpointing stops its recomputation by raising
                backward.charge(tuple(self.kernels.ran))
            raise
        finally:
            self.inside = None
        if shared.is_active:
            shared.give_out(tensors)
        if record is not None:
            self._place(record, tensors, kwargs)
            return result
        if phase == "optimizer" and not is_rehearsal:
            self.update_operators += operators
        elif backward is not None:
            backward.charge(operators)
        self._other_calls += 1
        if self._other_calls > limits.OTHER_CALLS:
            raise LimitReached(f"did not end within the limit of {limits.OTHER_CALLS:,} calls")
        return result

    def _note_write(self, storages: list[Storage]) -> None:
        """Remember the line that writes to some storages, in case autograd has saved one."""
        label = "an operator" if self.inside is None else self.inside.label
        if self.progress.phase == "optimizer":
            label = "an optimizer's step"
        written_by = label, self._places.calling(sys._getframe(1), self.scopes.place)
        for storage in storages:
            storage.written_by = written_by

    def launch(self, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        """Record the launch of a Triton kernel."""
        with _torch.no_function_modes():
            run = partial(triton_launch.run, self.kernels)
            self._record(triton_launch.function_for(kernel), args, kwargs, run)

    def _pass_to_wrapper(self, function: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
        """Leave a call to a wrapper's own code. What that does to its tensors is recorded."""
        if function.label == "attention" and args and args[0].is_nested:
            with self:
                return attention.jagged_attention(*args, **kwargs)
        args, kwargs = on_the_cpu(function.name, args, kwargs)
        return function.callable(*args, **kwargs)

    def _run_on_wrappers(
        self, run: Runner, tensors: list[Fake], function: Function, args: Any, kwargs: Any
    ) -> Any:
        dense = partial(run, function, args, kwargs)
        if self.progress.is_silent:
            return dense()
        result, is_true = wrapped_weights.run(
            self.kernels, function.callable, dense, (args, kwargs), tensors
        )
        if not is_true:
            kinds = (
                type(fake.fx_wrapper).__name__ for fake in tensors if fake.fx_wrapper is not None
            )
            self.readings.note("wrapper", next(kinds))
        return result

    def _place(self, record: Record, tensors: list[Fake], kwargs: dict[str, Any]) -> None:
        """Note where in the model a new operation is, and check it against the limits."""
        record.call = self.scopes.current
        record.place = self._places.calling(sys._getframe(3), self.scopes.place)
        if record.function in ranges.CHECKED:
            most_bytes, values = self._most_index_bytes, self.kernels.values
            if found := ranges.excess(record.function, tensors, kwargs, values, most_bytes):
                self.readings.note(*found, record.place)
        limit = limits.OPERATIONS
        if self.backward is not None:
            self.backward.claim(record)
            limit //= 2
        if self.propagator.node_count > limit:
            raise LimitReached(f"did not end within the limit of {limit:,} operations")

    def note_here(self, finding: Finding, detail: str) -> None:
        """Note something at the line of the model's code that is running."""
        if self.progress.phase == "forward":
            place = self._places.innermost(sys._getframe(1), self.scopes.place)
            self.readings.note(finding, detail, place)

    def note_warning(self, text: str, caller: FrameType) -> None:
        """Note a warning of torch's functions and layers. Its others are about this machine."""
        if "torch.compile" in text:  # which runs eagerly here, whether the model uses it or not
            return
        if self.inside is not None or caller.f_globals.get("__name__", "").startswith("torch.nn."):
            self.note_here("warning", " ".join(text.partition(" (Triggered internally")[0].split()))

    def _known(self, tensor: Tensor) -> Tensor | None:
        """Return values that only the estimate of time needs, or None if they had to be drawn."""
        self.kernels.is_repeatable = False
        return self.kernels.values.if_known(self.converter.adopt(tensor))

    def _real(self, tensor: Tensor, purpose: str) -> Tensor:
        self.kernels.is_repeatable = False
        value, drawn = self.kernels.values.of(self.converter.adopt(tensor))
        if drawn and purpose:
            self.readings.note_drawn(purpose)
        return value
