"""`generate=`, against real runs of transformers' `generate`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxsum
from fxsum._utils.trees import tensors_by_path
from fxsum.assembly.generation import shares
from tests.reference import LiveStorage, Products, small_llama

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 2000,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
MIXED = ["sliding_attention", "full_attention"]
MODELS = {
    "plain": ("llama", {}),
    "a window that closes": ("mistral", {"sliding_window": 57}),
    "a window that has closed": ("mistral", {"sliding_window": 16}),
    "some layers with a window": ("gemma2", {"sliding_window": 45, "layer_types": MIXED}),
    "hybrid": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "encoder-decoder": ("t5", {"d_ff": 128, "num_decoder_layers": 2, "decoder_start_token_id": 0}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("tokens", [1, 2, 30])
def test_a_generation_is_as_a_real_one(name, tokens):
    kind, changes = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model, ids = auto.from_config(config).eval(), torch.full((2, 40), 5)
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    with LiveStorage(list(model.parameters()), list(model.buffers()), ids) as tracker:
        model.generate(ids, **options)
    with sdpa_kernel(SDPBackend.MATH), Products() as products:
        result = model.generate(ids, **options, return_dict_in_generate=True)
    cache = [tensor for path, tensor in tensors_by_path(dict(result)) if tensor.dim() > 2]
    report = fxsum.analyze(model, ids, generate=tokens)
    convolutions = sum(
        node["macs"] for node in report.graph.nodes.values() if node["family"] == "convolution"
    )
    macs = report.macs + report.generation.macs - convolutions
    assert macs == (pytest.approx(products.macs, rel=0.002) if convolutions else products.macs)
    assert report.generation.cache_bytes == sum({id(t): t.nbytes for t in cache}.values())
    # The processors of the scores hold a few more copies of them.
    assert report.generation.peak_bytes == pytest.approx(tracker.peak, abs=6 * 2 * 2000 * 4)
    assert report.exact


def test_the_text_shows_the_cache_once():
    report = fxsum.analyze(small_llama(), (2, 8), generate=9)
    each = 3 * 2 * 2 * 16 * 4  # layers, keys and values, heads, width, bytes
    assert report.generation.cache_bytes_per_token == each
    lines = [line for line in str(report).splitlines() if "cache" in line.lower()]
    assert lines == ["Cache       768 B for each token, 24 KiB at the end"]


def test_it_is_saved_and_searched(tmp_path):
    model, tokens = small_llama(), fxsum.Spec(("batch", 8), "long")
    report = fxsum.analyze(model, (7, 8), generate=500)
    report.save(tmp_path / "report.json")
    assert fxsum.load(tmp_path / "report.json").generation == report.generation
    sizes = fxsum.scaling(model, tokens, generate=500)
    assert sizes.largest("batch", memory=report.generation.peak_bytes) == 7


@pytest.mark.parametrize("options", [{}, {"mode": "train"}])
def test_a_model_that_cannot_generate(options):
    with pytest.raises(fxsum.FxsumError, match="generate=") as raised:
        fxsum.analyze(nn.Embedding(9, 4), (1, 4), generate=5, **options)
    assert raised.value.option == "generate"


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 50), st.integers(0, 50), st.integers(1, 100))
def test_sums_between_corners(first, length, window):
    corners = {first, min(max(window, first), first + length), first + length}
    total = sum(share * (3 * min(at, window) + at) for at, share in shares(sorted(corners)).items())
    assert total == sum(3 * min(at, window) + at for at in range(first, first + length + 1))
