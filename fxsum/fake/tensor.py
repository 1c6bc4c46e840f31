"""Tensors without data, and the storages whose lifetimes they share with a real run."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import count
from math import prod
from operator import mul
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.fx.passes.shape_prop import TensorMetadata
from torch.overrides import has_torch_function_unary

from fxsum import _torch
from fxsum._utils.units import format_shape
from fxsum.dag.records import TensorInfo
from fxsum.errors import FxsumError
from fxsum.fake.addresses import Address
from fxsum.spec import dtype_name

if TYPE_CHECKING:
    from fxsum.shape_prop.effects import Contents

QUANTIZED = frozenset({torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4})
_storage_numbers = count(1)


@lru_cache(maxsize=4096)
def dense_strides(shape: tuple[int, ...], order: tuple[int, ...] | None = None) -> tuple[int, ...]:
    """Strides without gaps; `order` lists the dimensions from the fastest, by default the last."""
    strides, step = [1] * len(shape), 1
    for dim in reversed(range(len(shape))) if order is None else order:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return tuple(strides)


class Trace:
    """Tells one trace's placeholders from another's. It is entered while `forward` runs."""

    is_running = False
    gave_addresses = False  # `data_ptr()` was called
    has_strays = False  # another thread worked on its placeholders, out of the modes' sight

    def __enter__(self) -> None:
        self.is_running = True

    def __exit__(self, *error: object) -> None:
        self.is_running = False


class Layout:
    """A tensor's `shape`, `dtype` and `numel`, and where its elements lie in a storage.

    A trace makes one object for each distinct layout, so identity stands for equality.
    """

    __slots__ = (
        "dtype",
        "info",
        "metadata",
        "numel",
        "offset",
        "shape",
        "span",
        "stored",
        "strides",
        "trace",
    )

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        offset: int,
        dtype: torch.dtype,
        stored: int | None = None,
    ) -> None:
        self.shape, self.strides, self.offset, self.dtype = shape, strides, offset, dtype
        self.numel = prod(shape)
        if self.numel >= 2**63:
            raise FxsumError(f"A tensor of {format_shape(shape)} is too large for torch.")
        self.trace: Trace | None = None
        self.stored = stored  # the elements that a sparse tensor holds; None for a dense one
        self.info = TensorInfo(shape, dtype_name(dtype), self.numel * dtype.itemsize)
        self.metadata: TensorMetadata | None = None  # made when a node needs it
        last = offset + sum(map(mul, shape, strides)) - sum(strides)
        self.span = (last + 1) * dtype.itemsize if self.numel else 0  # bytes of storage reached

    def meta(self, nbytes: int = 0) -> Tensor:
        """A meta tensor like it, over at least `nbytes`. Floats stand in for quantised values."""
        dtype = torch.float32 if self.dtype in QUANTIZED else self.dtype
        if not self.offset and nbytes <= self.info.nbytes:
            return torch.empty_strided(self.shape, self.strides, dtype=dtype, device="meta")
        size = max(nbytes, self.span) // self.dtype.itemsize
        flat = torch.empty(size, dtype=dtype, device="meta")
        return flat.as_strided(self.shape, self.strides, self.offset)

    def __repr__(self) -> str:
        return str(self.info)


class Layouts(dict[tuple[Any, ...], Layout]):
    """One trace's layouts, by shape, strides, offset and dtype."""

    def __init__(self) -> None:
        self.trace = Trace()

    def __missing__(self, key: tuple[Any, ...]) -> Layout:
        layout = self[key] = Layout(*key)
        layout.trace = self.trace
        return layout

    def dense(self, shape: tuple[int, ...], dtype: torch.dtype) -> Layout:
        return self[shape, dense_strides(shape), 0, dtype]

    def of(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Layout:
        shape = tuple(tensor.shape)
        if tensor.layout is not torch.strided:
            return self[
                shape, dense_strides(shape), 0, tensor.dtype, _torch.stored_elements(tensor)
            ]
        return self[shape, tensor.stride(), tensor.storage_offset(), dtype or tensor.dtype]


class Ledger:
    """The bytes alive now, and the most that were since `high` was last set."""

    __slots__ = ("_live", "freed", "high")

    def __init__(self) -> None:
        self._live = self.high = 0
        self.freed: list[int] = []

    @property
    def live(self) -> int:
        while self.freed:
            self._live -= self.freed.pop()
        return self._live

    def add(self, nbytes: int) -> None:
        self._live = live = self.live + nbytes
        if live > self.high:
            self.high = live


class Storage:
    """Shared by a tensor and its views. It dies when a real storage would be freed.

    One with no ledger is resident: a weight or a constant, alive before and after the call.
    """

    # `__del__` is a slot that holds a builtin: Python code there would swallow a Ctrl-C.
    __slots__ = ("__del__", "born", "contents", "handle", "ledger", "nbytes", "start", "writer")

    def __init__(
        self, nbytes: int, contents: Contents, ledger: Ledger | None = None, born: int = -1
    ) -> None:
        self.__del__: Callable[[], object] = int
        self.nbytes, self.contents, self.ledger = nbytes, contents, ledger
        self.born = self.writer = born  # the nodes that made it and that last wrote to it
        self.start: tuple[int, int] | None = None  # its `Address`, once it has one
        self.handle: torch.UntypedStorage | None = None
        if ledger is not None:
            ledger.add(nbytes)
            self.__del__ = partial(ledger.freed.append, nbytes)

    def move_to(self, ledger: Ledger | None, nbytes: int) -> None:
        self.__del__()
        self.ledger, self.nbytes = ledger, nbytes
        if ledger is not None:
            ledger.add(nbytes)
            self.__del__ = partial(ledger.freed.append, nbytes)

    def address(self) -> Address:
        self.start = self.start or (-next(_storage_numbers), 0)
        return Address(*self.start)


class Fake(Tensor):
    """Reports the CPU as its device, so autograd and composite kernels take their real paths."""

    fx_layout: Layout
    fx_storage: Storage
    fx_node: fx.Node | None = None
    fx_source: int = -1  # its producer's number in the DAG

    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only after the trace, or from another thread: the trace's mode comes first."""
        from fxsum.shape_prop.values.escaped import run_on_real_values

        return run_on_real_values(func, args, kwargs or {})

    def tolist(self) -> Any:
        return super().tolist() if has_torch_function_unary(self) else self.clone().tolist()

    def data_ptr(self) -> Any:
        layout = self.fx_layout
        if layout.trace is not None:
            layout.trace.gave_addresses = True
        return layout.numel and self.fx_storage.address() + layout.offset * layout.dtype.itemsize

    const_data_ptr = data_ptr

    def untyped_storage(self) -> Any:
        """A meta storage, the same one for a tensor and its views."""
        storage = self.fx_storage
        if storage.handle is None:
            with _torch.no_modes():
                storage.handle = torch.UntypedStorage(storage.nbytes, device="meta")
            vars(storage.handle)["data_ptr"] = partial(Address, storage.address().storage, 0)
        return storage.handle

    def is_set_to(self, tensor: Tensor) -> bool:
        is_alike = self.shape == tensor.shape and self.stride() == tensor.stride()
        return is_alike and bool(self.data_ptr() == tensor.data_ptr())

    def as_subclass(self, cls: Any) -> Any:
        """It stays a placeholder. Torch's own would step past the modes."""
        return self.view_as(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"<placeholder tensor {self.fx_layout}>"


class FakeParameter(Fake):
    # What `isinstance(tensor, nn.Parameter)` asks of a subclass.
    _is_param = True


# A test of the type is several times faster than `isinstance`, and settles nearly every case.
USUAL_FAKES = frozenset({Fake, FakeParameter})


def make_fake(
    layout: Layout, storage: Storage, kind: type[Fake] = Fake, requires_grad: bool = False
) -> Fake:
    fake: Any
    if layout.stored is None:
        fake = _torch.make_wrapper(
            kind, layout.shape, layout.strides, layout.offset, None, layout.dtype
        )
        _torch.refuse_data_access(fake)
    else:
        # C++ reads a sparse tensor's structure directly, so it has to be a real one.
        step, slot = storage.contents
        assert step.values is not None
        with _torch.no_modes():
            fake = _torch.make_subclass(kind, step.values[slot])
    fake.fx_layout = layout
    fake.fx_storage = storage
    if requires_grad:
        fake.requires_grad = True
    return fake  # type: ignore[no-any-return]


def alias_of(fake: Fake) -> Fake:
    """Another tensor over the same storage and from the same node, outside autograd's graph."""
    alias = make_fake(fake.fx_layout, fake.fx_storage)
    alias.fx_node, alias.fx_source = fake.fx_node, fake.fx_source
    return alias


def carried_by(tensor: Tensor) -> dict[str, Any]:
    """The attributes that its owner put on it, such as a quantised weight's scales."""
    return {name: value for name, value in vars(tensor).items() if not name.startswith("fx_")}
