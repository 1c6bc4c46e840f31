"""Tensor parallelism splits what a model's own plan leaves out. Sizes are Megatron's formulas."""

import pytest
import torch
from torch import nn

import fxsum
from tests.reference import small_llama

transformers = pytest.importorskip("transformers")
IDS = fxsum.Spec((2, 16), torch.long)


def mixture(kind, **sizes):
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, head_dim=16, num_experts_per_tok=2, **sizes,
    )  # fmt: skip
    with fxsum.empty_weights():
        return transformers.AutoModelForCausalLM.from_config(config)


def halved(model, *inputs, **options):
    return (fxsum.analyze(model, *inputs, tensor_parallel=n, **options) for n in (1, 2))


def collectives(report):
    nodes = (node for _, node in report.graph.nodes(data=True))
    return [node for node in nodes if node["family"] == "collective"]


@pytest.mark.parametrize(
    "kind, sizes",
    [
        ("qwen3_moe", {"num_experts": 8, "moe_intermediate_size": 32}),
        ("mixtral", {"num_local_experts": 4}),
    ],
)
def test_experts_are_split(kind, sizes):
    whole, half = halved(mixture(kind, **sizes), IDS)
    name = "model.layers.0.mlp.experts"
    assert half.modules[name].param_bytes == whole.modules[name].param_bytes // 2
    assert half.modules[name].macs == whole.modules[name].macs // 2
    assert half.params == whole.params


def test_key_value_heads_are_repeated():
    report = fxsum.analyze(small_llama(), IDS, tensor_parallel=4)
    layers, one_head = 3, 16 * 4
    assert report.cache_bytes == layers * 2 * (2 * 16) * one_head


def test_a_model_with_no_plan_sums_twice_in_a_block():
    model = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    whole, half = halved(model, (2, 16, 64))
    assert half.macs == whole.macs // 2
    assert [node["outputs"][0].shape for node in collectives(half)] == [(2, 16, 64)] * 2
    assert "splits" in str(half) and not half.notes


def test_fused_projections_of_gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=4, vocab_size=512)
    whole, half = halved(transformers.GPT2LMHeadModel(config), IDS)
    assert half.modules["transformer.h.0"].macs == whole.modules["transformer.h.0"].macs // 2
    assert half.cache_bytes == whole.cache_bytes // 2


def test_a_norm_between_two_layers_needs_whole_rows():
    model = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 8))
    whole, half = halved(model, (4, 8))
    assert half.macs == whole.macs // 2
    assert half.modules["1"].flops == whole.modules["1"].flops


def test_what_stays_whole_is_named():
    model = nn.Sequential(nn.Conv1d(64, 64, 3), nn.Flatten(), nn.Linear(128, 16))
    (note,) = fxsum.analyze(model, (2, 64, 4), tensor_parallel=2).notes
    assert note.code == "unsplit" and "86%" in note.message  # 12,352 of 14,416


def test_the_layers_under_peft_are_split():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(small_llama(), peft.LoraConfig(r=4, target_modules="all-linear"))
    whole, half = halved(model, kwargs={"input_ids": IDS})
    name = "base_model.model.model.layers.0.mlp.up_proj"
    assert half.modules[name].param_bytes == 4 * (80 * 64 + 4 * 64 + 80 * 4)
    assert half.cache_bytes == whole.cache_bytes // 2
