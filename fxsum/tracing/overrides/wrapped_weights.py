"""Prices a call on a wrapper weight, such as a 2:4 sparse or a factored one, by its own dispatch.

Such a weight is traced as a dense fake tensor, which gives the result and autograd's graph. The
call also runs on a copy of the wrapper around fake tensors, and those operators are what it costs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxsum._utils.trees import replaced
from fxsum.fake.tensor import Fake
from fxsum.fake.wrappers import is_quantised, is_traced_through, is_wrapper, rebuilt_over
from fxsum.shape_prop.kernels import Kernels


def run(
    kernels: Kernels,
    function: Callable[..., Any],
    run_dense: Callable[[], Any],
    arguments: tuple[Any, Any],
    wrapped: list[Fake],
) -> tuple[Any, bool]:
    """Return the dense result, and whether the operators that the call ran are its true ones."""

    def own_wrapper(fake: Fake) -> Tensor:
        if fake.fx_wrapper is not None and not is_traced_through(fake.fx_wrapper):
            fake.fx_wrapper = rebuilt_over(fake.fx_wrapper, kernels.converter.resident)
        return fake if fake.fx_wrapper is None else fake.fx_wrapper

    own = None
    try:
        with torch.no_grad():
            args, kwargs = replaced(arguments, Fake, own_wrapper)
            kernels.ran = []
            own = function(*args, **kwargs)
        operators = kernels.ran
    except Exception:  # its kernels may need a GPU, or its peers
        operators = None
    own = own if is_wrapper(own) else None
    kernels.ran = []
    result = run_dense()
    kernels.is_repeatable = False
    if operators is None:
        # Packing changes no count of MACs, and anything else might.
        return result, all(
            is_quantised(fake.fx_wrapper) for fake in wrapped if fake.fx_wrapper is not None
        )
    macs_of = kernels.values.macs_of
    is_as_dense = sum(map(macs_of, operators)) == sum(map(macs_of, kernels.ran))
    kernels.ran = operators or kernels.ran
    if isinstance(result, Fake) and own is not None:
        result.fx_wrapper = own
    # The backward pass is the dense tensor's.
    return result, is_as_dense or not getattr(result, "requires_grad", False)
