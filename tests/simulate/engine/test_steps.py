"""The decoder that is read from a trace, and the work of its steps, by formula."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from fxsum.hardware.gpus import as_gpu
from fxsum.simulate.engine.decoder import AllReduce, Attention, Indexer, Linear
from fxsum.simulate.engine.layout import Layout, stages_of
from fxsum.simulate.engine.settings import Settings
from fxsum.simulate.engine.steps import Steps
from fxsum.studies.serving.tracing import traced
from tests.dag.test_what_it_keeps import LATENT, language_model

H100 = as_gpu("h100")


def decoder_of(model):
    return traced(model, H100, None, None).decoder


def steps_of(model, **layout):
    decoder, layout = decoder_of(model), Layout(**layout)
    settings = Settings(H100, 1000, 100, "bfloat16", 0.9, 2048, 256)
    return Steps(decoder, stages_of(decoder, layout), layout, settings)


def total(work, field, family):
    return sum(getattr(k, field) * count for k, count in work.items() if k.family == family)


def test_attention_is_fused_however_it_is_written():
    eager = language_model("llama", attn_implementation="eager")
    assert eager.config._attn_implementation == "eager"
    assert decoder_of(eager) == decoder_of(language_model("llama"))
    assert Attention(4, 2, 16, 16) in decoder_of(eager).parts


def test_products_that_share_an_input_are_joined():
    layer = decoder_of(language_model("llama", intermediate_size=96)).layers[0]
    found = [(p.inner, p.columns, p.split) for p in layer.parts if isinstance(p, Linear)]
    attention, mlp = (
        [(64, 128, "columns"), (64, 64, "rows")],
        [(64, 192, "columns"), (96, 64, "rows")],
    )
    assert found == attention + mlp


@pytest.mark.parametrize(
    ("kind", "config", "sums"),
    [
        ("llama", {}, 2),
        ("gpt_neox", {"use_parallel_residual": True}, 1),
        ("qwen2_moe", {"num_experts": 4, "shared_expert_intermediate_size": 48}, 2),
        ("mixtral", {"intermediate_size": 32}, 2),  # gate and up together are as wide as the stream
    ],
)
def test_the_all_reduces_of_a_layer(kind, config, sums):
    assert decoder_of(language_model(kind, **config)).layers[1].parts.count(AllReduce()) == sums


def test_a_step_of_a_dense_model():
    steps = steps_of(language_model("llama", intermediate_size=96), tensor_parallel=2)
    assert total(steps.for_tokens(10), "macs", "linear") == 10 * 4 * 64 * (192 + 3 * 96) / 2
    assert total(steps.for_tokens(10), "read_bytes", "collective") == (4 * 2 + 1) * 10 * 64 * 2
    assert total(steps.for_samples(3), "macs", "linear") == 3 * 64 * 128 / 2
    scores = sum(range(101, 111))
    assert total(steps.for_chunk(10, 100), "macs", "attention") == 4 * 2 * scores * (16 + 16)


def test_a_latent_cache_is_read_as_it_is_stored():
    steps = steps_of(language_model("deepseek_v3", **LATENT))
    near, far = (total(steps.for_decoding(3, n), "read_bytes", "attention") for n in (500, 600))
    assert far - near == 4 * 3 * 100 * (24 + 8) * 2
    assert not total(steps.for_decoding(3, 500), "macs", "linear")


def test_a_window_bounds_what_is_read():
    steps = steps_of(language_model("mistral", sliding_window=64))
    assert steps.for_decoding(2, 64) == steps.for_decoding(2, 1000) != steps.for_decoding(2, 32)


@pytest.mark.parametrize(("tokens", "visited"), [(1, 2), (1000, 64)])
def test_a_step_reads_the_experts_that_it_visits(tokens, visited):
    steps = steps_of(language_model("mixtral", num_local_experts=64, intermediate_size=48))
    activations = 2 * tokens * (64 + 48)
    read = total(steps.for_experts(tokens), "read_bytes", "linear")
    assert read == 4 * 2 * (visited * 3 * 64 * 48 + activations)


def test_an_indexer_limits_what_attention_reads():
    sizes = {"index_topk": 100, "index_n_heads": 3, "index_head_dim": 12, "num_hidden_layers": 1}
    parts = decoder_of(language_model("glm_moe_dsa", **LATENT | sizes)).parts
    assert Indexer(heads=3, width=12) in parts
    assert [part.limit for part in parts if isinstance(part, Attention)] == [100]


class Looped(nn.Module):
    """Runs one block twice, and returns no cache."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(100, 32), nn.Linear(32, 100, bias=False)
        self.qkv, self.out = nn.Linear(32, 96, bias=False), nn.Linear(32, 32, bias=False)

    def forward(self, ids):
        x = self.table(ids)
        for _ in range(2):
            q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return self.head(x)


def test_a_model_of_ones_own():
    model = Looped()
    found = traced(model, H100, None, None)
    (stage,) = stages_of(found.decoder, Layout())
    assert stage.weight_bytes == 2 * sum(weight.numel() for weight in model.parameters())
    assert [cache.elements for cache in stage.caches] == [64, 64]
    assert "returns no cache" in found.doubts[0]
    assert model.head.weight.dtype == torch.float32
