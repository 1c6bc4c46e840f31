"""The memory of a training step: gradients, the optimizer's state, and one device's share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import nn

from fxsum.dag.records import Settings, Weight
from fxsum.errors import FxsumError
from fxsum.fake.tensor import Fake
from fxsum.model.inputs import tensors_by_path
from fxsum.tracing.run import Run

OptimizerFactory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
OPTIMIZERS: dict[str, OptimizerFactory] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}
# What each way of sharding splits between the devices.
SHARDED = {
    "ddp": (),
    "zero1": ("optimizer",),
    "zero2": ("optimizer", "grads"),
    "fsdp": ("optimizer", "grads", "weights"),
}


class StepMemory(NamedTuple):
    param_bytes: int
    grad_bytes: int
    optimizer_bytes: int
    peak_bytes: int


def _share(nbytes: int, shape: tuple[int, ...], devices: int) -> int:
    """The first device's: whole rows, as FSDP2 splits the first dimension."""
    rows = shape[0] if shape else 1
    return nbytes * ceil(rows / devices) // rows if rows else 0


def _optimizer_state(run: Run, optimizer: str | OptimizerFactory) -> list[tuple[Fake, int]]:
    """Take one step, and return each tensor of the state with the number that are like it."""
    parameters = [each for each in run.inventory.parameters if each.requires_grad]
    copies = dict.fromkeys(map(id, parameters), 1)
    if isinstance(optimizer, str):
        # These treat all parameters alike, so one of each kind tells as much as all of them.
        kinds = Counter((each.fx_layout, each.grad is None) for each in parameters)
        one_of = {(each.fx_layout, each.grad is None): each for each in parameters}
        parameters = list(one_of.values())
        copies = {id(each): kinds[kind] for kind, each in one_of.items()}
        optimizer = OPTIMIZERS[optimizer]
    if not parameters:
        return []
    try:
        with run.recorder.operators, run.recorder, run.recorder.scopes.muted():
            instance: Any = optimizer(parameters)  # type: ignore[arg-type]
            if not isinstance(instance, torch.optim.Optimizer):
                raise TypeError(f"it returned a {type(instance).__name__}")
            held = (each for group in instance.param_groups for each in group["params"])
            if not all(isinstance(each, Fake) for each in held):
                raise TypeError("it holds the model's own parameters, not those that it was given")
            instance.step(lambda: 0.0)
    except Exception as error:
        raise FxsumError(
            f"The optimizer could not take a step: {error}. Pass a function from parameters to an "
            "optimizer, as in lambda parameters: torch.optim.SGD(parameters, momentum=0.9)."
        ) from error
    return [
        (run.twins.adopt(tensor), copies.get(id(parameter), 1))
        for parameter, state in instance.state.items()
        for _, tensor in tensors_by_path(state)
    ]


def _gathered_bytes(run: Run, weights: Iterable[Weight]) -> int:
    """What FSDP holds whole at once, with each block of a stack a unit, and the rest another."""
    stacks = {
        name
        for name, module in run.subject.modules.items()
        if isinstance(module, nn.ModuleList | nn.Sequential)
    }
    units: Counter[str | None] = Counter()
    for weight in weights:
        parts = weight.module.split(".")
        depths = (n for n in range(len(parts)) if weight.module and ".".join(parts[:n]) in stacks)
        depth = next(depths, None)
        units[None if depth is None else ".".join(parts[: depth + 1])] += weight.nbytes
    outside = units.pop(None, 0)
    # The block that runs, and the next one, which is fetched meanwhile.
    return outside + sum(nbytes for _, nbytes in units.most_common(2))


def step_memory(
    run: Run,
    weights: list[Weight],
    buffers: int,
    optimizer: str | OptimizerFactory | None,
    settings: Settings,
) -> StepMemory:
    """`weights` are the parameters; `buffers` the other bytes that are there all along."""
    recorder, sharded = run.recorder, SHARDED[settings.sharding or "ddp"]

    def share(what: str, nbytes: int, shape: tuple[int, ...]) -> int:
        return _share(nbytes, shape, settings.devices) if what in sharded else nbytes

    param_bytes = sum(share("weights", each.nbytes, each.shape) for each in weights)
    grad_bytes = 0
    shed: Counter[int] = Counter()  # by backward operation, what other devices then take over
    for parameter, nbytes, born in run.grads:
        own = share("grads", nbytes, parameter.fx_layout.shape)
        grad_bytes += own
        shed[born - run.backward_start] += nbytes - own
    high = max((each.live for each in recorder.operations), default=0)
    held, gone = recorder.inputs.live + recorder.past.live, 0
    for number, (_, _, step_high) in enumerate(recorder.backward or ()):
        high = max(high, step_high + held - gone)
        gone += shed[number]
    recorder.backward = None
    state = _optimizer_state(run, optimizer) if optimizer is not None else []
    optimizer_bytes = sum(
        count * share("optimizer", each.fx_layout.info.nbytes, each.fx_layout.shape)
        for each, count in state
    )
    gathered = _gathered_bytes(run, weights) if "weights" in sharded and settings.devices > 1 else 0
    peak = param_bytes + gathered + buffers + optimizer_bytes + high
    return StepMemory(param_bytes, grad_bytes, optimizer_bytes, peak)
