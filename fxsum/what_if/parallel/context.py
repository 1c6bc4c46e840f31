"""Context parallelism: a device takes its part of each sequence, and attends to the whole."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor

from fxsum._utils.trees import replaced
from fxsum.errors import FxsumError, named
from fxsum.model.subject import Subject


def refusal(problem: str) -> FxsumError:
    return FxsumError(f"{named('context_parallel')} {problem}", option="context_parallel")


def _token_dims(tensor: Tensor) -> range:
    """Return the dimensions that may count tokens: not the batch, and not features."""
    if not tensor.is_floating_point():
        return range(1, tensor.dim())
    if tensor.dim() == 3:
        return range(1, 2)
    is_mask = tensor.dim() in (2, 4) and tensor.shape[-1] == tensor.shape[-2]
    return range(tensor.dim() - 2, tensor.dim()) if is_mask else range(0)


def _on_a_part(devices: int, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tensors: list[Tensor] = []
    replaced((args, kwargs), Tensor, tensors.append)
    sequences = [it for it in tensors if it.dim() == (3 if it.is_floating_point() else 2)]
    lengths = {tensor.shape[1] for tensor in sequences}
    is_image = (
        it.is_floating_point() and it.dim() > 3 and it.shape[-1] not in lengths for it in tensors
    )
    if not lengths or any(is_image):
        raise refusal("needs inputs that are batches of sequences, and no images.")
    for length in sorted(length for length in lengths if length % devices):
        raise refusal(f"cannot split {length:,} tokens evenly over {devices} devices.")
    parts: dict[int, Tensor] = {}
    for tensor in tensors:
        part = tensor
        for dim in _token_dims(tensor):
            if tensor.shape[dim] in lengths:
                part = part.narrow(dim, 0, tensor.shape[dim] // devices)
        parts.setdefault(id(tensor), part.contiguous())
    args, kwargs = replaced((args, kwargs), Tensor, lambda tensor: parts[id(tensor)])
    return plain(*args, **kwargs)


def split_inputs(subject: Subject, devices: int) -> None:
    """Make the model take the first device's part of each sequence that it is given."""
    plain = subject.root.forward if subject.entry is subject.root else subject.entry
    taking = update_wrapper(partial(_on_a_part, devices, plain), plain, updated=())
    if subject.entry is subject.root:
        vars(subject.root)["forward"] = taking
    else:
        subject.entry = taking
