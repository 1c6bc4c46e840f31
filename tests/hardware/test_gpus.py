"""GPUs by name, in a file and of the user's own."""

import json
from dataclasses import replace

import pytest
from torch import nn

import fxsum
from fxsum.hardware.gpus import GPUS, as_gpu


@pytest.mark.parametrize(
    "spelling, name",
    [
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("4090", "rtx4090"),
        ("RTX_3090", "rtx3090"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("A100 40GB", "a100-40gb"),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("Tesla V100-SXM2-32GB", "v100"),
        ("Tesla T4", "t4"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA H20", "h20"),
        ("NVIDIA GB10", "dgx-spark"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000"),
        *((name.upper(), name) for name in GPUS),
    ],
)
def test_usual_spellings(spelling, name):
    assert as_gpu(spelling) is GPUS[name]


@pytest.mark.parametrize(
    "options, words",
    [
        ({"gpu": "h1000"}, "h100"),
        ({"gpu": "V100 16GB"}, "v100"),
        ({"gpu": "rtx4090d"}, "rtx4090"),
        ({"gpu": 4}, "unknown"),
        ({"gpu": "t4", "dtype": "bf16"}, "bfloat16, for which t4"),
    ],
)
def test_a_gpu_that_will_not_do(options, words):
    with pytest.raises(fxsum.FxsumError, match=words):
        fxsum.analyze(nn.Linear(8, 8), (2, 8), **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_gpu_in_a_file(tmp_path, encoding):
    path = tmp_path / "slow network.json"
    path.write_text(json.dumps({"like": "h100", "network_gb_s": 12.5}), encoding)
    assert as_gpu(path) == replace(GPUS["h100"], name="slow network", network_gb_s=12.5)
    for text, words in ('{"like": "h100", "memory_gib": -1}', "memory_gib is -1"), ("[]", "keys"):
        path.write_text(text, encoding)
        with pytest.raises(fxsum.FxsumError, match=words):
            as_gpu(str(path))


@pytest.mark.parametrize(
    "change, words",
    [
        ({"tensor_efficiency": 80}, "at most 1"),
        ({"multiprocessors": 1.5}, "multiprocessors is 1.5"),
        ({"bandwidth_gb_s": float("nan")}, "above 0"),
        ({"reduces_in_switch": "no"}, "true or false"),
        ({"clock_ghz": None}, "clock_ghz is None"),
    ],
)
def test_a_field_out_of_range(change, words):
    with pytest.raises(fxsum.FxsumError, match=words):
        replace(GPUS["h100"], **change)


def test_the_positions_of_the_fields_of_0_2():
    gpu = fxsum.Gpu("own", 80, 2000, 20, 150, 300, 310, 600, 250, 40, 25, 4)
    assert (gpu.float8_tflops, gpu.link_gb_s, gpu.gpus_per_machine) == (600, 250, 4)
