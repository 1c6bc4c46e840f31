"""Events, arguments, lines, roles, caches and experts: against real runs and by formula."""

import json

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fxsum
from fxsum.dag.caches import caches_of
from fxsum.report import measurements_of
from fxsum.shape_prop import kernels
from tests.reference import Fn, small_llama

TEXT = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
}  # fmt: skip


def measured(*inputs, **options):
    return measurements_of(fxsum.analyze(*inputs, **options))


def language_model(kind, **config):
    transformers = pytest.importorskip("transformers")
    with fxsum.empty_weights():
        config = transformers.AutoConfig.for_model(kind, **TEXT | config)
        return transformers.AutoModelForCausalLM.from_config(config)


def sizes(events):
    return [nbytes for _, nbytes in events.changes]


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        results = result if isinstance(result, tuple) else (result,)
        is_new = not (func.is_view or func._schema.is_mutable or "unsafe_view" in str(func))
        self.sizes += [tensor.nbytes for tensor in results if is_new]
        return result


def test_a_repeated_calls_temporaries_are_events():
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(3)))
    x = torch.ones(5, 8)
    with torch.no_grad(), Allocations() as real:
        model(x)
    assert [size for size in sizes(measured(model, x).events) if size > 0] == [160, *real.sizes]


def test_the_memo_changes_no_event(monkeypatch):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 3)
    remembered = sizes(measured(model, (2, 5, 16)).events)
    monkeypatch.setattr(kernels, "MEMO_SIZE", 0)
    assert remembered == sizes(measured(model, (2, 5, 16)).events)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"context": 9},
        {"mode": "train", "optimizer": "adamw", "accumulation": 2},
        {"mode": "train", "devices": 2, "sharding": "zero2"},
        {"mode": "train", "devices": 2, "sharding": "fsdp", "checkpointing": True},
    ],
    ids=str,
)
def test_events_give_the_peak_also_from_a_file(options, tmp_path):
    pytest.importorskip("transformers")
    report = fxsum.analyze(small_llama(), (2, 8), **options)
    report.save(tmp_path / "report.json")
    for whole in map(measurements_of, (report, fxsum.load(tmp_path / "report.json"))):
        assert whole.events.peak_bytes == whole.memory_bytes


@pytest.mark.parametrize(
    "damage",
    [
        lambda events: events["changes"].append(0),
        lambda events: events["changes"].__setitem__(1, -5),
        lambda events: events["spans"][0].__setitem__(3, 99),
        lambda events: events["kinds"].update(other=[0]),
        lambda events: events.update(sizes=["x"]),
    ],
)
def test_damaged_events_are_refused(damage, tmp_path):
    path = tmp_path / "report.json"
    fxsum.analyze(nn.Linear(4, 4), (2, 4), mode="train").save(path)
    data = json.loads(path.read_text())
    damage(data["events"])
    path.write_text(json.dumps(data))
    with pytest.raises(fxsum.FxsumError, match="is damaged"):
        fxsum.load(path)


def test_arguments_and_the_users_line():
    def forward(self, x):
        return self.inner(x).softmax(1)

    inner = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2, padding=1), nn.Dropout(0.25))
    nodes = measured(Fn(forward, inner=inner), (1, 3, 8, 8), mode="train").nodes[1:4]
    convolution, dropout, softmax = (node["arguments"] for node in nodes)
    assert (convolution["stride"], convolution["padding"]) == ((2, 2), (1, 1))
    assert (dropout["p"], dropout["training"], softmax["dim"]) == (0.25, True, 1)
    line = forward.__code__.co_firstlineno + 1
    assert {node["source"] for node in nodes} == {f"test_what_it_keeps.py:{line}"}


def test_roles():
    ids = fxsum.Spec((1, 4), "long")
    names = "labels", "position_ids", "attention_mask", "input_ids"
    whole = measured(language_model("llama"), kwargs=dict.fromkeys(names, ids))
    assert (whole.roles, whole.tokens) == (["labels", "positions", "mask", "tokens"], 4)


KEYS_AND_VALUES = 2 * 2 * 16 * 4
LATENT = {
    "kv_lora_rank": 24, "qk_rope_head_dim": 8, "q_lora_rank": 16, "qk_nope_head_dim": 8,
    "v_head_dim": 8, "head_dim": 8, "num_key_value_heads": 4, "first_k_dense_replace": 4,
}  # fmt: skip
GATED = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_experts": 2}


@pytest.mark.parametrize("tokens", [16, 40])
@pytest.mark.parametrize(
    "kind, config, layers",
    [
        ("llama", {}, [("full", KEYS_AND_VALUES, None)] * 4),
        (
            "gemma2",
            {"sliding_window": 32},
            [("window", KEYS_AND_VALUES, 32), ("full", KEYS_AND_VALUES, None)] * 2,
        ),
        (
            "llama4_text",
            {"attention_chunk_size": 32, "num_local_experts": 2, "intermediate_size_mlp": 64},
            [("chunk", KEYS_AND_VALUES, 32)] * 3 + [("full", KEYS_AND_VALUES, None)],
        ),
        ("deepseek_v3", LATENT, [("latent", (24 + 8) * 4, None)] * 4),
        (
            "qwen3_next",
            GATED | {"num_experts_per_tok": 1},
            [("recurrent", 0, None)] * 3 + [("full", KEYS_AND_VALUES, None)],
        ),
    ],
)
def test_each_layers_cache(kind, config, layers, tokens):
    whole = measured(language_model(kind, **config), fxsum.Spec((2, tokens), "long"))
    caches = caches_of(whole)
    assert [(cache.kind, cache.bytes_per_token, cache.limit) for cache in caches] == layers
    assert sum(cache.nbytes for cache in caches) == whole.cache_bytes


def test_each_layers_experts():
    model = language_model("mixtral", num_local_experts=8, num_experts_per_tok=2)
    whole = measured(model, fxsum.Spec((1, 4), "long"))
    assert [(layer.picks, layer.among) for layer in whole.experts] == [(2, 8)] * 4
    held = [whole.weights[place] for place in whole.experts[1].weights]
    assert {weight.module for weight in held} == {"model.layers.1.mlp.experts"}
    assert sum(weight.numel for weight in held) == 8 * 3 * 64 * 64
