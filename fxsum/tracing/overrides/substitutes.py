"""What runs in place of the torch functions that fake tensors cannot go through."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.process import onednn_off, warnings_watched
from fxsum._utils.trees import replaced
from fxsum._utils.undo import run_with
from fxsum.fake.devices import MOVES
from fxsum.fake.tensor import Fake
from fxsum.plans.mesh import Group, Mesh
from fxsum.shape_prop.functions import Function, allowed_attention_kernels
from fxsum.shape_prop.values.replay import TooLarge
from fxsum.tracing.overrides import attention, fused, sparse_gradients

# A fake tensor's real values. The text says what for, in the note that drawn ones get.
Real = Callable[[Tensor, str], Tensor]
Known = Callable[[Tensor], Tensor | None]  # the same, or None in place of drawn ones

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_PLAIN: dict[str, Callable[..., Any]] = dict.fromkeys(MOVES, lambda tensor, *args, **kwargs: tensor)


def _pack(real: Real, func: Any, data: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    data = data.transpose(0, 1) if batch_first else data
    steps, batch = data.shape[:2]
    lengths = real(lengths, "lengths")
    with _torch.no_modes():
        rows, sizes = _torch.pack_padded(
            torch.arange(steps * batch).view(steps, batch), lengths, False
        )
    return data[_lifted(rows, batch)], _lift(sizes)


def _lift(tensor: Tensor) -> Tensor:
    lifted: Tensor = torch.ops.aten.lift_fresh(tensor)
    return lifted


def _lifted(rows: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Turn numbers of rows in a padded batch into their steps and their sequences."""
    with _torch.no_modes():
        step, sequence = rows // batch, rows % batch
    return _lift(step), _lift(sequence)


def _pad(
    real: Real, func: Any, data: Tensor, sizes: Tensor, batch_first: bool, fill: float, total: int
) -> Any:
    sizes = real(sizes, "lengths")
    with _torch.no_modes():
        numbers, lengths = _torch.pad_packed(torch.arange(len(data)), sizes, False, -1, total)
        rows = (numbers.flatten() >= 0).nonzero().flatten()
    padded = data.new_full((*numbers.shape, *data.shape[1:]), fill)
    padded[_lifted(rows, numbers.shape[1])] = data
    return padded.transpose(0, 1) if batch_first else padded, _lift(lengths)


def _written_out_recurrent(real: Real, func: Any, data: Tensor, *args: Any) -> Any:
    """Run a recurrent layer by torch's own loop over time."""
    if isinstance(args[0], Tensor) and not args[0].is_floating_point():
        args = real(args[0], "lengths"), *args[1:]
    return run_with([onednn_off], lambda: func(data, *args))


def _split(real: Real, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    def as_numbers(points: Tensor) -> Any:
        value = real(points, "sizes")
        with _torch.no_modes():
            return value.tolist()

    args, kwargs = replaced((args, kwargs), Tensor, as_numbers)
    return func(tensor, *args, **kwargs)


def _holds_fakes(data: Any) -> bool:
    found: list[Fake] = []
    if isinstance(data, list | tuple):
        replaced(data, Fake, found.append)
    return bool(found)


def _stacked(item: Any) -> Tensor:
    if isinstance(item, list | tuple):
        return torch.stack([_stacked(part) for part in item])
    return item.detach().reshape(()) if isinstance(item, Tensor) else torch.tensor(item)


def _from_data(real: Real, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Stack the fake items of `torch.tensor([a, b])`, which C++ would read past every mode."""
    if not any(map(_holds_fakes, args)):
        return func(*args, **kwargs)
    stacked = [_stacked(arg) if _holds_fakes(arg) else arg for arg in args]
    # Torch warns of a tensor in that place, which the model did not put there.
    return run_with([partial(warnings_watched, None)], lambda: func(*stacked, **kwargs))


def _subscript(real: Real, func: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
    """Stack the fake items of an index such as `x[[a, b], 0]`, which C++ would read."""
    if type(index) is tuple:
        index = tuple(_stacked(part) if _holds_fakes(part) else part for part in index)
    return func(tensor, index, *value)


def _ctc_loss(
    real: Real, func: Any, scores: Tensor, targets: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Pass lengths as tensors. Numbers would be written straight into a tensor's memory."""
    args = tuple(torch.tensor(arg) if isinstance(arg, list | tuple) else arg for arg in args)
    return func(scores, targets, *args, **kwargs)


class _Sparse(torch.autograd.Function):
    """Ties a sparse tensor that was built for real to the fake values that it was built from."""

    @staticmethod
    def forward(ctx: Any, built: Callable[[], Tensor], *values: Tensor) -> Any:
        ctx.shapes = [part.shape for part in values]
        return _lift(built())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *(torch.zeros(shape, dtype=grad.dtype) for shape in ctx.shapes)


def _sparse(real: Real, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Build a sparse tensor for real. Its indices settle its size, and its values do not."""
    learnt: list[Tensor] = []
    needs_grad = kwargs.pop("requires_grad", False)
    is_known = True

    def value(tensor: Any) -> Tensor:
        nonlocal is_known
        is_known &= tensor.fx_storage.contents[0].known
        if tensor.requires_grad:
            learnt.append(tensor)
        return real(tensor, "" if tensor.is_floating_point() else "sparse indices")

    try:
        args, kwargs = replaced((args, kwargs), Tensor, value)
    except TooLarge:
        if func is not torch.sparse_coo_tensor or len(args) < 3 or learnt:
            raise
        return sparse_gradients.without_values(*args[:3])

    def built() -> Any:
        with _torch.no_modes():
            return func(*args, **kwargs)

    sparse = _Sparse.apply(built, *learnt)
    sparse.fx_storage.contents[0].drawn = not is_known
    return sparse.requires_grad_() if needs_grad else sparse


_NEEDING_VALUES: dict[str, Callable[..., Any]] = {
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _pad,
    "tensor_split": _split,
    "ctc_loss": _ctc_loss,
    "getitem": _subscript,
    "setitem": _subscript,
    **dict.fromkeys(("tensor", "as_tensor", "asarray", "new_tensor"), _from_data),
    **{
        f"sparse_{form}_tensor": _sparse
        for form in ("coo", "csr", "csc", "bsr", "bsc", "compressed")
    },
}


_FUSED = {"scaled_dot_product_attention", "dropout", "rms_norm", *_RECURRENT}


class Substitutes:
    """Calls torch's functions, or what stands in for them."""

    def __init__(self, real: Real, known: Known, is_unfused: bool, mesh: Mesh) -> None:
        is_split = mesh.context > 1
        self._ring = (
            Group(mesh.context, mesh.tensor * mesh.context, "context") if is_split else None
        )
        self.is_unfused = is_unfused  # for derivatives that the fused operators do not have
        self._known = known
        self._real, self._ambient_kernels = real, allowed_attention_kernels()

    def call(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, plain = function.name, function.callable
        if name in _NEEDING_VALUES:
            return _NEEDING_VALUES[name](self._real, plain, *args, **kwargs)
        if name == "flex_attention":
            return attention.flex_attention(self._known, *args, **kwargs)
        if name not in _FUSED:
            return _PLAIN.get(name, plain)(*args, **kwargs)
        if name == "dropout":
            return fused.dropout(plain, *args, **kwargs)
        may_fuse = not (self.is_unfused or _torch.under_functorch())
        if name == "rms_norm":
            return fused.rms_norm(plain, *args, **kwargs) if may_fuse else plain(*args, **kwargs)
        if name in _RECURRENT:
            if may_fuse:
                return fused.recurrent(*args)
            return _written_out_recurrent(self._real, plain, *args)
        # Only the model's own `sdpa_kernel` counts, and not one around the analysis.
        allowed = allowed_attention_kernels()
        if not may_fuse or allowed == self._ambient_kernels:
            allowed = may_fuse, may_fuse, may_fuse
        return attention.attention(allowed, self._ring, *args, **kwargs)


def run_control_flow(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `torch.cond` and its kin as the plain Python that they stand for."""
    if name == "cond":
        condition, if_true, if_false, operands = args
        return (if_true if condition else if_false)(*operands)
    if name == "while_loop":
        goes_on, body, carried, extra = args[:4]
        while goes_on(*carried, *extra):
            carried = body(*carried, *extra)
        return carried
    if name == "map_impl":
        body, mapped, extra = args
        rows = [body(*row, *extra) for row in zip(*mapped, strict=True)]
        return tuple(torch.stack(column) for column in zip(*rows, strict=True))
    if name == "invoke_subgraph":
        return args[0](*args[2:])
    if name == "scan":
        body, carried, scanned, extra = args[:4]
        rows = []
    else:
        body, scanned, extra = args
        carried = [sequence[0] for sequence in scanned]
        rows, scanned = [carried], [sequence[1:] for sequence in scanned]
    for row in zip(*scanned, strict=True):
        results = body(*carried, *row, *extra)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :] if name == "scan" else carried)
    stacks = [torch.stack(column) for column in zip(*rows, strict=True)]
    return (*carried, *stacks) if name == "scan" else tuple(stacks)
