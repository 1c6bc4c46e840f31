"""Fake tensors, which have a shape, a dtype and strides, and no data.

A fake is a wrapper subclass that reports the CPU. A bare meta tensor would take other paths than a
real one, and libraries take tracing branches for torch's `FakeTensor`. Views share a `Storage`,
whose death is the real one's.
"""

from __future__ import annotations

import inspect
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import has_torch_function_unary

from fxsum import _torch
from fxsum._utils.trees import replaced
from fxsum.fake.addresses import Address
from fxsum.fake.layout import Layout
from fxsum.fake.storage import Storage


class Fake(Tensor):
    """Reports the CPU as its device, so autograd and composite kernels take their real paths."""

    # Slots, because some subclasses copy one tensor's `__dict__` into another's.
    __slots__ = ("fx_layout", "fx_node", "fx_real", "fx_source", "fx_storage", "fx_wrapper")

    fx_real: Tensor  # its values, once it has been used outside its trace
    fx_layout: Layout
    fx_storage: Storage
    fx_node: fx.Node | None
    fx_source: int  # its producer's number in the DAG
    fx_wrapper: Tensor | None  # the subclass with its own dispatch that it stands for

    # opt_einsum and others choose their back end by the module of a tensor's type.
    __module__ = "torch"
    __torch_function__ = _torch.NO_TORCH_FUNCTION

    # Models ask for these all the time, and torch's own would go through the function mode.
    shape = property(attrgetter("fx_layout.size"))
    dtype = property(attrgetter("fx_layout.dtype"))
    is_nested = False

    def dim(self) -> int:
        return len(self.fx_layout.shape)

    ndim = property(dim)

    def size(self, dim: Any = None) -> Any:
        size = self.fx_layout.size
        if type(dim) is int and -len(size) <= dim < len(size):
            return size[dim]
        return size if dim is None else super().size(dim)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Run an operator on real values. This is reached after a trace, or by another thread."""
        args, kwargs = replaced((args, kwargs or {}), Fake, real_value)
        return func(*args, **kwargs)

    def tolist(self) -> Any:
        return super().tolist() if has_torch_function_unary(self) else self.clone().tolist()

    def data_ptr(self) -> Any:
        layout = self.fx_layout
        layout.state.gave_addresses = True
        return layout.numel and self.fx_storage.address() + layout.offset * layout.dtype.itemsize

    const_data_ptr = data_ptr

    def untyped_storage(self) -> Any:
        """Return a meta storage, the same one for a tensor and its views."""
        storage = self.fx_storage
        if storage.handle is None:
            with _torch.no_modes():
                storage.handle = torch.UntypedStorage(storage.nbytes, device="meta")
            vars(storage.handle)["data_ptr"] = partial(Address, storage.address().storage, 0)
        return storage.handle

    def is_set_to(self, tensor: Tensor) -> bool:
        is_alike = self.shape == tensor.shape and self.stride() == tensor.stride()
        return is_alike and bool(self.data_ptr() == tensor.data_ptr())

    def record_stream(self, s: Any) -> None:
        """Do nothing, as there is no memory for a stream to use."""

    def as_subclass(self, cls: Any) -> Any:
        """Return a view that is still fake. Torch's own method would step past the modes."""
        with _torch.no_subclass_functions():
            view = self.view_as(self)
        view.__class__ = fake_class(cls)
        return view

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"<fake tensor {self.fx_layout}>"


class FakeParameter(Fake):
    # What `isinstance(tensor, nn.Parameter)` asks of a subclass.
    _is_param = True
    __module__ = "torch"


@cache
def fake_class(kind: Any) -> type[Fake]:
    """Return the class of fake tensors that have the methods of a subclass of `Tensor`."""
    if issubclass(kind, Fake):
        return kind  # type: ignore[no-any-return]
    if kind is Tensor or kind is nn.Parameter:
        return Fake if kind is Tensor else FakeParameter
    # The subclass may answer these itself, or in its torch function.
    questions = "shape", "dtype", "is_nested", "dim", "ndim", "size"
    members = {name: inspect.getattr_static(kind, name) for name in questions}
    members["__module__"] = kind.__module__
    if issubclass(kind, nn.Parameter):  # whose own torch function would only rebuild it
        return type(kind.__name__, (FakeParameter, kind), members)
    made: Any = type(kind.__name__, (Fake, kind), members)
    # Set afterwards, as torch turns the default one off in a new class that has a dispatch.
    made.__torch_function__ = inspect.getattr_static(kind, "__torch_function__")
    return made  # type: ignore[no-any-return]


# A test of the type is several times faster than `isinstance`, and settles nearly every case.
USUAL_FAKES = frozenset({Fake, FakeParameter})


def real_value(fake: Fake) -> Tensor:
    """Return the values of a fake tensor that is used outside its trace."""
    return fake.fx_layout.state.value_of(fake)


def make_fake(
    layout: Layout, storage: Storage, kind: type[Fake] = Fake, requires_grad: bool = False
) -> Fake:
    fake: Any
    if layout.stored is None:
        # Torch takes half as long again if it is given strides and an offset.
        offset = layout.offset or None
        strides = None if layout.is_contiguous and not offset else layout.strides
        fake = _torch.make_wrapper(kind, layout.shape, strides, offset, None, layout.dtype)
        _torch.refuse_data_access(fake)
        if layout.signs:
            _torch.with_lazy_signs(fake, layout.signs)
    else:
        # C++ reads a sparse tensor's structure directly, so it has to be a real one.
        step, slot = storage.contents
        with _torch.no_modes():
            real = step.values[slot] if step.values else _hollow(layout, *storage.parts)
            fake = _torch.make_subclass(kind, real)
    fake.fx_layout = layout
    fake.fx_storage = storage
    fake.fx_node = fake.fx_wrapper = None
    fake.fx_source = -1
    if requires_grad:
        fake.requires_grad = True
    return fake  # type: ignore[no-any-return]


def _hollow(layout: Layout, *parts: Fake) -> Tensor:
    """Make a real COO tensor that has the sizes of some indices and values, and takes no memory."""
    indices, values = (torch.zeros((), dtype=part.dtype).expand(part.shape) for part in parts)
    return torch.sparse_coo_tensor(indices, values, layout.shape, check_invariants=False)


def alias_of(fake: Fake) -> Fake:
    """Make a tensor over the same storage and from the same node, outside autograd's graph."""
    alias = make_fake(fake.fx_layout, fake.fx_storage)
    alias.fx_node, alias.fx_source = fake.fx_node, fake.fx_source
    return alias
