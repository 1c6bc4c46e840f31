"""The constants of the model of time. `python -m benchmarks.times FOLDER --write` fits them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

FITTED = Path(__file__).with_name("constants.json")


@dataclass(frozen=True)
class Constants:
    """What holds for every GPU. An efficiency is a share, and cycles are a multiprocessor's."""

    # For a `Gpu` that does not state its own: the median of the measured ones.
    tensor_efficiency: float
    float32_efficiency: float
    attention_efficiency: float  # of its `tensor_efficiency`
    bandwidth_efficiency: float
    link_efficiency: float
    sustained_clock: float

    # Products
    product_start_cycles: float
    tile_edge: float  # rows and columns that are wasted at the edges
    ramp_edge: float  # steps along the inner side that fill and drain the pipeline
    idle_wave: float  # the share of a wave of tiles that is lost at the end
    inner_cycles: float  # the least for one step along the inner side
    product_overlap: float  # arithmetic and traffic add up by a norm of this order
    product_bandwidth_efficiency: float
    unaligned_cycles: float  # for each MAC and each further load that misaligned rows need
    quantised_efficiency: float  # in 8 or 4 bits, which apply scales
    rounding_cycles: float  # to quantise one activation
    unpack_microseconds: float  # more to start, where only the weight is quantised
    expert_edge: float  # rows that each expert is padded by
    grouped_efficiency: float

    # Attention
    attention_start_cycles: float
    attention_tile_cycles: float  # to load a tile of queries and to write its result
    query_edge: float  # queries that are wasted for each head of keys
    key_edge: float  # keys that are wasted for each query, at the end or on the diagonal
    idle_attention_wave: float
    score_cycles: float  # for the softmax, beyond what the products hide
    fp8_attention_gain: float  # the share of fp8's higher rate that is realised

    # Convolutions
    channel_edge: float  # channels that are wasted on each side
    group_edge: float  # the same in each of several groups
    convolution_overlap: float
    convolution_bandwidth_efficiency: float
    weight_gradient_efficiency: float
    reorder_passes: float  # over the operands, to put the channels last and back
    pointwise_passes: float  # the same around a 1×1 convolution, which often does without
    pad_passes: float  # to pad the channels to a multiple of 8
    depthwise_cycles: float  # for each MAC, with the channels last
    wide_depthwise_cycles: float  # the same beyond 7×7
    depthwise_first_cycles: float  # with the channels first
    depthwise_bandwidth_efficiency: float
    depthwise_backward_efficiency: float

    # Other kernels. The efficiencies are of the bandwidth that a flat pass reaches.
    cache_hits: float  # the share of traffic that the L2 cache spares where tensors fit it
    element_cycles: float  # for each element that is loaded or stored by itself
    row_cycles: float  # for each row of a layer norm
    backward_row_cycles: float
    window_cycles: float  # for each element of a pooling's window
    dependent_load_cycles: float  # for each step of a thread that walks a tensor alone
    transposed_efficiency: float
    cat_efficiency: float
    reduction_efficiency: float
    softmax_efficiency: float
    batch_norm_efficiency: float  # with the channels last
    batch_norm_backward_efficiency: float
    group_norm_efficiency: float
    norm_backward_efficiency: float
    pooling_backward_efficiency: float
    fused_efficiency: float

    # Collectives
    collective_microseconds: float  # to start one
    hop_microseconds: float  # for each step of a ring
    chunk_microseconds: float  # to fill NVLink's pipeline of chunks
    few_peers_loss: float  # of the links' bandwidth, over the number of devices
    switch_efficiency: float  # of an all-reduce that the switch sums
    host_bridge_efficiency: float  # of PCIe, once more than two devices share the host's bridge
    direct_microseconds: float  # to start a serving engine's own all-reduce
    direct_efficiency: float
    network_efficiency: float
    contention: float  # the share of an overlapped collective's time that the computation loses

    # The host
    call_microseconds: float  # that Python needs for one torch call
    token_microseconds: float  # that a serving engine needs to sample and schedule a token

    # Assumptions: the published runs do not show these for today's kernels and networks.
    launch_microseconds: float = 2.0  # that the GPU needs to start a plain kernel
    sync_microseconds: float = 10.0  # for a value to reach the host, and the next kernel the GPU
    attention_backward_efficiency: float = 0.7  # of the forward pass's rate
    masked_attention_efficiency: float = 0.5  # of the kernel that takes a mask, against flash
    network_microseconds: float = 20.0  # for each step between machines, unless a `Gpu` says


@cache
def fitted() -> Constants:
    return Constants(**json.loads(FITTED.read_bytes()))
