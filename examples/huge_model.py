"""Mixtral 8x7B from its config alone: a prompt, then one decoding step. Needs transformers."""

import torch
from transformers import MixtralConfig, MixtralForCausalLM

import fxsum

with fxsum.empty_weights():
    model = MixtralForCausalLM(MixtralConfig())

fxsum.summary(model, (1, 4096), dtype=torch.bfloat16)

step = fxsum.analyze(model, (1, 1), dtype=torch.bfloat16, context=4096)
print(f"\nThe next token takes {step.flops_per_token / 1e9:.1f} GFLOPs")
