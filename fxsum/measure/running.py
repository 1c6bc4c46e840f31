"""One real call or training step of a model's copy, which can be repeated."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.profiler import record_function

from fxsum._utils.trees import tensors_by_path
from fxsum._utils.undo import Undo
from fxsum.dag.measurements import Measurements
from fxsum.errors import FxsumError, named
from fxsum.measure.real import RealCopy
from fxsum.measure.writes import OutsideWrites
from fxsum.model.inputs import Arguments
from fxsum.plans.plan import Plan
from fxsum.tracing.step import losses, optimizers

MODULE_MARK, UPDATE_MARK = "fxsum module ", "fxsum update"
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adamw-foreach": partial(torch.optim.AdamW, foreach=True),
    "adam-fused": partial(torch.optim.Adam, fused=True),
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "adafactor": torch.optim.Adafactor,
}


def optimizer_factory(plan: Plan) -> Callable[..., torch.optim.Optimizer] | None:
    if not isinstance(plan.optimizer, str):
        return plan.optimizer
    if plan.optimizer not in _OPTIMIZERS:
        raise FxsumError(
            f"profile cannot run {named('optimizer', plan.optimizer)}. Pass one of "
            f"{', '.join(_OPTIMIZERS)}, or in Python a function that makes an optimizer.",
            option="optimizer",
        )
    return _OPTIMIZERS[plan.optimizer]


class RealRun:
    """Holds a model's copy, and runs it on fresh copies of the inputs."""

    def __init__(
        self, model: Any, given: Arguments, plan: Plan, traced: Measurements, device: torch.device
    ) -> None:
        self.device, self._given, self._plan, self._traced = device, given, plan, traced
        self._copy = RealCopy(model, device, plan.dtype)
        self._copy.set_training(plan.is_training)
        self._loss = self._copy.copier.copy(plan.loss, is_hook=True)
        self._optimizer: torch.optim.Optimizer | None = None

    def wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def arguments(self) -> Arguments:
        """Copy the inputs anew, as a call may write to them or fill a cache among them."""
        return self._copy.arguments(self._given, self._traced)

    def _held(self, arguments: Arguments) -> list[Tensor]:
        root = self._copy.root
        tensors = [it for it in (*root.parameters(), *root.buffers()) if not is_lazy(it)]
        tensors += (tensor for _, tensor in tensors_by_path([arguments.args, arguments.kwargs]))
        return tensors + list(optimizers.state_tensors(filter(None, [self._optimizer])))

    def warm_up(self, undo: Undo) -> None:
        """Fill caches and make the optimizer's state. `undo` gets what restores outside tensors."""
        arguments = self.arguments()
        with OutsideWrites(self._held(arguments), undo):
            self._step(arguments)

    def held_bytes(self, arguments: Arguments) -> int:
        """Count what is on the device before a call: weights, inputs and the optimizer's state."""
        tensors = self._held(arguments)
        dense = (it for it in tensors if it.layout is torch.strided and it.device == self.device)
        storages = (tensor.untyped_storage() for tensor in dense)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def mark_modules(self) -> None:
        """From now on, show each module's call to the profiler."""
        for name, module in self._copy.modules.items():
            if not isinstance(module, torch.jit.ScriptModule):
                vars(module)["forward"] = partial(self._marked, name, module.forward)

    def _marked(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        with record_function(MODULE_MARK + name):
            return forward(*args, **kwargs)

    def seconds(self, arguments: Arguments) -> float:
        """Run once, and return how long that took."""
        self.wait()
        start = perf_counter()
        self._step(arguments)
        self.wait()
        return perf_counter() - start

    def _step(self, arguments: Arguments) -> None:
        plan = self._plan
        casting = torch.autocast(self.device.type, plan.autocast, plan.autocast is not None)
        with torch.set_grad_enabled(plan.is_training), casting:
            result = self._copy.entry(*arguments.args, **arguments.kwargs)
            terms = self._terms(result) if plan.is_training else []
        if not terms:
            return
        if self._loss is not None:
            del result
        root = self._copy.root
        trainable = [weight for weight in root.parameters() if weight.requires_grad]
        with torch.enable_grad():
            sums = [term.sum() for term in terms]
        torch.autograd.backward(sums, inputs=trainable if _has_outside_leaf(sums, root) else None)
        if factory := optimizer_factory(plan):
            self._optimizer = self._optimizer or factory(trainable)
            with record_function(UPDATE_MARK):
                self._optimizer.step()
        root.zero_grad()

    def _terms(self, result: Any) -> list[Tensor]:
        """Return what the backward pass starts from, as the trace chose it."""
        if self._traced.step is None or not self._traced.step.loss:
            return []
        if self._loss is None:
            return [tensor for _, tensor in losses.default_losses(result)]
        is_named = isinstance(self._loss, str)
        return [losses.output_named(result, self._loss) if is_named else self._loss(result)]


def _has_outside_leaf(outputs: list[Tensor], root: nn.Module) -> bool:
    """Whether a gradient would go to a tensor that is not the copy's, and so may be the user's."""
    own = set(map(id, root.parameters()))
    nodes = losses.autograd_nodes(outputs)
    return any(id(node.variable) not in own for node in nodes if hasattr(node, "variable"))
