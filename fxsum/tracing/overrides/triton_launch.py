"""A raw Triton launch, which is passed over and recorded under its kernel's name."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fxsum._utils.trees import replaced
from fxsum.fake.history import Call, triton_name
from fxsum.fake.tensor import Fake
from fxsum.shape_prop.functions import Function, Handling
from fxsum.shape_prop.kernels import Kernels


def function_for(kernel: Any) -> Function:
    """Describe a kernel as a function. In `fxsum.trace`'s graph its node does nothing."""
    name = triton_name(kernel)
    assert name is not None
    label = name.partition("::")[2]
    return Function(kernel, name, label, Handling.RECORD, False, "call_function", triton_launch)


def triton_launch(*args: Any, **kwargs: Any) -> None:
    """Stands for a launch in an fx graph."""


def _is_unwritten(fake: Fake) -> bool:
    effect = fake.fx_storage.contents[0].effect
    return effect is not None and any(word in effect.call.name for word in ("empty", "zero"))


def run(kernels: Kernels, function: Function, args: tuple[Any, ...], kwargs: Any) -> None:
    """Note the launch. It is taken to write to its blank tensors, or with none to all it can."""
    operands: list[Fake] = []
    replaced((args, kwargs), Tensor, operands.append)
    own = [at for at, fake in enumerate(operands) if fake.fx_storage.resident is None]
    writes = [at for at in own if _is_unwritten(operands[at])] or own
    written = tuple(operands[at].fx_layout for at in writes)
    described = kernels.described((args, kwargs))
    call = Call(function.name, function.callable, described[0], described[1], written)
    kernels.apply_opaque(call, operands, tuple(writes))
