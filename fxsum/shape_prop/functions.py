"""How the tracer treats each function of torch's Python API."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from types import FunctionType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch


class Handling(Enum):
    RECORD = auto()  # it becomes a node
    PASS = auto()  # it only asks for a tensor's properties
    REDIRECT = auto()  # it sets them or hands out its memory, so a real tensor's fake stands in
    OPEN = auto()  # each torch call inside it becomes a node
    READ = auto()  # it hands a tensor's values to Python
    CONTROL = auto()  # it calls functions that it is given
    SET_DATA = auto()


@dataclass(frozen=True, slots=True, eq=False)
class Function:
    callable: Any
    name: str  # without overload or a special method's underscores; only ATen's lack a namespace
    label: str  # what a row shows
    handling: Handling
    is_python: bool
    fx_op: str
    fx_target: Any
    fx_attribute: str | None = None


_QUESTIONS = frozenset(
    """
    size dim ndimension numel nelement stride storage_offset element_size len hash get_device
    dlpack_device is_contiguous is_floating_point is_complex is_conj is_neg is_inference is_signed
    _set_grad_enabled _is_view _has_compatible_shallow_copy_type result_type
    profiler::_record_function_enter_new profiler::_record_function_exit
    """.split()
)
_REDIRECTED = frozenset(
    """
    data_ptr const_data_ptr untyped_storage requires_grad_ retain_grad register_hook
    register_post_accumulate_grad_hook
    """.split()
)
_TENSOR_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag", "data"})
_READS = frozenset(
    "item bool int float index complex tolist numpy array dlpack format repr".split()
)
_OPENED = frozenset({"multi_head_attention_forward", "backward", "grad"})
_CONTROL = frozenset(
    {"cond", "while_loop", "map_impl", "scan", "associative_scan", "invoke_subgraph"}
)
_OPERATORS = frozenset("add sub mul truediv floordiv div mod pow matmul and or xor".split())
_LABELS = {
    "scaled_dot_product_attention": "attention",
    "flex_attention": "attention",
    "truediv": "div",
    "concat": "cat",
    "concatenate": "cat",
}


def _plain_name(raw: str) -> str:
    if not (raw.startswith("__") and raw.endswith("__")):
        return raw
    name = raw[2:-2]
    if name[0] in "ri" and name[1:] in _OPERATORS:
        return name[1:] + ("_" if name[0] == "i" else "")
    return name


@lru_cache(maxsize=4096)
def function_of(func: Any) -> Function:
    raw = getattr(func, "__name__", type(func).__name__)
    if isinstance(func, MethodWrapperType) or raw in ("__get__", "__set__", "__delete__"):
        return _property(func, raw)
    operator = _torch.operator_name(func)
    is_special = operator is None and raw.startswith("__")
    name = _plain_name(raw if operator is None else operator.removeprefix("aten::"))
    is_python = isinstance(func, FunctionType)
    is_torchs = (getattr(func, "__module__", None) or "torch").partition(".")[0] == "torch"
    if name in _QUESTIONS:
        handling = Handling.PASS
    elif name in _REDIRECTED:
        handling = Handling.REDIRECT
    elif name in _READS and (is_special or name in ("item", "tolist", "numpy")):
        handling = Handling.READ
    elif name in _CONTROL and isinstance(func, _torch.HigherOrderOperator):
        handling = Handling.CONTROL
    elif is_python and (name in _OPENED or not is_torchs):
        handling = Handling.OPEN
    else:
        handling = Handling.RECORD
    label = name.rpartition("::")[2].strip("_") or name
    is_method = operator is None and "Tensor" in getattr(func, "__qualname__", "")
    target = ("call_method", raw) if is_method and hasattr(Tensor, raw) else ("call_function", func)
    return Function(func, name, _LABELS.get(label, label), handling, is_python, *target)


def _property(func: Any, access: str) -> Function:
    owner = func.__self__
    name = getattr(owner, "__name__", None) or getattr(owner.fget, "__name__", "")
    handling = Handling.PASS
    if access == "__get__" and name in _TENSOR_PROPERTIES:
        handling = Handling.RECORD
    elif access == "__set__" and name == "data":
        handling = Handling.SET_DATA
    elif access != "__get__":
        handling = Handling.REDIRECT
    return Function(func, name, name, handling, False, "call_function", getattr, name)


def allowed_attention_kernels() -> tuple[bool, bool, bool]:
    """Return the flags that `sdpa_kernel` sets: for flash, memory-efficient and cuDNN attention."""
    flags = torch.backends.cuda
    return flags.flash_sdp_enabled(), flags.mem_efficient_sdp_enabled(), flags.cudnn_sdp_enabled()
