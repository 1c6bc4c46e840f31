"""Steps an optimizer on fake parameters, to see what state it keeps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from fxsum._utils.trees import tensors_by_path
from fxsum.dag.records import TensorInfo
from fxsum.errors import FxsumError
from fxsum.fake.tensor import Fake
from fxsum.options import OptimizerFactory
from fxsum.tracing.recorder import Recorder

_BY_NAME: dict[str, OptimizerFactory] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


def optimizer_state(
    recorder: Recorder, parameters: Sequence[Fake], optimizer: str | OptimizerFactory
) -> list[tuple[TensorInfo, int]]:
    """Take one step, and return each tensor of the state with the number that are like it."""
    parameters = [weight for weight in parameters if weight.requires_grad]
    copies = dict.fromkeys(map(id, parameters), 1)
    if isinstance(optimizer, str):
        # These treat all parameters alike, so one of each kind tells as much as all of them.
        kinds = Counter((weight.fx_layout, weight.grad is None) for weight in parameters)
        one_of = {(weight.fx_layout, weight.grad is None): weight for weight in parameters}
        parameters = list(one_of.values())
        copies = {id(weight): kinds[kind] for kind, weight in one_of.items()}
        optimizer = _BY_NAME[optimizer]
    if not parameters:
        return []
    try:
        with recorder.operators, recorder, recorder.scopes.muted():
            instance: Any = optimizer(parameters)  # type: ignore[arg-type]
            if not isinstance(instance, torch.optim.Optimizer):
                raise TypeError(f"it returned a {type(instance).__name__}")
            held = (weight for group in instance.param_groups for weight in group["params"])
            if not all(isinstance(weight, Fake) for weight in held):
                raise TypeError("it holds the model's own parameters, not those that it was given")
            instance.step(lambda: 0.0)
    except Exception as error:
        raise FxsumError(
            f"The optimizer could not take a step: {error}. Pass a function from parameters to an "
            "optimizer, as in lambda parameters: torch.optim.SGD(parameters, momentum=0.9).",
            option="optimizer",
        ) from error
    return [
        (recorder.converter.adopt(tensor).fx_layout.info, copies.get(id(parameter), 1))
        for parameter, state in instance.state.items()
        for _, tensor in tensors_by_path(state)
    ]
