"""A product's rate follows what is multiplied, and attention skips what its mask leaves out."""

import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxsum

LLAMA = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 1}
LLAMA |= {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 128,
    "dtype": "bfloat16",
}


def linear(width=4096, outputs=4096):
    return nn.Linear(width, outputs, bias=False, device="meta")


def llama(**changes):
    pytest.importorskip("transformers")
    return fxsum.build("transformers:llama", config=LLAMA | changes, infer_inputs=False).model


@pytest.mark.parametrize(
    "options, gpu, tflops",
    [
        ({}, "h100", 67),
        ({"dtype": "float64"}, "rtx4090", 1.3),
        ({"dtype": "bf16", "quantize": "fp8"}, "h100", 1979),
        ({"dtype": "bf16", "quantize": "fp8"}, "a100", 312),
        ({"dtype": "bf16", "quantize": "int4"}, "b200", 2250),
        ({"dtype": "bf16", "quantize": "nvfp4"}, "b200", 9000),
        ({"dtype": "bf16", "quantize": "nvfp4"}, "h100", 989),
    ],
)
def test_the_peak_rate(options, gpu, tflops):
    report = fxsum.analyze(nn.Sequential(linear(), linear()), (64, 4096), **options, gpu=gpu)
    assert report.estimate.peak_tflops == tflops


def test_the_switches_for_tf32():
    def rates():
        calls = (linear(), (64, 4096)), (nn.Conv2d(8, 8, 3), (1, 8, 8, 8))
        return [fxsum.analyze(*call, gpu="a100").estimate.peak_tflops for call in calls]

    assert rates() == [19.5, 156]
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = matmul.fp32_precision, conv.fp32_precision
    matmul.fp32_precision, conv.fp32_precision = "tf32", "ieee"
    try:
        assert rates() == [156, 19.5]
    finally:
        matmul.fp32_precision, conv.fp32_precision = before


@pytest.mark.parametrize(
    "activations, tflops", [(None, 989), ({"num_bits": 8, "type": "float"}, 1979)]
)
def test_a_checkpoint_says_whether_activations_are_quantised(activations, tflops):
    weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    report = fxsum.analyze(llama(quantization_config=config), (4, 64), gpu="h100")
    assert report.estimate.peak_tflops == tflops


@pytest.mark.parametrize(
    "dtype, autocast, is_slow",
    [("float32", None, True), ("bfloat16", None, False), ("float32", "bf16", False)],
)
def test_the_compute_dtype_of_bitsandbytes(dtype, autocast, is_slow):
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_compute_dtype": dtype}
    model = llama(quantization_config=config)
    report = fxsum.analyze(model, (8, 2048), autocast=autocast, gpu="a100")
    layer = report.modules["model.layers.0.mlp.up_proj"]
    assert (2 * layer.macs / layer.seconds < 19.5e12) == is_slow


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_rows_that_are_not_aligned_cost_time(mode):
    def seconds(rows, outputs):
        options = {"mode": mode, "dtype": "bf16", "gpu": "a100"}
        return fxsum.analyze(linear(768, outputs), (rows, 768), **options).estimate.seconds

    assert seconds(16384, 50257) > 1.1 * seconds(16384, 50304)
    assert seconds(16383, 50304) <= seconds(16384, 50304)


def attention_of(report):
    [detail] = {
        kernel.detail
        for node in report.graph.nodes.values()
        for kernel in node["kernels"] + node["backward_kernels"]
        if kernel.family == "attention"
    }
    return detail


def test_a_block_mask_skips_blocks():
    def near(batch, head, query, key):
        return (query >= key) & (query - key < 256)

    mask = create_block_mask(near, None, None, 1024, 1024, device="cpu")

    report = fxsum.analyze(lambda x: flex_attention(x, x, x, block_mask=mask), (2, 4, 1024, 64))
    assert attention_of(report).computed_share == pytest.approx(1 - mask.sparsity() / 100)


def test_flash_attention_skips_what_lies_outside_its_window():
    pytest.importorskip("transformers")
    config = LLAMA | {"sliding_window": 64, "attn_implementation": "flash_attention_2"}
    model = fxsum.build("transformers:mistral", config=config, infer_inputs=False).model
    share = attention_of(fxsum.analyze(model, (1, 512))).computed_share
    assert share == pytest.approx(torch.ones(512, 512).tril().triu(-63).mean().item())


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_small_mask_is_seen(has_mask):
    def forward(query, key, mask):
        attend = nn.functional.scaled_dot_product_attention
        return attend(query, key, key, mask if has_mask else None)

    shapes = (2, 8, 64, 64), (2, 8, 64, 64), (1, 1, 1, 64)
    report = fxsum.analyze(forward, *(fxsum.Spec(shape, "float16") for shape in shapes))
    assert attention_of(report).has_mask == has_mask
