"""The optimizers that have names here, and what any optimizer keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import ceil
from typing import Any

import torch
from torch import Tensor

from fxsum._utils.trees import tensors_by_path
from fxsum.errors import FxsumError, named
from fxsum.fake.tensor import Fake
from fxsum.fake.wrappers import inner_tensors, is_wrapper
from fxsum.plans.options import OptimizerFactory

_SMALLEST_IN_8_BITS, _BLOCK_IN_8_BITS = 4096, 256  # bitsandbytes' and torchao's defaults
_FLOAT32_BYTES = 4


def _adam_state(parameter: Fake) -> int:
    """Two moments, and the count of steps."""
    return 2 * parameter.fx_layout.info.nbytes + _FLOAT32_BYTES


def _adam_state_in_8_bits(parameter: Fake) -> int:
    """Two moments of a byte an element, with a scale for each block. Small ones stay float32."""
    count = parameter.fx_layout.numel
    if count < _SMALLEST_IN_8_BITS:
        return _float32_moments(parameter)
    return 2 * (count + ceil(count / _BLOCK_IN_8_BITS) * _FLOAT32_BYTES)


def _float32_moments(parameter: Fake) -> int:
    return 2 * parameter.fx_layout.numel * _FLOAT32_BYTES


# These update in place, so the state's bytes for each parameter say all about them.
_FUSED: dict[str, Callable[[Fake], int]] = {
    "sgd": lambda parameter: 0,
    "sgd-momentum": lambda parameter: parameter.fx_layout.info.nbytes,
    "adam-fused": _adam_state,
    "adamw-fused": _adam_state,
    "adamw8bit": _adam_state_in_8_bits,
}
_TRACED = {
    "adam": "Adam",
    "adamw": "AdamW",
    "adamw-foreach": "AdamW",
    "adafactor": "Adafactor",
    "muon": "Muon",
}


def fused_state_bytes(name: str, parameters: Sequence[Fake], in_float32: set[int]) -> int:
    """Count an optimizer's state. 8-bit Adam keeps float32 for the ids in `in_float32`."""
    gradients: list[Any] = [parameter.grad for parameter in parameters]
    if "sgd" not in name and any(gradient.layout is not torch.strided for gradient in gradients):
        raise FxsumError(
            named("optimizer", name) + " does not support sparse gradients. Use sgd, or pass "
            "torch.optim.SparseAdam or Adagrad.",
            option="optimizer",
        )
    wide = in_float32 if name == "adamw8bit" else set()
    return sum(
        (_float32_moments if id(each) in wide else _FUSED[name])(each) for each in parameters
    )


def planned(
    optimizer: str | OptimizerFactory, parameters: list[Fake], table_shapes: set[torch.Size]
) -> tuple[OptimizerFactory | None, list[Fake], str, list[Fake]]:
    """Return an optimizer to trace with its parameters, and a fused one's name with its own."""
    if not isinstance(optimizer, str):
        return optimizer, parameters, "sgd", []
    if optimizer in _FUSED:
        return None, [], optimizer, parameters
    factory = getattr(torch.optim, _TRACED[optimizer], None)
    if factory is None:
        message = named("optimizer", optimizer) + " needs a newer torch than this one."
        raise FxsumError(message, option="optimizer")
    if optimizer != "muon":
        return factory, parameters, "sgd", []
    # Muon is for hidden matrices. Embeddings, the head that mirrors them and the rest get AdamW.
    hidden = {
        id(weight): weight
        for weight in parameters
        if weight.dim() == 2 and weight.shape not in table_shapes
    }
    rest = [weight for weight in parameters if id(weight) not in hidden]
    return factory, list(hidden.values()), "adamw-fused", rest


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def use_cudas_defaults(optimizer: torch.optim.Optimizer) -> None:
    """Choose the foreach kernels where torch would for parameters on a GPU."""
    if isinstance(optimizer, torch.optim.Adafactor):  # which never does, to save memory
        return
    for group in optimizer.param_groups:
        is_open = group.get("foreach", False) is None and not group.get("fused")
        if is_open and not (group.get("differentiable") or torch.is_tensor(group.get("lr"))):
            group["foreach"] = True


def state_tensors(optimizers: Iterable[torch.optim.Optimizer]) -> Iterator[Tensor]:
    """Yield the tensors that optimizers keep, with the parts of a packed one in its place."""
    for optimizer in optimizers:
        pending = [tensor for _, tensor in tensors_by_path(list(optimizer.state.values()))]
        for tensor in pending:
            if is_wrapper(tensor):
                pending += inner_tensors(tensor)
            else:
                yield tensor
