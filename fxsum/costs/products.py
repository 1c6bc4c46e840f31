"""Matrix products in all their forms: the operators that have MACs."""

from __future__ import annotations

from math import prod
from typing import Any

from fxsum import _torch
from fxsum._utils.trees import replaced
from fxsum.costs.registry import Cost, cost
from fxsum.fake.history import Call, pairs_of
from fxsum.fake.layout import Layout
from fxsum.fake.packed import Packed


def _products(macs: int, other: int = 0) -> Cost:
    """Return a cost of two FLOPs for each MAC, plus `other` FLOPs."""
    return Cost(macs=macs, flops=2 * macs + other)


def _bias_adds(call: Call, bias: Any) -> int:
    return call.output.numel if bias is not None else 0


def _multiply(left: Layout, right: Layout) -> int:
    """Count the MACs of `left @ right`. Of a sparse operand, only stored elements count."""
    if right.stored is not None and left.stored is None:
        return right.stored * left.shape[-2]
    columns = right.shape[-1] if len(right.shape) > 1 else 1
    return (left.numel if left.stored is None else left.stored) * columns


@cost("linear", "mm bmm mv dot vdot _int_mm _scaled_mm _scaled_mm_v2 hspmm _sparse_sparse_matmul")
@cost("linear", "_sparse_mm_reduce_impl")
def matrix_product(call: Call) -> Cost:
    pairs = pairs_of(call)
    return _products(_multiply(*call.args[:2]) if pairs is None else pairs)


@cost("linear", "addmm baddbmm addbmm addmv _sparse_addmm _addmm_activation sspaddmm")
def product_and_addend(call: Call) -> Cost:
    adds = call.output.numel if call.kwargs.get("beta", 1) else 0
    adds += call.output.numel * (call.name == "aten::_addmm_activation")
    pairs = pairs_of(call)
    return _products(_multiply(*call.args[1:3]) if pairs is None else pairs, adds)


@cost("linear", "_sparse_mm_reduce_impl_backward")
def sparse_product_backward(call: Call) -> Cost:
    """One forward pass for each operand that needs a gradient."""
    return _products(_multiply(call.args[0], call.args[2]) * sum(call.args[-1]))


@cost("linear", "_sparse_semi_structured_mm _sparse_semi_structured_addmm")
def two_of_four_product(call: Call) -> Cost:
    """The left matrix stores half of its elements, and each meets a row of the right one."""
    kept, _, dense = call.args[-3:]
    return _products(kept.numel * dense.shape[-1], call.output.numel * (len(call.args) > 3))


@cost("linear", "sparse_sampled_addmm")
def sampled_product(call: Call) -> Cost:
    return _products(call.args[0].stored * call.args[1].shape[-1], call.args[0].stored)


@cost("linear", "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu")
@cost("linear", "quantized::matmul mkldnn_linear _mixed_dtypes_linear")
@cost("linear", "bitsandbytes::gemv_4bit bitsandbytes::gemm_4bit bitsandbytes::int8_linear_matmul")
@cost("linear", "bitsandbytes::int8_scaled_mm bitsandbytes::int8_mixed_scaled_mm")
def product_with_packed_weight(call: Call) -> Cost:
    """Each output element is a dot product along the input's last dimension."""
    return _products(call.output.numel * call.args[0].shape[-1])


@cost("linear", "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def grouped_product(call: Call) -> Cost:
    """Each row or column is in exactly one group, so the split does not change the count."""
    left, right = call.args[:2]
    if len(left.shape) == 3 and len(right.shape) == 2:
        return _products(left.shape[1] * right.numel)
    return _products(left.numel * right.shape[-1])


@cost("linear", "_trilinear")
def bilinear(call: Call) -> Cost:
    """One MAC for each weight and sample. The second, smaller stage counts as other FLOPs."""
    rank = len(call.args[0].shape) + len(call.args[3])
    sizes = [1] * rank
    for operand, missing in zip(call.args[:3], call.args[3:6], strict=True):
        own = [dim for dim in range(rank) if dim not in missing]
        for dim, size in zip(own, operand.shape, strict=True):
            sizes[dim] = max(sizes[dim], size)
    return _products(prod(sizes), 2 * call.output.numel * sizes[-1])


@cost("linear", "_euclidean_dist")
def distances_by_product(call: Call) -> Cost:
    """`cdist` runs as a matrix product, with two extra columns for the squared norms."""
    return _products(call.output.numel * (call.args[0].shape[-1] + 2), call.output.numel)


@cost("linear", "semi_structured::cutlass_mm semi_structured::cusparselt_mm")
def two_of_four_layer(call: Call) -> Cost:
    """Each input element meets half of a column of the weight."""
    macs = call.args[0].numel * call.argument("out_features") // 2
    return _products(macs, _bias_adds(call, call.argument("bias")))


@cost("linear", "torch_nn::_linear_cross_entropy_batch_chunked")
@cost("linear", "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction")
def linear_cross_entropy(call: Call) -> Cost:
    """The logits and their softmax. With a reduction, it also computes the gradients at once."""
    rows, weight = call.args[:2]
    logits = prod(rows.shape[:-1]) * prod(weight.shape[:-1])
    wanted = ("compute_input_grad", "compute_linear_weight_grad")
    passes = 1 + (0 if call.name.endswith("no_reduction") else sum(map(call.argument, wanted)))
    return _products(passes * logits * weight.shape[-1], (5 + (call.args[3] is not None)) * logits)


def _convolution_macs(image: Layout, weight: Layout, output: Layout, transposed: bool) -> int:
    """The kernel is applied once for each output position, or input position if transposed."""
    return (image if transposed else output).numel * prod(weight.shape[1:])


@cost("convolution", "convolution _convolution convolution_overrideable")
def convolution(call: Call) -> Cost:
    image, weight, bias = call.args[:3]
    macs = _convolution_macs(image, weight, call.output, call.args[6])
    return _products(macs, _bias_adds(call, bias))


@cost("convolution", "mkldnn_convolution _slow_conv2d_forward torchvision::deform_conv2d")
def plain_convolution(call: Call) -> Cost:
    macs = _convolution_macs(call.args[0], call.args[1], call.output, transposed=False)
    return _products(macs, _bias_adds(call, call.argument("bias")))


@cost("convolution", "conv_tbc")
def time_first_convolution(call: Call) -> Cost:
    return _products(call.output.numel * prod(call.args[1].shape[:2]), call.output.numel)


@cost("convolution", "convolution_backward")
def convolution_backward(call: Call) -> Cost:
    """The input's gradient and the weight's each cost one forward pass, with groups too."""
    grad, image, weight = call.args[:3]
    for_image, for_weight, for_bias = call.args[-1]
    forward = _convolution_macs(image, weight, grad, call.args[7])
    return _products(forward * (for_image + for_weight), grad.numel * for_bias)


@cost("convolution", "torchvision::_deform_conv2d_backward")
def deformable_convolution_backward(call: Call) -> Cost:
    return _products(2 * call.args[0].numel * prod(call.args[2].shape[1:]), call.args[0].numel)


def _attend(rows: int, key: Layout, value: Layout) -> Cost:
    """Count QKᵀ, the softmax and the product with V, with no discount for a causal mask."""
    scores = rows * key.shape[-2]
    return _products(scores * (key.shape[-1] + value.shape[-1]), 5 * scores)


@cost("attention", "fxsum::attention _scaled_dot_product_flash_attention_for_cpu")
@cost("attention", "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention")
@cost("attention", "_scaled_dot_product_cudnn_attention")
def attention(call: Call) -> Cost:
    return _attend(prod(call.output.shape[:-1]), *call.args[1:3])


@cost("attention", "fxsum::attention_backward _scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(call: Call) -> Cost:
    forward = _attend(prod(call.args[0].shape[:-1]), *call.args[2:4])
    return Cost(macs=2 * forward.macs, flops=2 * forward.flops)


def _kernel_operand(call: Call, *names: str) -> Layout:
    known = [argument.name for argument in _torch.schema_of(call.op).arguments]
    operand: Layout = call.argument(next(name for name in names if name in known))
    return operand


@cost("attention", "flash_attn::_flash_attn_forward flash_attn::_flash_attn_varlen_forward")
@cost("attention", "flash_attn_3::_flash_attn_forward flash_attn_3::fwd torch_attn::_varlen_attn")
@cost("attention", "xformers_flash::flash_fwd xformers_flash3::flash_fwd")
@cost("attention", "xformers::efficient_attention_forward_cutlass")
@cost("attention", "_flash_attention_forward _efficient_attention_forward")
def attention_kernel(call: Call) -> Cost:
    """These take the tokens before the heads, and may take sequences packed end to end."""
    query, key, value = (_kernel_operand(call, name[0], name) for name in ("query", "key", "value"))
    pairs = pairs_of(call)
    if pairs is None:
        pairs = query.shape[0] * query.shape[1] * key.shape[1]
    scores = pairs * prod(query.shape[1 if len(query.shape) == 3 else 2 : -1])
    return _products(scores * (key.shape[-1] + value.shape[-1]), 5 * scores)


@cost("attention", "flash_attn::_flash_attn_backward flash_attn::_flash_attn_varlen_backward")
@cost("attention", "flash_attn_3::_flash_attn_backward flash_attn_3::bwd")
@cost("attention", "torch_attn::_varlen_attn_backward")
@cost("attention", "xformers_flash::flash_bwd xformers_flash3::flash_bwd")
@cost("attention", "xformers::efficient_attention_backward_cutlass")
@cost("attention", "_flash_attention_backward _efficient_attention_backward")
def attention_kernel_backward(call: Call) -> Cost:
    forward = attention_kernel(call)
    return Cost(macs=2 * forward.macs, flops=2 * forward.flops)


def _multi_head(query: Layout, key: Layout, heads: int) -> tuple[int, int]:
    """Return the MACs and the other FLOPs of attention with its four projections."""
    width, scores = query.shape[-1], prod(query.shape[:-1]) * key.shape[-2]
    projected = 2 * (query.numel + key.numel)
    return projected * width + 2 * scores * width, projected + 5 * heads * scores


@cost("attention", "_native_multi_head_attention")
def multi_head_attention(call: Call) -> Cost:
    return _products(*_multi_head(call.args[0], call.args[1], call.args[4]))


@cost("attention", "_transformer_encoder_layer_fwd")
def encoder_layer(call: Call) -> Cost:
    """Attention and an MLP, with two norms, two residual adds, the biases and the activation."""
    tokens, hidden = call.args[0], call.argument("ffn_weight_1").shape[0]
    macs, other = _multi_head(tokens, tokens, call.args[2])
    other += 13 * tokens.numel + 2 * prod(tokens.shape[:-1]) * hidden
    return _products(macs + 2 * tokens.numel * hidden, other)


# Elementwise operations for each hidden unit and step, by the number of gates: adding the two
# products, the activations, and mixing the states.
_GATE_FLOPS = {1: 2, 3: 10, 4: 13}


def _recur(data: Layout, weights: list[Layout], hidden: int, cells: int) -> Cost:
    """Count an RNN's cost: every weight is used once for each step of each sequence."""
    steps = prod(data.shape[:-1])
    matrices = [weight for weight in weights if len(weight.shape) > 1]
    biases = sum(weight.numel for weight in weights if len(weight.shape) == 1)
    gates = _GATE_FLOPS.get(matrices[0].shape[0] // hidden, 0) * hidden * cells
    return _products(steps * sum(matrix.numel for matrix in matrices), steps * (biases + gates))


@cost("recurrent", "fxsum::recurrent")
def recurrent(call: Call) -> Cost:
    data, states, weights = call.args[:3]
    return _recur(data, weights, states[-1].shape[-1], states[0].shape[0])


@cost("recurrent", "fxsum::recurrent_backward")
def recurrent_backward(call: Call) -> Cost:
    """A product costs one forward pass for each of its two operands that needs a gradient."""
    data, states, weights, wanted, directions = call.args
    forward = recurrent(call)
    steps, (cells, batch, _) = prod(data.shape[:-1]), states[0].shape
    learnt = zip(weights, wanted[1 + len(states) :], strict=True)
    macs = forward.macs + steps * sum(w.numel for w, flag in learnt if flag and len(w.shape) > 1)
    if not wanted[0]:
        macs -= steps * directions * weights[0].numel
    if not wanted[1]:
        macs -= batch * cells * weights[1].numel
    return _products(macs, 2 * (forward.flops - 2 * forward.macs))


@cost("recurrent", "mkldnn_rnn_layer")
def recurrent_layer(call: Call) -> Cost:
    weights = call.args[1 : 5 if call.argument("has_biases") else 3]
    return _recur(call.args[0], list(weights), call.argument("hidden_size"), 1)


@cost("recurrent", "mkldnn_rnn_layer_backward")
def recurrent_layer_backward(call: Call) -> Cost:
    forward = recurrent_layer(call)
    return Cost(macs=2 * forward.macs, flops=2 * forward.flops)


def _packed_parts(call: Call) -> list[Layout]:
    """Return the weights and biases inside a quantized call's packed parameters."""
    found: list[Packed] = []
    replaced(call.args, Packed, found.append)
    return [layout for packed in found for layout, _ in packed.parts]


@cost("recurrent", "quantized_lstm quantized_gru quantized::quantized_lstm_cell_dynamic")
@cost("recurrent", "quantized::quantized_gru_cell_dynamic")
@cost("recurrent", "quantized::quantized_rnn_tanh_cell_dynamic")
@cost("recurrent", "quantized::quantized_rnn_relu_cell_dynamic")
def quantized_recurrent(call: Call) -> Cost:
    state = call.outputs[-1].shape
    return _recur(call.args[0], _packed_parts(call), state[-1], state[0] if len(state) > 2 else 1)


@cost("linear", " ".join(
    f"quantized::linear{form}"
    for form in ("", "_relu", "_leaky_relu", "_tanh", "_dynamic", "_relu_dynamic", "_dynamic_fp16",
                 "_relu_dynamic_fp16")
))  # fmt: skip
def quantized_linear(call: Call) -> Cost:
    weight, *bias = _packed_parts(call)
    return _products(call.output.numel * weight.shape[1], call.output.numel * len(bias))


@cost("convolution", " ".join(
    f"quantized::conv{kind}{rank}d{form}"
    for kind in ("", "_transpose") for rank in (1, 2, 3)
    for form in ("", "_relu", "_dynamic", "_add", "_add_relu")
))  # fmt: skip
def quantized_convolution(call: Call) -> Cost:
    weight, *bias = _packed_parts(call)
    macs = _convolution_macs(call.args[0], weight, call.output, "transpose" in call.name)
    return _products(macs, call.output.numel * len(bias))
