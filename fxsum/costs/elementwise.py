"""Arithmetic other than matrix products: norms, pooling, reductions, losses, transforms."""

from __future__ import annotations

from math import ceil, gcd, log2, prod

from fxsum.costs.registry import Cost, cost, each_output
from fxsum.fake.history import Call
from fxsum.shape_prop.shapes import broadcast

_FOR_EACH = """
    abs add addcdiv addcmul clamp_max clamp_min div exp lerp log max maximum minimum mul neg norm
    pow reciprocal rsqrt sigmoid sign sqrt sub tanh
    """.split()

# Most elementwise operators are found by `torch.Tag.pointwise`. These lack the tag.
cost(
    "elementwise",
    """
    glu glu_backward log_sigmoid_forward log_sigmoid_backward native_dropout native_dropout_backward
    rrelu_with_noise rrelu_with_noise_backward _prelu_kernel_backward addr linalg_cross masked_fill
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
    _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine
    quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic dequantize isin angle
    __lshift__ __rshift__ __iand__ __ior__ __ixor__ __ilshift__ __irshift__ _conj_physical
    quantized::add quantized::add_relu quantized::add_scalar quantized::add_scalar_relu
    quantized::mul quantized::mul_relu quantized::mul_scalar quantized::mul_scalar_relu
    quantized::relu6 quantized::hardswish quantized::leaky_relu quantized::sigmoid quantized::elu
    quantized::celu quantized::prelu quantized::clamp quantized::threshold
    bitsandbytes::dequantize_4bit bitsandbytes::dequantize_blockwise
    bitsandbytes::int8_vectorwise_quant bitsandbytes::int8_vectorwise_dequant
    bitsandbytes::int8_mm_dequant _dirichlet_grad _standard_gamma_grad _amp_update_scale
    """
    + " ".join(
        f"quantized_decomposed::{direction}quantize_per_{scope}"
        for direction in ("", "de")
        for scope in ("tensor", "channel", "token", "channel_group")
    ),
)(each_output)


@cost("elementwise", " ".join(f"_foreach_{name}" for name in _FOR_EACH))
@cost("elementwise", "_amp_foreach_non_finite_check_and_unscale")
def each_tensor(call: Call) -> Cost:
    return Cost(flops=sum(tensor.numel for tensor in call.args[0]))


@cost("pooling", "affine_grid_generator")
def affine_grid(call: Call) -> Cost:
    """A multiplication and an addition for each coordinate of the point that is mapped."""
    return Cost(flops=2 * call.output.shape[-1] * call.output.numel)


@cost("reduction", "sum nansum mean prod amax amin argmax argmin any all count_nonzero trace")
@cost("reduction", "cumsum cumprod cummax cummin _cummax_helper _cummin_helper histc bincount")
@cost("reduction", "_is_all_true _is_any_true equal allclose nonzero nonzero_static median")
@cost(
    "reduction", "nanmedian kthvalue mode segment_reduce unique_consecutive _sparse_sum histogram"
)
@cost("reduction", "hash_tensor _histogramdd_bin_edges _histogramdd_from_bin_cts")
def reduction(call: Call) -> Cost:
    """One operation for each input element."""
    return Cost(flops=call.args[0].numel)


@cost("reduction", "max min aminmax var std var_mean std_mean norm linalg_vector_norm logsumexp")
@cost("reduction", "logcumsumexp renorm linalg__powsum")
def wider_reduction(call: Call) -> Cost:
    """One operation for each input element, or each output element if there are more.

    The output is larger when `max` or `min` broadcasts two tensors.
    """
    return Cost(flops=max(call.args[0].numel, call.output.numel))


@cost("reduction", "dist")
def distance(call: Call) -> Cost:
    """Three operations for each coordinate of the two tensors, once they are broadcast."""
    return Cost(flops=3 * prod(broadcast(call.args[0].shape, call.args[1].shape)))


@cost("reduction", "sort topk _unique _unique2 unique_dim")
def ordering(call: Call) -> Cost:
    """n log2(k) comparisons, where k is the sorted length, or the k of `topk`."""
    tensor = call.args[0]
    kept = tensor.numel
    if call.name == "aten::topk":
        kept = call.args[1]
    elif call.name == "aten::sort" and tensor.shape:
        kept = tensor.shape[call.argument("dim")]
    return Cost(flops=tensor.numel * ceil(log2(max(kept, 2))))


@cost("reduction", "searchsorted bucketize")
def binary_search(call: Call) -> Cost:
    boundaries = call.args[call.name == "aten::bucketize"]
    return Cost(flops=call.output.numel * ceil(log2(max(boundaries.shape[-1], 2))))


@cost("reduction", "index_add scatter_add scatter_reduce index_reduce")
def accumulation(call: Call) -> Cost:
    """One operation for each element that is added in."""
    return Cost(flops=call.args[2 if "scatter" in call.name else 3].numel)


@cost("normalization", "_softmax _log_softmax _safe_softmax _masked_softmax _sparse_softmax")
@cost("normalization", "native_layer_norm native_group_norm quantized::softmax")
@cost("normalization", "quantized::layer_norm quantized::group_norm quantized::instance_norm")
@cost("normalization", "_batch_norm_with_update _batch_norm_with_update_functional")
def normalisation(call: Call) -> Cost:
    return Cost(flops=5 * call.output.numel)


@cost("normalization", "_fused_rms_norm fxsum::rms_norm _weight_norm_interface")
def rms_norm(call: Call) -> Cost:
    return Cost(flops=4 * call.output.numel)


@cost("normalization", "native_batch_norm _native_batch_norm_legit")
@cost("normalization", "_native_batch_norm_legit_functional")
def batch_norm(call: Call) -> Cost:
    """5 FLOPs an element in training. In eval 2, since it is only a scale and a shift."""
    return Cost(flops=(5 if call.argument("training") else 2) * call.output.numel)


@cost("normalization", "_native_batch_norm_legit_no_training _batch_norm_no_update")
@cost("normalization", " ".join(
    f"quantized::batch_norm{rank}{form}"
    for rank in ("", "1d", "2d", "3d") for form in ("", "_relu")
))  # fmt: skip
def stored_batch_norm(call: Call) -> Cost:
    return Cost(flops=2 * call.output.numel)


@cost("normalization", "_softmax_backward_data _log_softmax_backward_data batch_norm_backward")
@cost("normalization", "native_layer_norm_backward native_group_norm_backward")
@cost("normalization", "native_batch_norm_backward _fused_rms_norm_backward")
@cost("normalization", "_weight_norm_interface_backward fxsum::rms_norm_backward")
def normalisation_backward(call: Call) -> Cost:
    """Twice the 5 FLOPs an element of a forward pass that computes its statistics."""
    return Cost(flops=10 * call.args[0].numel)


def _rank(call: Call) -> int:
    return next(rank for rank in (1, 2, 3) if f"{rank}d" in call.name)


def _ranked(*patterns: str) -> str:
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


@cost("pooling", _ranked("max_pool{}d_with_indices", "avg_pool{}d", "fractional_max_pool{}d"))
@cost("pooling", _ranked("max_pool{}d", "quantized_max_pool{}d", "quantized::max_pool{}d"))
def pooling(call: Call) -> Cost:
    """One operation for each element of each output's window."""
    window = call.args[1]
    size = window[0] ** _rank(call) if len(window) == 1 else prod(window)
    return Cost(flops=call.output.numel * size)


@cost("pooling", _ranked("_adaptive_avg_pool{}d", "adaptive_avg_pool{}d", "adaptive_max_pool{}d"))
def adaptive_pooling(call: Call) -> Cost:
    """One operation for each element of each window. Windows overlap if sizes do not divide."""
    rank = _rank(call)
    flops = prod(call.output.shape[:-rank])
    for size, count in zip(call.args[0].shape[-rank:], call.output.shape[-rank:], strict=True):
        flops *= size + count - gcd(size, count)
    return Cost(flops=flops)


@cost("pooling", _ranked(
    "max_pool{}d_with_indices_backward", "avg_pool{}d_backward", "_adaptive_avg_pool{}d_backward",
    "adaptive_max_pool{}d_backward", "fractional_max_pool{}d_backward", "max_pool{}d_backward",
))  # fmt: skip
@cost("pooling", "col2im unfold_backward")
def spreading(call: Call) -> Cost:
    """One addition for each element of the input or the output, whichever is larger."""
    return Cost(flops=max(call.args[0].numel, call.output.numel))


# How many input elements are interpolated into one output element.
_TAPS = {"linear1d": 2, "bilinear2d": 4, "trilinear3d": 8, "bicubic2d": 16, "lanczos2d": 36}


@cost("pooling", " ".join(
    f"upsample_{kind}{way} _upsample_{kind}_aa{way}" for kind in _TAPS for way in ("", "_backward")
))  # fmt: skip
def interpolation(call: Call) -> Cost:
    """A multiplication and an addition for each neighbour of each resampled element."""
    taps = next(count for kind, count in _TAPS.items() if f"_{kind}" in call.name)
    resampled = call.args[0] if "backward" in call.name else call.output
    return Cost(flops=2 * taps * resampled.numel)


@cost(
    "pooling", "grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward"
)
def grid_sampling(call: Call) -> Cost:
    taps = (2, 0, 4)[call.argument("interpolation_mode")] ** _rank(call)
    elements = 2 * call.args[0].numel if "backward" in call.name else call.output.numel
    return Cost(flops=2 * taps * elements)


@cost("pooling", " ".join(
    f"torchvision::{name} torchvision::_{name}_backward"
    for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
))  # fmt: skip
def region_pooling(call: Call) -> Cost:
    """Four bilinear samples for each output, the usual setting."""
    return Cost(flops=32 * (call.args[0] if "backward" in call.name else call.output).numel)


@cost("other", "torchvision::nms")
def suppression(call: Call) -> Cost:
    """One comparison for each pair of a box and a kept box."""
    return Cost(flops=call.args[0].shape[0] * call.output.numel)


@cost("embedding", "_embedding_bag _embedding_bag_forward_only")
@cost("embedding", "quantized::embedding_bag_byte quantized::embedding_bag_4bit")
def embedding_bag(call: Call) -> Cost:
    return Cost(flops=call.args[1].numel * call.output.shape[-1])


@cost("embedding", "embedding_dense_backward _embedding_bag_backward _embedding_bag_dense_backward")
@cost("embedding", "embedding_renorm _embedding_bag_per_sample_weights_backward")
def embedding_update(call: Call) -> Cost:
    return Cost(flops=call.args[1].numel * call.args[0].shape[-1])


@cost("reduction", " ".join(
    f"{name} {name}_forward {name}_backward"
    for name in ("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy", "_ctc_loss",
                 "binary_cross_entropy_with_logits", "soft_margin_loss", "multi_margin_loss",
                 "multilabel_margin_loss")
))  # fmt: skip
def loss(call: Call) -> Cost:
    """Two operations for each element: the loss function and the reduction."""
    return Cost(flops=2 * max(call.args[0].numel, call.output.numel))


@cost("reduction", "nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward")
def picked_loss(call: Call) -> Cost:
    return Cost(flops=call.argument("target").numel)


@cost("other", "_cdist_forward _pdist_forward")
def distances(call: Call) -> Cost:
    """A difference, a power and an addition for each coordinate of each pair."""
    return Cost(flops=3 * call.output.numel * call.args[0].shape[-1])


@cost("other", "_cdist_backward _pdist_backward")
def distances_backward(call: Call) -> Cost:
    return Cost(flops=3 * call.args[0].numel * call.args[1].shape[-1])


@cost("other", "_fft_c2c _fft_r2c _fft_c2r")
def fourier_transform(call: Call) -> Cost:
    """The usual 5 n log2(n), and half of it for a real signal."""
    signal = call.output if call.name.endswith("c2r") else call.args[0]
    length = prod(signal.shape[dim] for dim in call.args[1])
    flops = 5 * signal.numel * log2(max(length, 1))
    return Cost(flops=round(flops if call.name.endswith("c2c") else flops / 2))


# Textbook operation counts, as multiples of m·n·min(m, n) for an m×n matrix.
_FACTORISATIONS = {
    "linalg_cholesky_ex": 1 / 3, "linalg_lu_factor_ex": 2 / 3, "linalg_lu": 2 / 3,
    "_linalg_det": 2 / 3, "_linalg_slogdet": 2 / 3, "_linalg_solve_ex": 2 / 3, "linalg_inv_ex": 2,
    "cholesky_inverse": 2 / 3, "linalg_qr": 8 / 3, "linalg_householder_product": 4 / 3,
    "_linalg_eigh": 9, "linalg_eig": 25, "_linalg_svd": 21, "linalg_pinv": 23,
    "linalg_matrix_exp": 12, "linalg_lstsq": 2, "geqrf": 4 / 3, "linalg_ldl_factor_ex": 1 / 3,
    "linalg_matrix_sqrth": 11, "linalg_polar": 25,
}  # fmt: skip


@cost("other", " ".join(_FACTORISATIONS))
def factorisation(call: Call) -> Cost:
    matrix = call.args[0]
    factor = _FACTORISATIONS[call.name.partition("::")[2]]
    return Cost(flops=round(factor * matrix.numel * min(matrix.shape[-2:])))


@cost("other", "linalg_solve_triangular triangular_solve cholesky_solve linalg_lu_solve")
@cost("other", "linalg_ldl_solve")
def substitution(call: Call) -> Cost:
    """n operations for each unknown in each triangular solve of an n×n system."""
    triangles = 1 if "triangular" in call.name else 2
    is_from_the_right = call.kwargs.get("left") is False
    return Cost(
        flops=triangles * call.output.numel * call.output.shape[-1 if is_from_the_right else -2]
    )


@cost("other", "ormqr")
def reflections(call: Call) -> Cost:
    """Each Householder reflection is a dot product and an update of every element."""
    return Cost(flops=4 * call.output.numel * call.args[1].shape[-1])


@cost("reduction", "_unsafe_masked_index_put_accumulate")
def masked_accumulation(call: Call) -> Cost:
    """One addition for each element that is put in."""
    return Cost(flops=call.args[3].numel)
