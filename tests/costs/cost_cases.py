"""A case for every cost rule, with its formula from docs/counting.md or the textbook."""

from functools import partial
from math import ceil, log2
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao.nn import quantized

from fxsum import Spec

aten, vision = torch.ops.aten, torch.ops.torchvision

# Distinct primes, so that a swapped or missing factor shows.
B, M, K, N, C, H, W = 7, 11, 17, 19, 23, 29, 31
KH, KW = 3, 5  # a kernel or a window
HEADS, GROUPS = 4, 2
E = HEADS * K  # the width of a transformer
IMAGE, PIXELS = (B, C, H, W), B * C * H * W
PLACES = (H - KH + 1) * (W - KW + 1)  # where the kernel fits in the image
RNN_GATES, GRU_GATES, LSTM_GATES = 1, 3, 4


class Case(NamedTuple):
    model: Any  # a module, a function, or a `partial` that builds one when the test runs
    inputs: list[Any]  # a tuple is a shape
    macs: int = 0
    other: int = 0  # the FLOPs beyond twice the MACs
    needs: str = "torch"


def learnt(*shape):
    return torch.rand(shape, requires_grad=True)


def indices(*shape):
    return torch.zeros(shape, dtype=torch.long)


def diagonal(rows, columns):
    """A sparse matrix that stores min(rows, columns) elements."""
    return torch.eye(rows, columns).to_sparse()


def regions(count):
    return torch.tensor([[0.0, 1, 1, 9, 9]] * count)


def boxes(count, distinct):
    """Copies of a few boxes that do not overlap, of which suppression keeps one each."""
    return torch.tensor([0.0, 0, 1, 1]) + 2 * (torch.arange(count) % distinct)[:, None]


def dynamically_quantised(kind, *sizes):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(kind(*sizes)), {kind})


def statically_quantised(kind, *sizes):
    """The layer, after a step that quantises its input at one FLOP for each element."""
    return nn.Sequential(quantized.Quantize(1.0, 0, torch.quint8), kind(*sizes))


def slow_convolution(image, weight, bias):
    return aten._slow_conv2d_forward(image, weight, [KH, KW], bias, [1, 1], [0, 0])


def deform(image, weight, offset, mask, bias):
    return vision.deform_conv2d(image, weight, offset, mask, bias, 1, 1, 0, 0, 1, 1, 1, 1, False)


def fused_attention(query, key, *weights):
    return aten._native_multi_head_attention(query, key, key, E, HEADS, *weights, None, False)[0]


def fused_encoder_layer(tokens, *weights):
    attention, norms_and_mlp = weights[:4], weights[4:]
    return aten._transformer_encoder_layer_fwd(
        tokens, E, HEADS, *attention, False, False, 1e-5, *norms_and_mlp
    )


def fused_lstm(*tensors):
    return aten.mkldnn_rnn_layer(*tensors, False, [], 2, N, 1, True, False, False, True)[0]


def recurrent_macs(gates, features):
    """Of one layer and direction: M steps of B sequences, with N hidden units."""
    return M * B * gates * N * (features + N)


def recurrent_other(gates, per_unit):
    """Two biases for each gate, and the documented FLOPs for each hidden unit and step."""
    return M * B * N * (2 * gates + per_unit)


def window_total(size, count):
    """The summed lengths of adaptive pooling's windows along one dimension."""
    return sum(ceil((i + 1) * size / count) - i * size // count for i in range(count))


KERNEL, GRID = (N, C, KH, KW), (H - KH + 1, W - KW + 1)
CONV_MACS, CONV_OUTPUTS = B * N * PLACES * C * KH * KW, B * N * PLACES
DEFORM = [IMAGE, KERNEL, (B, 2 * KH * KW, *GRID), (B, 1), (N,)]
QKV = [(B, HEADS, M, K), (B, HEADS, N, K), (B, HEADS, N, C)]
FUSED_QKV = [(*shape[:-1], 4 * shape[-1]) for shape in QKV]  # CUDA's kernels need aligned heads
SCORES = B * HEADS * M * N
PROJECTIONS = [(3 * E, E), (3 * E,), (E, E), (E,)]
LSTM = [(M, B, K), (4 * N, K), (4 * N, N), (4 * N,), (4 * N,), (B, N), (B, N)]
LSTM_MACS, LSTM_OTHER = recurrent_macs(LSTM_GATES, K), recurrent_other(LSTM_GATES, 13)
ENCODER_MACS = B * M * (4 * E * E + 2 * M * E + 2 * E * N)
# The softmax; five biases, two residual adds and two norms; the MLP's bias and activation.
ENCODER_OTHER = 5 * B * HEADS * M * M + B * M * E * (5 + 2 + 2 * 5) + 2 * B * M * N

# fmt: off
PRODUCTS = {
    "mm": Case(torch.mm, [(M, K), (K, N)], M * K * N),
    "bmm": Case(torch.bmm, [(B, M, K), (B, K, N)], B * M * K * N),
    "mv": Case(torch.mv, [(M, K), (K,)], M * K),
    "sparse by dense": Case(torch.mm, [diagonal(M, K), (K, N)], M * N),
    "dense by sparse": Case(torch.mm, [(M, K), diagonal(K, N)], M * K),
    "linear": Case(nn.Linear(K, N), [(B, M, K)], B * M * K * N, B * M * N),
    "addbmm": Case(torch.addbmm, [(M, N), (B, M, K), (B, K, N)], B * M * K * N, M * N),
    "addmm with beta 0": Case(
        lambda *tensors: torch.addmm(*tensors, beta=0), [(N,), (M, K), (K, N)], M * K * N),
    "sampled addmm": Case(
        lambda pattern, x, y: torch.sparse.sampled_addmm(pattern.to_sparse_csr(), x, y),
        [torch.eye(M, N), (M, K), (K, N)], M * K, M),
    "int8 weight": Case(
        aten._weight_int8pack_mm, [(M, K), Spec((N, K), torch.int8), (N,)], M * K * N),
    # The kernel wants strides that are multiples of 16 bytes.
    "grouped rows": Case(
        lambda x, y, ends: aten._grouped_mm(x.bfloat16(), y.bfloat16(), ends),
        [(M, 8 * K), (B, 8 * K, 8 * N), Spec((B,), torch.int32)], M * 8 * K * 8 * N),
    "grouped columns": Case(
        lambda x, y, ends: aten._grouped_mm(x.bfloat16(), y.bfloat16(), ends),
        [(B, M, 8 * K), (8 * K, 8 * N), Spec((B,), torch.int32)], M * 8 * K * 8 * N),
    "bilinear": Case(
        nn.Bilinear(M, K, N, bias=False), [(B, M), (B, K)], B * N * M * K, 2 * B * N * K),
    "cdist as a product": Case(
        aten._euclidean_dist, [(M, K), (N, K)], M * N * (K + 2), M * N),
    "vecdot": Case(torch.linalg.vecdot, [(B, M, K), (B, M, K)], B * M * K),
    "convolution": Case(nn.Conv2d(C, N, (KH, KW)), [IMAGE], CONV_MACS, CONV_OUTPUTS),
    "grouped convolution": Case(
        nn.Conv2d(GROUPS * C, GROUPS * N, (KH, KW), groups=GROUPS, bias=False),
        [(B, GROUPS * C, H, W)], GROUPS * CONV_MACS),
    "transposed convolution": Case(
        nn.ConvTranspose2d(C, N, (KH, KW)), [IMAGE],
        PIXELS * N * KH * KW, B * N * (H + KH - 1) * (W + KW - 1)),
    "slow convolution": Case(slow_convolution, [IMAGE, KERNEL, (N,)], CONV_MACS, CONV_OUTPUTS),
    "deformable convolution": Case(deform, DEFORM, CONV_MACS, CONV_OUTPUTS, "torchvision"),
    "time-first convolution": Case(
        torch.conv_tbc, [(W, B, C), (KW, C, N), (N,)],
        (W - KW + 1) * B * N * C * KW, (W - KW + 1) * B * N),
    "attention": Case(F.scaled_dot_product_attention, QKV, SCORES * (K + C), 5 * SCORES),
    "fused attention": Case(
        F.scaled_dot_product_attention, FUSED_QKV, 4 * SCORES * (K + C), 5 * SCORES),
    "causal attention": Case(
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), QKV,
        SCORES * (K + C), 5 * SCORES),
    "fused multi-head attention": Case(
        fused_attention, [(B, M, E), (B, M, E), *PROJECTIONS],
        B * M * (4 * E * E + 2 * M * E), 4 * B * M * E + 5 * B * HEADS * M * M),
    "encoder layer": Case(
        nn.TransformerEncoderLayer(E, HEADS, N), [(M, B, E)], ENCODER_MACS, ENCODER_OTHER),
    "fused encoder layer": Case(
        fused_encoder_layer, [(B, M, E), *PROJECTIONS, *[(E,)] * 4, (N, E), (N,), (E, N), (E,)],
        ENCODER_MACS, ENCODER_OTHER),
    "rnn": Case(
        nn.RNN(K, N), [(M, B, K)], recurrent_macs(RNN_GATES, K), recurrent_other(RNN_GATES, 2)),
    "gru": Case(
        nn.GRU(K, N), [(M, B, K)], recurrent_macs(GRU_GATES, K), recurrent_other(GRU_GATES, 10)),
    "lstm": Case(nn.LSTM(K, N), [(M, B, K)], LSTM_MACS, LSTM_OTHER),
    "lstm with two layers and directions": Case(
        nn.LSTM(K, N, 2, bidirectional=True), [(M, B, K)],
        2 * (LSTM_MACS + recurrent_macs(LSTM_GATES, 2 * N)), 2 * 2 * LSTM_OTHER),
    "mkldnn lstm": Case(fused_lstm, LSTM, LSTM_MACS, LSTM_OTHER),
    "lstm cell": Case(nn.LSTMCell(K, N), [(M * B, K)], LSTM_MACS, LSTM_OTHER),
    "quantised lstm": Case(
        partial(dynamically_quantised, nn.LSTM, K, N), [(M, B, K)], LSTM_MACS, LSTM_OTHER),
    "quantised linear": Case(
        partial(dynamically_quantised, nn.Linear, K, N), [(M, K)], M * K * N, M * N),
    "quantised convolution": Case(
        partial(statically_quantised, quantized.Conv2d, C, N, (KH, KW)), [IMAGE],
        CONV_MACS, PIXELS + CONV_OUTPUTS),
}

NO_PRODUCTS = {
    "tagged elementwise": Case(torch.add, [(M, 1), (N,)], other=M * N),
    "listed elementwise": Case(F.glu, [(M, 2 * N)], other=M * N),
    "foreach": Case(lambda *xs: torch._foreach_exp(xs), [(M, K), (N,)], other=M * K + N),
    "dropout": Case(lambda x: F.dropout(x, training=True), [IMAGE], other=PIXELS),
    "collective": Case(lambda x: torch.ops.fxsum.all_reduce(x, [M], 4, 2, 2, "data", 0, 0), [(M,)]),
    "dropout in inference": Case(nn.Dropout(), [IMAGE]),
    "sum": Case(lambda x: x.sum(1), [IMAGE], other=PIXELS),
    "variance": Case(lambda x: x.var(1), [IMAGE], other=PIXELS),
    "sort": Case(lambda x: x.sort(0), [(B, W)], other=B * W * ceil(log2(B))),
    "topk": Case(lambda x: x.topk(M), [(B, W)], other=B * W * ceil(log2(M))),
    "unique": Case(torch.unique, [indices(B, W)], other=B * W * ceil(log2(B * W))),
    "searchsorted": Case(torch.searchsorted, [(B, W), (B, M)], other=B * M * ceil(log2(W))),
    "bucketize": Case(torch.bucketize, [(B, M), (W,)], other=B * M * ceil(log2(W))),
    "index add": Case(
        lambda x, index, rows: x.index_add(0, index, rows), [(N, K), indices(M), (M, K)],
        other=M * K),
    "scatter add": Case(
        lambda x, index, rows: x.scatter_add(0, index, rows), [(N, K), indices(M, B), (C, K)],
        other=M * B),
    "scatter that adds": Case(
        lambda x, index: x.scatter(0, index, 2.0, reduce="add"), [(N, K), indices(M, B)],
        other=M * B),
    "put that adds": Case(
        lambda x, index, values: x.put(index, values, accumulate=True), [(N, K), indices(M), (M,)],
        0, M),
    "scatter": Case(lambda x, index: x.scatter(0, index, 2.0), [(N, K), indices(M, B)]),
    "indexed write that adds": Case(
        lambda x, rows, columns, value: x.index_put_((rows, columns), value, accumulate=True),
        [(N, K, C), indices(M, 1), indices(B), (1,)], other=M * B * C),
    "indexed write that adds under a mask": Case(
        lambda x, mask, rows: x.index_put((mask,), rows, accumulate=True),
        [(N, K), torch.arange(N) < M, (M, K)], other=M * K),
    "indexed write": Case(
        lambda x, index, rows: x.index_put((index,), rows), [(N, K), indices(M), (M, K)]),
    "dist": Case(torch.dist, [(M, 1), (1, K)], other=3 * M * K),
    "softmax": Case(nn.Softmax(1), [IMAGE], other=5 * PIXELS),
    "layer norm": Case(nn.LayerNorm(W), [IMAGE], other=5 * PIXELS),
    "rms norm": Case(nn.RMSNorm(W), [IMAGE], other=4 * PIXELS),
    "weight norm": Case(aten._weight_norm_interface, [(N, K), (N, 1)], other=4 * N * K),
    "batch norm": Case(nn.BatchNorm2d(C), [IMAGE], other=2 * PIXELS),
    "batch norm computing statistics": Case(
        nn.BatchNorm2d(C, track_running_stats=False), [IMAGE], other=5 * PIXELS),
    "exported batch norm": Case(
        lambda *tensors: aten._native_batch_norm_legit_no_training(*tensors, 0.1, 1e-5),
        [IMAGE, *[(C,)] * 4], other=2 * PIXELS),
    "max pool": Case(nn.MaxPool2d((KH, KW), 1), [IMAGE], other=B * C * PLACES * KH * KW),
    "pool with one size for all dimensions": Case(
        lambda x: aten.avg_pool2d(x, [KW]), [IMAGE], other=B * C * (H // KW) * (W // KW) * KW**2),
    "adaptive pool": Case(
        nn.AdaptiveAvgPool2d((M, 6)), [(B, C, H, 4 * W)],
        other=B * C * window_total(H, M) * window_total(4 * W, 6)),
    "global pool": Case(nn.AdaptiveAvgPool2d(1), [IMAGE], other=PIXELS),
    "fold": Case(
        nn.Fold((H, W), (KH, KW)), [(B, C * KH * KW, PLACES)], other=B * C * KH * KW * PLACES),
    "linear resize": Case(nn.Upsample(M, mode="linear"), [(B, C, W)], other=2 * 2 * B * C * M),
    "bilinear resize": Case(
        nn.Upsample((M, N), mode="bilinear"), [IMAGE], other=2 * 2**2 * B * C * M * N),
    "bicubic resize": Case(
        nn.Upsample((M, N), mode="bicubic"), [IMAGE], other=2 * 4**2 * B * C * M * N),
    "trilinear resize": Case(
        nn.Upsample((M, N, K), mode="trilinear"), [(1, *IMAGE)], other=2 * 2**3 * B * M * N * K),
    "nearest resize": Case(nn.Upsample((M, N)), [IMAGE]),
    **{
        f"{mode} grid sample": Case(
            lambda x, grid, mode=mode: F.grid_sample(x, grid, mode, align_corners=False),
            [IMAGE, (B, M, N, 2)], other=2 * neighbours * B * C * M * N)
        for mode, neighbours in (("nearest", 0), ("bilinear", 2**2), ("bicubic", 4**2))
    },
    "affine grid": Case(
        lambda theta: F.affine_grid(theta, (B, C, M, H, W), align_corners=False), [(B, 3, 4)],
        other=2 * 3 * B * M * H * W * 3),
    "roi align": Case(
        lambda x, rois: vision.roi_align(x, rois, 1.0, KH, KW, 2, False), [IMAGE, regions(M)],
        other=32 * M * C * KH * KW, needs="torchvision"),
    "nms": Case(
        lambda x, scores: vision.nms(x, scores, 0.5), [boxes(N, B), torch.ones(N)],
        other=N * B, needs="torchvision"),
    "embedding bag": Case(nn.EmbeddingBag(N, K), [indices(B, M)], other=B * M * K),
    "mse loss": Case(F.mse_loss, [(M, N), (M, N)], other=2 * M * N),
    "nll loss": Case(F.nll_loss, [(M, N), indices(M)], other=M),
    "cdist": Case(lambda x, y: torch.cdist(x, y, p=1), [(M, K), (N, K)], other=3 * M * N * K),
    "pdist": Case(torch.pdist, [(M, K)], other=3 * (M * (M - 1) // 2) * K),
    "fft": Case(
        torch.fft.fft2, [Spec((B, H, W), torch.complex64)],
        other=round(B * 5 * H * W * log2(H * W))),
    "rfft": Case(torch.fft.rfft, [(B, W)], other=round(B * 5 * W * log2(W) / 2)),
    "irfft": Case(
        lambda x: torch.fft.irfft(x, W), [Spec((B, W // 2 + 1), torch.complex64)],
        other=round(B * 5 * W * log2(W) / 2)),
    "cholesky": Case(torch.linalg.cholesky_ex, [(B, N, N)], other=round(B * N**3 / 3)),
    "lu": Case(torch.linalg.lu_factor_ex, [(B, N, N)], other=round(B * 2 * N**3 / 3)),
    "inverse": Case(torch.linalg.inv_ex, [(B, N, N)], other=B * 2 * N**3),
    "eigh": Case(torch.linalg.eigh, [(B, N, N)], other=B * 9 * N**3),
    "svd": Case(torch.linalg.svd, [(B, N, M)], other=B * 21 * N * M * min(N, M)),
    "triangular solve": Case(
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=True), [(N, N), (N, M)],
        other=N * N * M),
    "cholesky solve": Case(torch.cholesky_solve, [(N, M), (N, N)], other=2 * N * N * M),
    "concatenation": Case(lambda *xs: torch.cat(xs), [(M, K), (N, K)]),
    "embedding": Case(nn.Embedding(N, K), [indices(B, M)]),
    "making a tensor": Case(torch.ones_like, [IMAGE]),
    "view": Case(torch.t, [(M, K)]),
}

# The costs of the backward pass alone. Only parameters and `learnt` inputs need a gradient.
BACKWARD = {
    "linear": Case(nn.Linear(K, N), [learnt(M, K)], 2 * M * K * N, M * N),
    "linear on data": Case(nn.Linear(K, N), [(M, K)], M * K * N, M * N),
    "frozen linear": Case(nn.Linear(K, N).requires_grad_(False), [learnt(M, K)], M * K * N),
    "convolution": Case(nn.Conv2d(C, N, (KH, KW)), [learnt(*IMAGE)], 2 * CONV_MACS, CONV_OUTPUTS),
    "convolution on data": Case(nn.Conv2d(C, N, (KH, KW)), [IMAGE], CONV_MACS, CONV_OUTPUTS),
    "frozen convolution": Case(
        nn.Conv2d(C, N, (KH, KW)).requires_grad_(False), [learnt(*IMAGE)], CONV_MACS),
    "grouped convolution": Case(
        nn.Conv2d(GROUPS * C, GROUPS * N, (KH, KW), groups=GROUPS, bias=False),
        [learnt(B, GROUPS * C, H, W)], 2 * GROUPS * CONV_MACS),
    "transposed convolution": Case(
        nn.ConvTranspose2d(C, N, (KH, KW), bias=False), [learnt(*IMAGE)], 2 * PIXELS * N * KH * KW),
    "deformable convolution": Case(
        deform, [learnt(*shape) for shape in DEFORM], 2 * CONV_MACS, CONV_OUTPUTS, "torchvision"),
    "attention": Case(
        F.scaled_dot_product_attention, [learnt(*shape) for shape in FUSED_QKV],
        8 * SCORES * (K + C), 2 * 5 * SCORES),
    "lstm": Case(
        nn.LSTM(K, N), [learnt(M, B, K), [learnt(1, B, N), learnt(1, B, N)]],
        2 * LSTM_MACS, 2 * LSTM_OTHER),
    # Neither the input nor the state before the first step needs a gradient.
    "lstm on data": Case(
        nn.LSTM(K, N), [(M, B, K)], LSTM_MACS + (M - 1) * B * LSTM_GATES * N * N, 2 * LSTM_OTHER),
    "mkldnn lstm": Case(
        fused_lstm, [learnt(*shape) for shape in LSTM], 2 * LSTM_MACS, 2 * LSTM_OTHER),
    "relu": Case(nn.ReLU(), [learnt(*IMAGE)], other=PIXELS),
    "softmax": Case(nn.Softmax(1), [learnt(*IMAGE)], other=10 * PIXELS),
    "layer norm": Case(nn.LayerNorm(W), [learnt(*IMAGE)], other=10 * PIXELS),
    "rms norm": Case(nn.RMSNorm(W), [learnt(*IMAGE)], other=10 * PIXELS),
    "batch norm": Case(nn.BatchNorm2d(C), [learnt(*IMAGE)], other=10 * PIXELS),
    "max pool": Case(nn.MaxPool2d((KH, KW)), [learnt(*IMAGE)], other=PIXELS),
    "bilinear resize": Case(
        nn.Upsample((M, N), mode="bilinear"), [learnt(*IMAGE)], other=2 * 2**2 * B * C * M * N),
    "grid sample": Case(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        [learnt(*IMAGE), learnt(B, M, N, 2)], other=2 * 2 * 2**2 * B * C * M * N),
    "roi align": Case(
        lambda x, rois: vision.roi_align(x, rois, 1.0, KH, KW, 2, False),
        [learnt(*IMAGE), regions(M)], other=32 * M * C * KH * KW, needs="torchvision"),
    "embedding": Case(nn.Embedding(N, K), [indices(B, M)], other=B * M * K),
    "mse loss": Case(F.mse_loss, [learnt(M, N), (M, N)], other=2 * M * N),
    "nll loss": Case(F.nll_loss, [learnt(M, N), indices(M)], other=M),
    "cdist": Case(
        lambda x, y: torch.cdist(x, y, p=1), [learnt(M, K), (N, K)], other=3 * M * N * K),
}
# fmt: on


def two_of_four_layer():
    kept, places = torch.zeros(64, 64, dtype=torch.half), torch.zeros(64, 8, dtype=torch.int16)
    kind = torch.sparse.SparseSemiStructuredTensorCUTLASS
    layer = nn.Linear(128, 64, dtype=torch.half)
    layer.weight = nn.Parameter(kind(torch.Size((64, 128)), kept, places, None, None, None), False)
    return layer


def halves(*shape):
    return Spec(shape, torch.half)


def chunked_loss(rows, weight, targets):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=4)
    return F.linear_cross_entropy(rows, weight, targets, options=options)


QUERIES, KEYS, SCORES = halves(B, M, HEADS, 8), halves(B, N, HEADS, 8), B * HEADS * M * N
ROWS = Spec((B, HEADS, M), torch.float32)
# fmt: off
KERNELS = {
    "2:4 layer": Case(partial(two_of_four_layer), [(32, 128)], 32 * 64 * 128 // 2, 32 * 64),
    "2:4 product": Case(
        lambda *parts: aten._sparse_semi_structured_mm(*parts),
        [halves(32, 32), Spec((32, 4), torch.int16), halves(64, 8)], 32 * 32 * 8),
    "flash attention": Case(
        lambda q, k: aten._flash_attention_forward(q, k, k, None, None, M, N, 0.0, False, False),
        [QUERIES, KEYS], 16 * SCORES, 5 * SCORES),
    "flash attention's backward": Case(
        lambda q, k, rows: aten._flash_attention_backward(
            q, q, k, k, q, rows, rows.new_empty(0), rows.new_empty(0), M, N, 0.0, False,
            rows, rows),
        [QUERIES, KEYS, ROWS], 32 * SCORES, 10 * SCORES),
    "chunked loss": Case(chunked_loss, [(M, K), (N, K), indices(M)], M * K * N, 5 * M * N,
        needs="torch.nn.modules.linear_cross_entropy_options"),
    "reflections": Case(torch.ormqr, [(M, B), (B,), (M, N)], other=4 * B * M * N),
    "solve from the right": Case(
        partial(lambda: lambda a, b: torch.linalg.solve_triangular(a, b, upper=True, left=False)),
        [(N, N), (M, N)], other=M * N * N),
    "masked accumulation": Case(
        lambda x, mask, at, more: aten._unsafe_masked_index_put_accumulate(x, mask, [at], more),
        [(N,), Spec((M,), torch.bool), indices(M), (M,)], other=M),
}
BACKWARD["sparse mean"] = Case(
    lambda links, x: torch.sparse.mm(links, x, "mean"),
    [torch.eye(M, K).to_sparse_csr(), learnt(K, N)], M * N)
# fmt: on

FORWARD = PRODUCTS | NO_PRODUCTS | KERNELS
