"""Operators that only make, copy or pick data, and so cost no FLOPs unless they add it in."""

from __future__ import annotations

from math import prod

import torch

from fxsum.costs.registry import FREE, Cost, cost
from fxsum.fake.history import Call
from fxsum.shape_prop.shapes import broadcast

_PADDING = " ".join(
    f"{kind}_pad{rank}d{way}"
    for kind in ("reflection", "replication")
    for rank in (1, 2, 3)
    for way in ("", "_backward")
)
_NEAREST = " ".join(
    f"{name}{rank}d{way}"
    for name in ("upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
    for way in ("", "_backward")
)


@cost("movement", _PADDING)
@cost(
    "movement",
    """
    clone copy _to_copy cat stack repeat repeat_interleave roll flip rot90 constant_pad_nd index
    _unsafe_index index_select index_copy index_fill
    gather take masked_select masked_scatter masked_scatter_backward tril triu im2col
    pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle diag_embed block_diag
    select_scatter slice_scatter diagonal_scatter as_strided_scatter select_backward slice_backward
    diagonal_backward max_unpool2d max_unpool3d narrow_copy view_copy permute_copy transpose_copy
    t_copy expand_copy slice_copy select_copy squeeze_copy unsqueeze_copy diagonal_copy unfold_copy
    split_copy split_with_sizes_copy unbind_copy alias_copy detach_copy as_strided_copy
    _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _to_dense _coalesce
    _coalesced sparse_mask _sparse_coo_tensor_with_dims_and_tensors int_repr
    _chunk_cat _unsafe_masked_index lu_unpack
    _foreach_copy _make_per_tensor_quantized_tensor
    quantized::cat quantized::cat_relu quantized::dropout
    """,
)
@cost("pooling", _NEAREST)
@cost("embedding", "embedding quantized::embedding_byte quantized::embedding_4bit")
@cost(
    "creation",
    """
    empty empty_like empty_strided empty_permuted new_empty new_empty_strided zeros zeros_like
    new_zeros ones ones_like new_ones full full_like new_full fill zero arange range linspace
    logspace eye scalar_tensor lift_fresh lift_fresh_copy tril_indices triu_indices rand rand_like
    randn randn_like randint randint_like randperm normal uniform bernoulli exponential random
    multinomial poisson geometric cauchy log_normal binomial _standard_gamma _sample_dirichlet
    hann_window hamming_window blackman_window bartlett_window kaiser_window fft_fftfreq
    fft_rfftfreq _foreach_zero _efficientzerotensor _new_zeros_with_same_feature_meta
    """,
)
@cost(
    "view",
    """
    _unsafe_view unsafe_split unsafe_split_with_sizes _reshape_alias _assert_async _assert_scalar
    _assert_tensor_metadata _linalg_check_errors sym_constrain_range sym_constrain_range_for_size
    is_same_size is_coalesced sparse_dim dense_dim _nnz q_scale q_zero_point qscheme is_pinned
    _fused_sdp_choice _nested_tensor_from_mask_left_aligned prim::device prim::layout
    profiler::_record_function_enter_new profiler::_record_function_exit _has_same_storage_numel
    """,
)
def no_arithmetic(call: Call) -> Cost:
    return FREE


@cost("movement", "scatter")
def scattering(call: Call) -> Cost:
    """With `reduce`, one operation for each element that is added in."""
    return Cost(flops=call.args[2].numel) if "reduce" in call.kwargs else FREE


@cost("movement", "put")
def flat_write(call: Call) -> Cost:
    """With `accumulate`, one operation for each element that is added in."""
    return Cost(flops=call.args[1].numel) if call.argument("accumulate") else FREE


@cost("movement", "index_put _index_put_impl _unsafe_index_put")
def indexed_write(call: Call) -> Cost:
    """With `accumulate`, as in the gradient of indexing, one for each element that is added in."""
    target, indices, values = call.args[:3]
    if not call.argument("accumulate"):
        return FREE
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return Cost(flops=values.numel)  # how many a mask picks is not known here
    places = prod(broadcast(*(index.shape for index in given.values())))
    whole = (size for dim, size in enumerate(target.shape) if dim not in given)
    return Cost(flops=places * prod(whole))
