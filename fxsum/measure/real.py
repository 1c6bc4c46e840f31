"""A copy of a model and of its inputs, with memory of their own."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fxsum import _torch
from fxsum._utils.signatures import positional_names
from fxsum.dag.measurements import Measurements
from fxsum.dag.roles import is_mask
from fxsum.errors import FxsumError
from fxsum.fake.conversion import Converter, is_stale
from fxsum.model.copying import Copier
from fxsum.model.inputs import Arguments
from fxsum.model.subject import Subject
from fxsum.shape_prop.values.escaped import escaped_value
from fxsum.spec import Spec, as_dtype

_WEIGHT_SCALE = 0.02  # of random weights, so that activations stay finite


def has_values(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return not (tensor.is_meta or (is_dense and not tensor.is_nested and is_stale(tensor)))


def tensors_of(holder: object) -> list[Tensor]:
    """List the tensors that a model, a function or an input holds, without copying any."""
    found: list[Tensor] = []

    def note(tensor: Any) -> Any:
        if isinstance(tensor, Tensor):
            found.append(tensor)
        return tensor

    copier = Copier(note)
    copier.copy(holder)
    if copier.sharded or any(map(_torch.is_dtensor, found)):
        raise FxsumError("profile runs on one device, and this model is sharded. Use analyze.")
    return found


class RealCopy(Subject):
    """A model's copy on a device. A weight that has no values gets random ones."""

    def __init__(
        self, model: Callable[..., Any], device: torch.device, dtype: torch.dtype | None
    ) -> None:
        self._device = device
        self._moves = not any(has_values(it) and it.device == device for it in tensors_of(model))
        super().__init__(model, Converter(escaped_value, dtype))

    def _stand_in(self, tensor: Tensor | Spec) -> Any:
        if isinstance(tensor, Spec):
            return tensor
        dtype = self._converter.cast(tensor.dtype)
        is_parameter = isinstance(tensor, nn.Parameter)
        if is_lazy(tensor):
            lazy: Any = type(tensor)
            return lazy(tensor.requires_grad, self._device, dtype)
        if not has_values(tensor):
            values = torch.ones(tensor.shape, dtype=dtype, device=self._device)
            if dtype.is_floating_point and tensor.dim() > 1:
                values.normal_(0, _WEIGHT_SCALE)
        elif type(tensor) in (Tensor, nn.Parameter):
            # Beside real weights, a tensor such as lengths on the CPU stays where it is.
            device = self._device if self._moves else tensor.device
            values = tensor.detach().to(device, dtype, copy=True)
        else:
            return deepcopy(tensor)
        copy = nn.Parameter(values, False) if is_parameter else values
        vars(copy).update(vars(tensor))
        return copy.requires_grad_(tensor.requires_grad)

    def arguments(self, given: Arguments, traced: Measurements) -> Arguments:
        """Copy the inputs. A `Spec` gets values, and the dtype that the trace has settled on."""
        names, name = positional_names(self.entry, len(given.args)), ""

        def real(spec: Tensor | Spec) -> Any:
            if isinstance(spec, Tensor):
                return self._stand_in(spec)
            ports = [it for it in traced.inputs if it["outputs"][0].shape == spec.shape]
            port = min(ports, key=lambda node: node["name"].partition(".")[0] != name)
            dtype = self._converter.cast(spec.dtype or as_dtype(port["outputs"][0].dtype))
            return _filled(spec, port["outputs"][0].shape, dtype, is_mask(name)).to(self._device)

        copier, copies = Copier(real, self.copier), []
        for name, value in (*zip(names, given.args, strict=True), *given.kwargs.items()):
            copies.append(copier.copy(value, name))
        copier.close()
        keywords = dict(zip(given.kwargs, copies[len(names) :], strict=True))
        return Arguments(tuple(copies[: len(names)]), keywords)


def _filled(spec: Spec, shape: tuple[int, ...], dtype: torch.dtype, is_a_mask: bool) -> Tensor:
    if spec.below is not None:
        return torch.randint(spec.below, shape, dtype=dtype)
    if spec.fill is None and not is_a_mask and (dtype.is_floating_point or dtype.is_complex):
        return torch.rand(shape, dtype=dtype)
    return torch.full(shape, 1 if spec.fill is None else spec.fill, dtype=dtype)
