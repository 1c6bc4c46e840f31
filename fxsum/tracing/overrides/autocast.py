"""CUDA's autocast rules, applied to fake tensors.

Torch's own would need tensors on a GPU, and the CPU's has no rule for softmax, layer norm, `pow`
or `sum`. The rules are for operators, so they hold under every function that ends in one.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
import threading
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from fxsum import _torch
from fxsum._utils.frames import is_torchs
from fxsum._utils.process import autocast_followed
from fxsum._utils.trees import replaced
from fxsum._utils.undo import Undo

LOWER = frozenset(
    """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention flex_attention lstm gru rnn_tanh rnn_relu
    """.split()
)
FLOAT32 = frozenset(
    """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus
    layer_norm native_layer_norm rms_norm group_norm frobenius_norm nuclear_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d norm hinge_embedding_loss
    kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss
    soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist
    pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa linalg_matrix_sqrth
    """.split()
)
# torchvision's own: computed in float32, and floating results cast back.
FLOAT32_INSIDE = frozenset(
    f"torchvision::{name}"
    for name in "nms roi_align roi_pool ps_roi_align ps_roi_pool deform_conv2d".split()
)
# Computed in float32 unless the call names a dtype.
FLOAT32_RESULT = frozenset(
    "prod softmax log_softmax cumprod cumsum sum linalg_vector_norm linalg_matrix_norm".split()
)
WIDEST = frozenset(
    """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
    """.split()
)


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype is not torch.float64


# Their operators are fxsum's own or another library's, so the call itself is cast.
_CAST_AS_CALLS = FLOAT32_INSIDE | frozenset(
    "scaled_dot_product_attention flex_attention lstm gru rnn_tanh rnn_relu rms_norm".split()
)
_DEVICES = ("cuda", "cpu")
_thread = threading.local()  # its `autocast` is the one whose call is under way
_registering = threading.Lock()


def _run_operator(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with _torch.no_autocast():
        args, kwargs = _thread.autocast.cast(operator.overloadpacket.__name__, args, kwargs)
        return operator(*args, **kwargs)


@cache
def _registered() -> object:
    return _torch.intercept_autocast(_run_operator)


def is_autocast_on() -> bool:
    """Whether both devices' flags are on. A fake tensor says the CPU, and stands for a GPU's."""
    # The first question is by far the quickest.
    return _torch.any_autocast_enabled() and all(map(torch.is_autocast_enabled, ("cpu", "cuda")))


def _enabled_in_decorator(function: Any, kind: type) -> bool | None:
    """Read `enabled` from a function's `@torch.autocast(...)`. Return None if it is not there."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        calls = (each for each in definition.decorator_list if isinstance(each, ast.Call))
        [call] = (each for each in calls if "autocast" in ast.unparse(each.func))
        keywords: Any = {keyword.arg: keyword.value for keyword in call.keywords}
        given = inspect.signature(kind).bind(*call.args, **keywords).arguments.get("enabled")
        if isinstance(given, ast.Name):
            return bool(inspect.unwrap(function).__globals__[given.id])
        return given is None or bool(ast.literal_eval(given))
    except (OSError, SyntaxError, TypeError, ValueError, AttributeError, KeyError):
        return None


class Autocast:
    """The casts of one trace. With `dtype`, all of the forward pass is a region of autocast."""

    def __init__(self, dtype: torch.dtype | None, on_guess: Callable[[str], None]) -> None:
        self._dtype, self._on_guess = dtype, on_guess
        self._weights: dict[int, tuple[Tensor, Tensor]] = {}
        self._decorators = cache(_enabled_in_decorator)

    def follow_regions(self, undo: Undo) -> None:
        """Take each `torch.autocast` that the model enters as CUDA's."""
        undo.append(self._weights.clear)
        autocast_followed(self._weights.clear, self._was_meant_on, undo)

    def _was_meant_on(self, region: torch.autocast, caller: FrameType) -> bool:
        """Whether a region that is off, on a machine with no GPU, was asked to be on."""
        decorated = caller.f_locals.get("func") if is_torchs(caller) else None
        kind: Any = type(region)
        is_on = None if decorated is None else self._decorators(decorated, kind)
        if is_on is None:
            is_on = decorated is None or region.fast_dtype is not torch.float16
            self._on_guess("on" if is_on else "off")
        return is_on

    def turn_on(self, undo: Undo) -> None:
        """Enter the outer region, if there is one."""
        if self._dtype is not None:
            self._set_flags(True, undo)
            for device in _DEVICES:
                undo.append(
                    partial(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
                )
                torch.set_autocast_dtype(device, self._dtype)

    def turn_off(self, undo: Undo) -> None:
        """Leave every region, as a backward pass and an optimizer run outside them."""
        self._weights.clear()
        self._set_flags(False, undo)

    def _set_flags(self, enabled: bool, undo: Undo) -> None:
        undo.append(self._weights.clear)  # a trainable weight's cast lasts as long as the region
        for device in _DEVICES:
            undo.append(
                partial(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            )
            torch.set_autocast_enabled(device, enabled)

    def _lowered(self, tensor: Tensor) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu")
        is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype is torch.float32
        is_weight = is_weight and tensor.fx_source < 0  # type: ignore[attr-defined]
        if not (is_weight and torch.is_autocast_cache_enabled()) or _torch.is_view(tensor):
            return tensor.to(dtype)
        if id(tensor) not in self._weights:
            self._weights[id(tensor)] = tensor, tensor.to(dtype)
        return self._weights[id(tensor)][1]

    def run(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call a torch function in a region of autocast."""
        if name not in _CAST_AS_CALLS:
            with _registering:
                _registered()
            _thread.autocast = self
            try:
                return _torch.intercepting(partial(function, args, kwargs))
            finally:
                _thread.autocast = None
        with _torch.no_autocast():
            result = function(*self.cast(name, args, kwargs))
        if name in FLOAT32_INSIDE and name != "torchvision::nms":
            return replaced(result, Tensor, lambda tensor: tensor.to(args[0].dtype))
        return result

    def cast(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the arguments of the operator `name` as its rule has them."""
        cast: Callable[[Tensor], Tensor] | None = None
        values = (*args, *kwargs.values())
        if name in LOWER:
            cast = self._lowered
        elif name in FLOAT32 or name in FLOAT32_INSIDE:
            cast = Tensor.float
        elif name in FLOAT32_RESULT and not any(isinstance(value, torch.dtype) for value in values):
            if args and _is_eligible(args[0]):
                return args, kwargs | {"dtype": torch.float32}
        elif name in WIDEST and any(
            getattr(value, "dtype", None) is torch.float32 for value in values
        ):
            cast = Tensor.float
        if cast is None:
            return args, kwargs
        return replaced(
            (args, kwargs), Tensor, lambda tensor: cast(tensor) if _is_eligible(tensor) else tensor
        )
