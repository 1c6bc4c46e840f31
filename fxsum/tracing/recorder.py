"""The two modes that turn a run of `forward` into a list of operations."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn.parameter import is_lazy

from fxsum import _torch
from fxsum._utils import limits
from fxsum._utils.limits import LimitReached
from fxsum.dag.records import TensorInfo
from fxsum.errors import FxsumError
from fxsum.fake.conversion import Twins
from fxsum.fake.devices import on_the_cpu
from fxsum.fake.operators import traits_of
from fxsum.fake.tensor import Fake, Ledger, Storage, alias_of
from fxsum.shape_prop.effects import Call, replaced
from fxsum.shape_prop.functions import Function, Handling, function_of
from fxsum.shape_prop.kernels import Kernels, take_over
from fxsum.shape_prop.propagation import Propagator, Runner
from fxsum.shape_prop.values.reading import read
from fxsum.shape_prop.values.replay import Values
from fxsum.tracing.losses import refuse_real_leaves
from fxsum.tracing.overrides import substitutes
from fxsum.tracing.overrides.autocast import Autocast
from fxsum.tracing.scopes import Scopes

_PASS, _RECORD = Handling.PASS, Handling.RECORD
_DETACH = torch.ops.aten.detach.default

_INDICES_BYTES, _LARGE_INDICES_BYTES = 2**20, 2**26  # the most that are checked against a table


class Operand(NamedTuple):
    tensor: TensorInfo
    source: int  # the node that it came from, or -1
    writer: int  # the node that last wrote to its storage, or -1
    born: int  # the node that made its storage, or -1
    resident: Storage | None  # the weight or constant that it is, or is a view of


@dataclass(slots=True)
class Operation:
    function: Function
    call: int
    operands: list[Operand]
    outputs: tuple[TensorInfo, ...]
    kernels: tuple[Call, ...]
    new_bytes: int
    high: int  # the most that the call's own tensors took while it ran
    held_inputs: int
    held_cache: int
    fx_node: fx.Node

    @property
    def live(self) -> int:
        """The most bytes alive while it ran, weights and buffers aside."""
        return self.high + self.held_inputs + self.held_cache


# A failed call is noted on its exception. Keeping the exception here instead would keep the tensors
# of its frames alive after `forward` has caught it.
FAILED_CALL = "fxsum_call"


class Failure(NamedTuple):
    function: Function
    operands: list[Operand]


class Drawn(NamedTuple):
    module: str
    what: str
    answer: object


def operand_of(fake: Fake) -> Operand:
    storage = fake.fx_storage
    resident = storage if storage.ledger is None else None
    fields = fake.fx_layout.info, fake.fx_source, storage.writer, storage.born, resident
    return tuple.__new__(Operand, fields)  # twice as fast as the constructor


def _as_outputs(made: list[Fake], node: int) -> tuple[tuple[TensorInfo, ...], int]:
    """Mark tensors as a node's. Returns their descriptions, and the bytes of their new storages."""
    if len(made) == 1:
        made[0].fx_source, storage = node, made[0].fx_storage
        return (made[0].fx_layout.info,), storage.nbytes if storage.born == node else 0
    for fake in made:
        fake.fx_source = node
    new = {fake.fx_storage for fake in made if fake.fx_storage.born == node}
    return tuple([fake.fx_layout.info for fake in made]), sum(each.nbytes for each in new)


class _Operators(_torch.DispatchMode):
    def __init__(self, handle: Callable[..., Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _torch.no_function_modes():
            return self._handle(op, args, kwargs or {})


class Recorder(_torch.FunctionMode):
    """Sees torch's Python API; its `operators` mode sees the ATen calls underneath."""

    def __init__(
        self, twins: Twins, macs_of: Callable[[Call], int], autocast: torch.dtype | None
    ) -> None:
        super().__init__()
        self.twins, self.values = twins, Values(macs_of)
        self.kernels = Kernels(twins, self.values, self._note_drawn)
        self.propagator = Propagator(self.kernels)
        self.scopes = Scopes(self.kernels)
        self.operators = _Operators(self._on_operator)
        self.autocast = None if autocast is None else Autocast(autocast)
        self.inputs, self.past = Ledger(), Ledger()  # the caller's tensors; those that are a cache
        self.operations: list[Operation] = []
        self.drawn: list[Drawn] = []
        self.out_of_range: dict[str, str] = {}  # a message for each module
        self.read_by_python: set[int] = set()  # nodes
        self.tracks_autograd = self.checks_large_indices = False
        self.images = self._other_calls = 0
        # In the backward pass: the forward node that is charged, its operators, and the high mark.
        self.backward: list[tuple[int, tuple[Call, ...], int]] | None = None
        self._sequence_numbers: list[int] = []
        self._sequence_nodes: list[int] = []
        self._drawn_reads: dict[int, int] = {}
        self._inside: Function | None = None
        self._entered: set[Function] = set()

    @property
    def is_inside(self) -> bool:
        """Whether a torch call is under way."""
        return self._inside is not None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = function_of(func)
        handling = function.handling
        if kwargs is None:
            kwargs = {}
        if handling is _PASS:
            return func(*args, **kwargs)
        if handling is not _RECORD:
            return self._unrecorded(function, types, args, kwargs)
        # Under vmap the tensors are functorch's wrappers, and only the operators below are ours.
        if self._inside is not None or _torch.under_functorch():
            return self._run_function(function, args, kwargs)
        return self._record(function, args, kwargs, self._run_function)

    def _unrecorded(self, function: Function, types: Any, args: Any, kwargs: Any) -> Any:
        handling = function.handling
        if handling is Handling.READ:
            fake = self.twins.adopt(args[0])
            self.kernels.is_repeatable = False
            self.read_by_python.add(fake.fx_source)
            return read(function, fake, (args[1:], kwargs), self.values, self._note_drawn)
        if handling is Handling.REDIRECT:
            return self._redirect(function, args, kwargs)
        if handling is Handling.SET_DATA:
            return take_over(self.twins.adopt(args[0]), self.twins.adopt(args[1]))
        if function.name == "backward":
            refuse_real_leaves(args[0], self.twins)
        with self:
            if handling is Handling.OPEN:
                return _torch.enter_function(function.callable, types, args, kwargs)
            return substitutes.run_control_flow(function.name, args, kwargs)

    def _redirect(self, function: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
        tensor, *rest = args
        if is_lazy(tensor) or _torch.under_functorch():
            return function.callable(*args, **kwargs)
        fake = self.twins.adopt(tensor)
        if function.fx_attribute is None and function.name in vars(Fake):
            return getattr(fake, function.name)()
        return function.callable(fake, *replaced(rest, Tensor, self.twins.adopt), **kwargs)

    def _run_function(self, function: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
        args, kwargs = on_the_cpu(function.name, args, kwargs)
        if self.autocast is None:
            return substitutes.call(function, self._real, args, kwargs)
        # Autocast's rules are for the C++ functions that Python ones end in.
        if function.is_python and function not in self._entered:
            self._entered.add(function)
            try:
                with self:
                    return _torch.enter_function(function.callable, (Tensor,), args, kwargs)
            finally:
                self._entered.remove(function)
        run = partial(substitutes.call, function, self._real)
        return self.autocast.run(function.name, run, args, kwargs)

    def _on_operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, _torch.OpOverload):
            raise FxsumError(f"the higher-order operator {op} cannot be traced.")
        if traits_of(op).is_composite:  # it arrives whole when autograd is off altogether
            with self.operators:
                return _torch.decompose(op, args, kwargs)
        if self._inside is not None:
            return self.kernels.run(op, args, kwargs)
        # No Python function led here: TorchScript, vmap, or the backward pass.
        if op is _DETACH and isinstance(args[0], Fake):
            return alias_of(self.twins.adopt(args[0]))
        if self.backward is not None:
            return self._run_backward_operator(op, args, kwargs)
        function = function_of(op)
        if function.handling is _PASS:
            return self.kernels.run(op, args, kwargs)
        return self._record(function, args, kwargs, self._run_operator)

    def _run_operator(self, function: Function, args: tuple[Any, ...], kwargs: Any) -> Any:
        return self.kernels.run(function.callable, args, kwargs)

    def _run_backward_operator(self, op: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        kernels = self.kernels
        kernels.begin()
        result = kernels.run(op, args, kwargs)
        self._charge_backward(tuple(kernels.ran))
        return result

    def _record(self, function: Function, args: tuple[Any, ...], kwargs: Any, run: Runner) -> Any:
        if torch.is_inference_mode_enabled():  # whose tensors could not be views of the others
            with _torch.inference_mode(False), torch.no_grad():
                return self._record(function, args, kwargs, run)
        tensors: list[Fake] = []
        odd: list[Any] = []
        signature = self.twins.signature((*args, kwargs) if kwargs else args, tensors, odd)
        operands = list(map(operand_of, tensors))
        kernels = self.kernels
        ledger, node = kernels.ledger, kernels.node
        ledger.high = ledger.live
        self._inside = function
        try:
            if odd:
                args, kwargs = replaced((args, kwargs), Tensor, self.twins.adopt)
            result, made, ran = self.propagator.run_call(
                function, args, kwargs, tensors, None if odd else signature, run
            )
        except Exception as error:
            vars(error)[FAILED_CALL] = Failure(function, operands)
            if self.backward is not None:  # checkpointing stops its recomputation by raising
                self._charge_backward(tuple(kernels.ran))
            raise
        finally:
            self._inside = None
        if self.backward is not None:
            self._charge_backward(ran)
        has_no_effect = not ran and all(
            fake.fx_node is not None or fake.fx_storage.ledger is None for fake in made
        )
        if has_no_effect or self.backward is not None or self.scopes.is_muted:
            self._other_calls += 1
            if self._other_calls > limits.OTHER_CALLS:
                raise LimitReached(f"did not end within the limit of {limits.OTHER_CALLS:,} calls")
            return result
        fx_node = self.propagator.add_call(function, args, kwargs, result, len(tensors))
        if not made:  # an assignment such as `x[0] = y`
            made = [tensor for tensor in tensors if tensor.fx_storage.writer == node]
        outputs, new_bytes = _as_outputs(made, node)
        if odd:
            operands += self._packed_operands(odd)
        if function.name == "embedding" and len(tensors) == 2:
            self._check_indices(*sorted(tensors, key=Tensor.is_floating_point))
        self.operations.append(
            Operation(
                function,
                self.scopes.current,
                operands,
                outputs,
                ran,
                new_bytes,
                ledger.high,
                self.inputs.live,
                self.past.live,
                fx_node,
            )
        )
        if self.tracks_autograd:
            self._mark_sequence(node)
        kernels.node = node + 1
        limit = limits.OPERATIONS // 2 if self.tracks_autograd else limits.OPERATIONS
        if self.propagator.count > limit:
            raise LimitReached(f"did not end within the limit of {limit:,} operations")
        return result

    def _check_indices(self, indices: Fake, table: Fake) -> None:
        """A sequence longer than a table of positions has sound shapes, and still cannot run."""
        limit = _LARGE_INDICES_BYTES if self.checks_large_indices else _INDICES_BYTES
        largest, rows = self.values.largest_if_cheap(indices, limit), table.fx_layout.shape[0]
        if largest is not None and largest >= rows:
            self.out_of_range[self.scopes.module] = (
                f"looks up row {largest:,} of a table of {rows:,}, so a real run would fail here."
            )

    def _packed_operands(self, odd: list[Any]) -> list[Operand]:
        return [
            Operand(layout.info, -1, -1, -1, storage)
            for value in odd
            if isinstance(value, torch.ScriptObject)
            for layout, storage in self.twins.packed(value).parts
        ]

    def _mark_sequence(self, node: int) -> None:
        """Autograd nodes made since the last mark belong to `node`."""
        self._sequence_numbers.append(_torch.next_sequence_number())
        self._sequence_nodes.append(node)

    def _charge_backward(self, ran: tuple[Call, ...]) -> None:
        assert self.backward is not None
        node = self.scopes.recomputed_node()
        if node is None:
            number = _torch.running_backward_node()
            at = (
                len(self._sequence_numbers)
                if number is None
                else bisect_right(self._sequence_numbers, number)
            )
            node = self._sequence_nodes[min(at, len(self._sequence_nodes) - 1)]
        if torch.is_grad_enabled():
            self._mark_sequence(node)
        ledger = self.kernels.ledger
        self.backward.append((node, ran, ledger.high))
        ledger.high = ledger.live
        self.kernels.node += 1

    def _real(self, tensor: Tensor, purpose: str) -> Tensor:
        self.kernels.is_repeatable = False
        value, drawn = self.values.of(self.twins.adopt(tensor))
        if drawn and purpose:
            self._note_drawn(purpose)
        return value

    def _note_drawn(self, what: str, answer: object = None) -> None:
        if self.scopes.is_muted:
            return
        call = self.scopes.current
        limit = limits.DRAWN_READS + limits.DRAWN_READS_AN_IMAGE * max(self.images - 1, 0)
        self.drawn.append(Drawn(self.scopes.module, what, answer))
        self._drawn_reads[call] = self._drawn_reads.get(call, 0) + 1
        if self._drawn_reads[call] > limit:
            raise LimitReached(
                f"did not end within the limit of {limit:,} operations that read drawn "
                "values. It seems to loop until a value is reached that random ones never give; "
                "pass real weights and inputs, or bound the loop"
            )
