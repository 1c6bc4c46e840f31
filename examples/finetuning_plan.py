"""Which ways of fine-tuning Llama 2 7B fit one card, and how fast are they? Needs transformers."""

import torch

import fxsum

model, _, _ = fxsum.build("transformers:llama")
tokens = fxsum.Spec((1, 2048), torch.long)
inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
step = {"mode": "train", "optimizer": "adamw", "dtype": "bf16", "gpu": "rtx4090"}
ways = {
    "every weight": {},
    "LoRA": {"lora": 16},
    "LoRA, checkpointed": {"lora": 16, "checkpointing": True},
    "QLoRA, checkpointed": {"lora": 16, "checkpointing": True, "quantize": "nf4"},
}
for name, options in ways.items():
    estimate = fxsum.analyze(model, kwargs=inputs, **step, **options).estimate
    verdict = f"fits, about {estimate.seconds:.1f} s a step" if estimate.fits else "does not fit"
    print(f"{name:<20}{estimate.memory_bytes / 2**30:5.1f} GiB, {verdict}")
