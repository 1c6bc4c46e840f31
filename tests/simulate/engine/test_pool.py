"""The pool, against formulas and vLLM 0.19's start-up logs.

The logs are llm-d-incubation/llm-d-planner's at 56dc5b7, on H100s at a utilisation of 0.95.
"""

from functools import cache

import pytest

import fxsum
from fxsum.hardware.gpus import as_gpu
from fxsum.studies.serving.options import checked
from fxsum.studies.serving.study import served
from fxsum.studies.serving.tracing import traced
from tests.dag.test_what_it_keeps import GATED, LATENT, language_model

GIB = 2**30
SIZES = (
    "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "intermediate_size", "vocab_size",
)  # fmt: skip
PUBLISHED = {
    "qwen2": (28, 3584, 28, 4, 128, 18944, 152064),  # Qwen2.5 7B
    "gemma2": (26, 2304, 8, 4, 256, 9216, 256000),  # 2B
    "llama": (32, 4096, 32, 8, 128, 14336, 128256),  # 3.1 8B
}
TOKEN = 2 * 2 * 16 * 2  # bytes of keys and values in one layer of the small models


@cache
def published(kind):
    model = language_model(kind, **dict(zip(SIZES, PUBLISHED[kind], strict=True)))
    return traced(model, as_gpu("h100"), None, None)


@pytest.mark.parametrize(
    ("kind", "options", "weights", "activations", "requests"),
    [
        ("qwen2", {}, 14.25, 2.21, 133.79),
        ("qwen2", {"tensor_parallel": 4}, 3.55, 2.21, 615.63),
        ("qwen2", {"cache_dtype": "fp8"}, 14.25, 2.21, 267.58),
        ("gemma2", {}, 4.9, 3.62, 81.73),
        ("llama", {"pipeline_parallel": 4}, 4.26, 1.89, 275.54),
    ],
)
def test_what_vllm_logs(kind, options, weights, activations, requests):
    sizes = {"gpu": "h100", "seq": 7168, "generate": 1024, "memory_utilization": 0.95}
    found = served(published(kind), checked(sizes | options))
    assert found.weight_bytes / GIB == pytest.approx(weights, abs=0.08)
    assert found.activation_bytes / GIB == pytest.approx(activations, abs=0.05)
    assert found.max_concurrency == pytest.approx(requests, rel=0.01)


def serving(model, **options):
    return fxsum.serving(model, gpu="h100", seq=4000, generate=96, max_batched_tokens=64, **options)


@pytest.mark.parametrize(
    ("kind", "config", "options", "expected"),
    [
        ("llama", {}, {}, 4 * 4096 * TOKEN),
        ("llama", {}, {"tensor_parallel": 2}, 4 * 4096 * TOKEN // 2),
        ("llama", {}, {"tensor_parallel": 4}, 4 * 4096 * TOKEN // 2),  # its two heads are repeated
        ("llama", {}, {"pipeline_parallel": 2}, 2 * 4096 * TOKEN),
        ("llama", {}, {"dtype": "float32"}, 4 * 4096 * TOKEN * 2),
        # A window, a step's tokens and one more page. The window is shorter than the traced prompt.
        ("mistral", {"sliding_window": 9}, {}, 4 * (80 + 16) * TOKEN),
        ("gemma2", {"sliding_window": 33}, {}, (2 * 4096 + 2 * (32 + 64 + 16)) * TOKEN),
        (  # five layers with a window are padded to three groups of two
            "gemma2",
            {
                "sliding_window": 33,
                "num_hidden_layers": 7,
                "layer_types": ["full_attention"] * 2 + ["sliding_attention"] * 5,
            },
            {},
            (2 * 4096 + 6 * (32 + 64 + 16)) * TOKEN,
        ),
        (
            "llama4_text",
            {"attention_chunk_size": 32, "num_local_experts": 2, "intermediate_size_mlp": 64},
            {},
            (4096 + 3 * (32 + 64)) * TOKEN,
        ),
        ("deepseek_v3", LATENT, {"tensor_parallel": 2}, 4 * 4096 * (24 + 8) * 2),
    ],
)
def test_a_requests_pages(kind, config, options, expected):
    assert serving(language_model(kind, **config), **options).request_bytes == expected


def test_a_recurrent_state_takes_one_page_that_holds_it():
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "num_experts_per_tok": 1}
    found = serving(language_model("qwen3_next", **GATED | sizes))
    state = 2 * 32 * 32 * 4 + 3 * 2 * 32 * 4 * 2  # the rule's in float32, and the convolution's
    assert 64 * TOKEN < state <= 80 * TOKEN  # so a page has 80 tokens, and 4,096 take 52
    assert found.request_bytes == (52 + 3) * 80 * TOKEN


def test_a_model_with_only_recurrent_states():
    model = language_model("mamba", state_size=8, expand=2, conv_kernel=4, intermediate_size=128)
    short, long = (fxsum.serving(model, gpu="h100", seq=n, generate=8) for n in (8, 2**17))
    assert short.request_bytes == long.request_bytes == 4 * 128 * (8 * 4 + 4 * 2)


@pytest.mark.parametrize(
    "quantisation",
    [
        {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"},
        {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
    ],
)
def test_a_checkpoint_with_an_fp8_cache(quantisation):
    model = language_model("llama")
    model.config.quantization_config = quantisation
    assert serving(model).request_bytes == 4 * 4096 * TOKEN // 2
    assert serving(model, cache_dtype="bf16").request_bytes == 4 * 4096 * TOKEN


def test_what_each_gpu_holds_of_a_mixture():
    model = language_model("mixtral", num_local_experts=8, intermediate_size=32)
    tables, attention, experts = 2 * 128 * 64, 4 * 64 * (64 + 32 + 32 + 64), 4 * 8 * 3 * 64 * 32
    whole = 4 * 8 * 64 + 9 * 64  # routers and norms
    for layout, numel in [
        ({}, tables + attention + experts),
        ({"tensor_parallel": 2}, (tables + attention + experts) / 2),
        ({"expert_parallel": 2}, (tables + attention + experts) / 2),
        ({"expert_parallel": 4, "devices": 4}, tables + attention + experts / 4),
        ({"devices": 4}, tables + attention + experts),
    ]:
        assert serving(model, **layout).weight_bytes == 2 * (numel + whole)


def test_a_compressed_cache_keeps_an_entry_for_several_tokens():
    layers = ["compressed_sparse_attention", "heavily_compressed_attention"]
    sizes = {"num_hidden_layers": 2, "layer_types": layers, "mlp_layer_types": ["moe"] * 2}
    sizes |= {"head_dim": 64, "num_key_value_heads": 1, "index_head_dim": 32, "sliding_window": 17}
    sizes |= {"qk_rope_head_dim": 16, "o_groups": 2, "n_routed_experts": 8, "hidden_size": 96}
    found = serving(language_model("deepseek_v4", **sizes))
    windows, entries = 2 * (16 + 64 + 16), 4096 // 4 + 4096 // 128
    assert found.request_bytes == (windows + entries) * 64 * 2 + 4096 // 4 * (32 + 4)
