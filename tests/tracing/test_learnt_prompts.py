"""A generation of peft's prompt learners, against their own `generate`."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxsum
from tests.reference import Products, small_llama

peft = pytest.importorskip("peft")


@pytest.mark.parametrize(
    "kind", ["PromptTuningConfig", "PrefixTuningConfig", "PromptEncoderConfig"]
)
def test_the_prompt_is_added_once(kind):
    config = getattr(peft, kind)(num_virtual_tokens=5, task_type="CAUSAL_LM")
    model, ids = peft.get_peft_model(small_llama(), config).eval(), torch.full((2, 9), 7)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    report = fxsum.analyze(model, kwargs=inputs, generate=6)
    with sdpa_kernel(SDPBackend.MATH), Products() as real:
        done = model.generate(
            **inputs, max_new_tokens=6, min_new_tokens=6, return_dict_in_generate=True
        )
    cache = sum(layer.keys.nbytes + layer.values.nbytes for layer in done.past_key_values.layers)
    assert (report.macs + report.generation.macs, report.generation.cache_bytes) == (
        real.macs,
        cache,
    )
