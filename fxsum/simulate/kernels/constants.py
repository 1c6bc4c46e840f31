"""The constants of the model of time. `benchmarks/times.py --write` fits and saves their values."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

FITTED = Path(__file__).with_name("constants.json")


@dataclass(frozen=True)
class Constants:
    """A `rate` is a share of the GPU's peak rate, and a `flow` a share of its bandwidth."""

    matmul_rate: float
    convolution_rate: float
    attention_rate: float
    masked_attention_rate: float
    softmax_rate: float  # of the float32 rate, inside attention
    depthwise_rate: float  # of the float32 rate, as tensor cores are no help
    depthwise_first_rate: float  # "first": channels before height and width
    weight_gradient_rate: float  # of a convolution's forward pass
    unaligned_rate: float  # of a half-precision product with a side that is no multiple of 8
    tile_edge: float  # rows and columns that a product wastes at its edges
    ramp_edge: float  # steps along the inner side that fill and drain its pipeline
    group_edge: float  # channels that a convolution wastes on each group
    attention_edge: float  # queries and keys that attention wastes
    wave_tiles: float  # tiles of 128×128 whose time is lost in the last, partly filled wave
    overlap: float  # compute and traffic add up by a norm of this order; 1 would be no overlap

    product_flow: float
    packed_flow: float  # of a product that unpacks its weight as it reads
    convolution_flow: float
    depthwise_flow: float
    depthwise_first_flow: float
    relayout_flow: float  # cuDNN puts channels last and back, around a convolution
    pointwise_relayout_flow: float  # the same around one of 1×1, which often does without
    flat_flow: float
    strided_flow: float
    transposed_flow: float
    cat_flow: float
    reduction_flow: float
    batch_norm_flow: float
    batch_norm_first_flow: float
    batch_norm_backward_flow: float
    group_norm_flow: float
    row_norm_flow: float
    softmax_flow: float
    pooling_flow: float
    pooling_first_flow: float
    pooling_backward_flow: float
    fused_flow: float
    row_bytes: float  # a layer norm spends on each row the time of so many more bytes
    cache_hits: float  # the share of traffic that the L2 cache spares where tensors fit it

    kernel_microseconds: float  # that the GPU needs to start any kernel
    packed_microseconds: float  # more, for a product with a quantised weight
    call_microseconds: float  # that Python needs for one torch call
    token_microseconds: float  # that a serving engine needs to sample and schedule a token
    link_flow: float  # of a link's bandwidth, in a collective
    hop_microseconds: float  # for each other device in a collective


@cache
def fitted() -> Constants:
    return Constants(**json.loads(FITTED.read_bytes()))
