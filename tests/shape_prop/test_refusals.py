"""fxsum's own shape rules refuse just what torch's kernels refuse."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsum

dtypes = st.sampled_from([torch.float32] * 4 + [torch.float64, torch.bfloat16])


def mostly(usual, *others):
    return st.sampled_from([*usual * 4, *others])


def agrees(function, *tensors):
    try:
        expected = function(*tensors).shape
    except (RuntimeError, ValueError, IndexError):
        with pytest.raises(fxsum.TraceError):
            fxsum.analyze(function, *tensors)
    else:
        assert fxsum.analyze(function, *tensors).outputs[0].shape == expected


@pytest.mark.parametrize(
    "layer",
    [
        nn.MaxPool2d(2, 2, padding=2),
        nn.ConvTranspose2d(1, 1, 3, output_padding=1),
        nn.Conv2d(1, 1, 3, dilation=0),
    ],
    ids=["padding", "output_padding", "dilation"],
)
def test_layers_that_torch_refuses(layer):
    with pytest.raises(RuntimeError):
        layer(torch.ones(1, 1, 8, 8))
    with pytest.raises(fxsum.TraceError, match=r"padding|dilation"):
        fxsum.analyze(layer, (1, 1, 8, 8))


@settings(max_examples=400)
@given(
    is_transposed=st.booleans(),
    kernel=mostly([1, 3], 9),
    stride=mostly([1, 2], 0, (1, 1, 1)),
    padding=mostly([0, 1], -1),
    dilation=mostly([1, 2], 0),
    extra=mostly([0], -1, 1, 2),
    groups=mostly([1], 0, 2, 3),
    bias=mostly([4], 1, 8),
)
def test_convolutions(is_transposed, kernel, stride, padding, dilation, extra, groups, bias):
    def convolve(x, weight, bias):
        if is_transposed:
            return F.conv_transpose2d(x, weight, bias, stride, padding, extra, groups, dilation)
        return F.conv2d(x, weight, bias, stride, padding, dilation, groups)

    weight = torch.ones(4, 4 // max(groups, 1), kernel, kernel)
    with torch.backends.mkldnn.flags(enabled=False):  # oneDNN lets some through that CUDA refuses
        agrees(convolve, torch.ones(1, 4, 6, 6), weight, torch.ones(bias))


@settings(max_examples=150)
@given(mostly([2, 3], 0, 9), mostly([1, 2], 0, -1), mostly([0, 1], -1, 2), mostly([2], 0))
def test_pooling(kernel, stride, padding, channels):
    agrees(lambda x: F.max_pool2d(x, kernel, stride, padding), torch.ones(1, channels, 6, 6))


NORMS = [
    lambda x, weight, bias: F.layer_norm(x, (4,), weight, bias),
    lambda x, weight, bias: F.group_norm(x, 2, weight, bias),
    lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
]


@settings(max_examples=200)
@given(st.sampled_from(NORMS), dtypes, dtypes, mostly([4], 1, 5), mostly([4], 1, 5))
def test_norms(norm, dtype, weight_dtype, weights, biases):
    weight, bias = (torch.ones(size, dtype=weight_dtype) for size in (weights, biases))
    agrees(norm, torch.ones(2, 4, 4, dtype=dtype), weight, bias)


@settings(max_examples=100)
@given(
    mostly([(3, 3), (2, 1, 3, 3)], (3, 4), (4, 2, 2, 3, 3)),
    mostly([torch.bool, torch.float32], torch.long, torch.float64),
    mostly([0.0], 2.0),
)
def test_attention(mask_shape, mask_dtype, dropout):
    agrees(
        lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask, dropout),
        torch.ones(2, 2, 3, 4),
        torch.ones(mask_shape, dtype=mask_dtype),
    )


@pytest.mark.parametrize("table", [(5,), (5, 2), (0, 2), (5, 2, 2)], ids=str)
def test_embeddings(table):
    agrees(F.embedding, torch.zeros(3, dtype=torch.long), torch.ones(table))
