"""How many requests to Llama 2 7B can one card serve, and how fast? Needs transformers."""

import torch

import fxsum

PROMPT, NEW_TOKENS, GPU = 1024, 256, "l40s"

model, _, _ = fxsum.build("transformers:llama")
for quantize in None, "int4":
    options = {"dtype": "bf16", "quantize": quantize, "generate": NEW_TOKENS}
    sizes = fxsum.scaling(model, fxsum.Spec(("batch", PROMPT), torch.long), **options)
    batch = sizes.largest("batch", memory=GPU)
    estimate = fxsum.analyze(model, (batch, PROMPT), **options, gpu=GPU).estimate
    rate = batch * NEW_TOKENS / estimate.compiled_seconds
    print(f"{quantize or 'bf16'}: {batch} requests at once, about {rate:,.0f} new tokens a second")
