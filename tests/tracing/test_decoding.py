"""Caches, and the cost of a decoding step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsum
from fxsum import Spec
from tests.reference import Fn, real_run, small_llama


def _llama():
    pytest.importorskip("transformers")
    return small_llama(), torch.randint(500, (2, 128))


def test_a_decoding_step():
    model, ids = _llama()
    mask = Spec((2, 1), torch.long)
    report = fxsum.analyze(model, ids[:, :1], kwargs={"attention_mask": mask}, context=100)
    with torch.no_grad():
        cache = model.eval()(ids[:, :100]).past_key_values
    assert report.macs == real_run(model, ids[:, :1], past_key_values=cache)[0]
    assert report.cache_bytes == 3 * 2 * 2 * 101 * 32 * 4
    assert 100 / 101 <= report.peak.cache / report.cache_bytes < 1.4
    assert report.flops_per_token == report.flops // 2


def test_a_decoding_step_leaves_the_encoder_out():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 1}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=50, **sizes))
    inputs = {"input_ids": Spec((1, 7)), "decoder_input_ids": Spec((1, 1))}
    report = fxsum.analyze(model, kwargs=inputs, context=4)
    assert report.macs == 6 * 16 * 16 + 2 * 16 * (5 + 7) + 2 * 16 * 32 + 16 * 50
    assert report.flops_per_token == report.flops


class PlainDecoder(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.fused, self.embed, self.qkv = fused, nn.Embedding(9, 8), nn.Linear(8, 24)

    def forward(self, tokens, past=None):
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, -1)
        if past is not None:
            k, v = torch.cat([past[0], k], 1), torch.cat([past[1], v], 1)
        if self.fused:
            return F.scaled_dot_product_attention(q, k, v), (k, v)
        return (q @ k.mT).softmax(-1) @ v, (k, v)


@pytest.mark.parametrize("fused", [False, True])
def test_a_cache_with_no_name(fused):
    assert fxsum.analyze(PlainDecoder(fused), (1, 5)).cache_bytes == 2 * 5 * 8 * 4
    step = fxsum.analyze(PlainDecoder(fused), (1, 1), context=20)
    assert (step.cache_bytes, step.macs) == (2 * 21 * 8 * 4, 8 * 24 + 2 * 21 * 8)


def test_what_is_and_is_not_a_cache():
    assert fxsum.analyze(nn.LSTM(4, 8, 2), (5, 3, 4)).cache_bytes == 2 * 2 * 3 * 8 * 4
    assert fxsum.analyze(nn.MultiheadAttention(8, 2), *[(5, 1, 8)] * 3).cache_bytes == 0
    model, ids = _llama()
    options = {"use_cache": False, "output_hidden_states": True}
    assert fxsum.analyze(model, ids, kwargs=options).cache_bytes == 0


class Renamed(PlainDecoder):
    def forward(self, tokens, cache_position=None, return_cache=True, kvcache=None):
        out, cache = super().forward(tokens, kvcache)
        return out, cache, out.mean(), out * 2


class Stacked(PlainDecoder):
    def forward(self, tokens, past=None):
        out, cache = super().forward(tokens, past)
        return out, torch.stack(cache).clone()


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel, torch.compile])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [Renamed, Stacked])
def test_other_ways_to_pass_a_cache(kind, fused, wrap):
    step = fxsum.analyze(wrap(kind(fused)), (1, 1), context=20)
    assert (step.cache_bytes, step.macs) == (2 * 21 * 8 * 4, 8 * 24 + 2 * 21 * 8)


def test_a_recurrent_models_step():
    class Recurrent(nn.LSTM):
        def forward(self, x, hidden=None):
            return super().forward(x, hidden)

    step = fxsum.analyze(Recurrent(4, 8, batch_first=True), (1, 1, 4), context=20)
    assert (step.cache_bytes, step.macs) == (2 * 8 * 4, 4 * 8 * (4 + 8))


def test_a_cache_that_is_dropped_is_an_error():
    class Forgetful(PlainDecoder):
        def forward(self, tokens, past=None):
            return super().forward(tokens)

    with pytest.raises(fxsum.FxsumError, match="makes no use of it as past"):
        fxsum.analyze(Forgetful(True), (1, 1), context=20)


def test_a_returned_transform_is_no_cache():
    def aligned(m, points):
        transform = m.layer(points.mean(1)).view(-1, 3, 3)
        return points @ transform, transform

    assert fxsum.analyze(Fn(aligned, layer=nn.Linear(3, 9)), (2, 10, 3)).cache_bytes == 0


def test_a_state_space_models_step_does_not_grow():
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1)
    model, inputs = transformers.MambaForCausalLM(config), Spec((1, 2), torch.long)
    steps = [
        fxsum.analyze(model, inputs, kwargs={"attention_mask": inputs}, context=context)
        for context in (5, 50)
    ]
    assert len({(step.macs, step.cache_bytes) for step in steps}) == 1
    assert steps[0].cache_bytes == 2 * 16 * (config.state_size + config.conv_kernel) * 4
