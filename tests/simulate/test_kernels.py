"""Laws that the time of kernels keeps, whatever the constants are."""

from dataclasses import replace

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import fxsum
from fxsum.dag import kernels
from fxsum.dag.kernels import Packing
from fxsum.hardware.gpus import GPUS, SHARES
from fxsum.simulate.kernels import seconds_of, seconds_of_each
from fxsum.simulate.kernels.constants import fitted
from fxsum.simulate.passes import Pass, PassTable

seeded = settings(derandomize=True, deadline=None, max_examples=150)
gpus = st.sampled_from(list(GPUS.values()))
sizes = st.integers(0, 12).flatmap(lambda power: st.integers(2**power, 2 ** (power + 1)))
three_sizes = st.lists(sizes, min_size=3, max_size=3)
INT4, FP8 = Packing("int4", 0.5), Packing("fp8", 1, "fp8")
HEADS = {"heads": 32, "kv_heads": 8, "key_width": 128}
A100, H100 = GPUS["a100"], GPUS["h100"]


def each_kind(a, b, c):
    """Make one kernel of each kind, none of which has less work if a size grows."""
    return [
        kernels.product(a, 8 * b, 8 * c, "float16"),
        kernels.product(a, 8 * b, 8 * c, "float32"),
        kernels.product(a, 8 * b, 8 * c, "float16", packing=INT4),
        kernels.product(a, 8 * b, 8 * c, "float16", packing=FP8),
        kernels.grouped_product(a, 8 * b, 8 * c, "float16", experts=64),
        kernels.attention(a, b, b + c, "float16", **HEADS),
        kernels.attention(a, 1, b + c, "float16", **HEADS, window=1024),
        kernels.elementwise(a * b, b * c),
        kernels.collective("all_reduce", a * b * c, 8, is_direct=True),
        kernels.collective("all_gather", a * b * c, 32),
        kernels.collective("all_to_all", a * b * c, 16),
        kernels.collective("send", a * b * c, 2, 16),
    ]


@seeded
@given(gpus, three_sizes, st.booleans())
def test_a_renamed_gpu_takes_the_same_time(gpu, sides, is_training):
    own, renamed = (
        seconds_of_each(each_kind(*sides), each, is_training=is_training)
        for each in (gpu, replace(gpu, name="mine"))
    )
    assert own == renamed


@seeded
@given(gpus, three_sizes, st.integers(0, 2), sizes)
def test_time_never_falls_as_work_grows(gpu, sides, which, more):
    larger = [side + more * (at == which) for at, side in enumerate(sides)]
    before, after = (seconds_of_each(each_kind(*each), gpu) for each in (sides, larger))
    assert all(0 < small <= large for small, large in zip(before, after, strict=True))


@seeded
@given(gpus, three_sizes, st.sampled_from(["bandwidth_gb_s", "float16_tflops", "link_gb_s"]))
def test_a_slower_gpu_is_never_faster(gpu, sides, field):
    stated = replace(gpu, **dict.fromkeys(SHARES, 0.8))
    slower = replace(stated, **{field: getattr(gpu, field) / 2})
    before, after = (seconds_of_each(each_kind(*sides), each) for each in (stated, slower))
    assert all(fast <= slow for fast, slow in zip(before, after, strict=True))


@seeded
@given(gpus, three_sizes)
def test_no_kernel_beats_the_datasheet(gpu, sides):
    for kernel in each_kind(*sides)[:7]:
        fastest = max(gpu.float16_tflops, gpu.float8_tflops or 0) * 1e12
        traffic = (kernel.read_bytes + kernel.written_bytes) / (gpu.bandwidth_gb_s * 1e9)
        assert seconds_of([kernel], gpu) > max(2 * kernel.macs / fastest, traffic)


def test_no_efficiency_is_above_one():
    shares = [value for name, value in vars(fitted()).items() if name.endswith("_efficiency")]
    assert shares and all(0 < share <= 1 for share in shares)


@pytest.mark.parametrize(
    "queries, keys, window", [(7, 7, None), (3, 9, None), (9, 9, 4), (2, 9, 4)]
)
def test_the_share_that_a_mask_leaves(queries, keys, window):
    mask = (
        torch.ones(queries, keys).tril(keys - queries).triu(keys - queries - (window or keys) + 1)
    )
    assert kernels.causal_share(queries, keys, window) == pytest.approx(mask.mean().item())


def test_kernels_from_sizes_take_as_long_as_traced_ones():
    def forward(x, weight, query, key):
        attend = functional.scaled_dot_product_attention
        return functional.linear(x, weight), attend(
            query, key, key, is_causal=True, enable_gqa=True
        )

    shapes = (512, 1024), (4096, 1024), (2, 32, 2048, 128), (2, 8, 2048, 128)
    report = fxsum.analyze(forward, *(fxsum.Spec(each, "bfloat16") for each in shapes), gpu=H100)
    made = [kernels.product(512, 4096, 1024), kernels.attention(2, 2048, 2048, **HEADS)]
    assert seconds_of(made, H100) == pytest.approx(report.estimate.seconds, rel=0.01)


def test_a_long_cache_is_split_among_multiprocessors():
    one, many = (kernels.attention(batch, 1, 2**17 // batch, **HEADS) for batch in (1, 16))
    assert seconds_of([one], H100) == pytest.approx(seconds_of([many], H100), rel=0.1)


def test_a_format_without_a_rate_is_unpacked():
    large = [kernels.product(8192, 8192, 8192, packing=each) for each in (None, FP8)]
    (plain, unpacked), (wide, narrow) = (seconds_of_each(large, gpu) for gpu in (A100, H100))
    assert unpacked == pytest.approx(plain, rel=0.01) and narrow < 0.8 * wide


def test_one_device_exchanges_nothing():
    assert seconds_of([kernels.collective("all_reduce", 2**30, 1)], H100) == 0


@pytest.mark.parametrize("rows", [16, 2**16])
def test_collectives_hide_behind_all_but_one_block(rows):
    blocks, work = 16, kernels.product(rows, 8192, 8192)
    gather = kernels.collective("all_gather", 2**28, 8, overlaps=True)
    table = PassTable(
        [Pass([(work, blocks), (gather, blocks)], forward_gathers=[(gather, blocks)])]
    )
    seconds = seconds_of_each(table.kernels, H100)
    [total] = table.times(numpy.array(seconds), fitted()).total
    computing, sending = seconds_of_each([work, gather], H100)
    if computing > sending:
        assert blocks * computing + sending < total < blocks * (computing + sending)
    else:
        assert total > blocks * sending
