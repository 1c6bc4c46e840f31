"""How many H100s does it take to train a Llama of 70 billion parameters? Needs transformers."""

import torch

import fxsum

SIZES = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
model, _, _ = fxsum.build("transformers:llama", config=SIZES)
tokens = fxsum.Spec((1, 8192), torch.long)
inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
step = {"mode": "train", "optimizer": "adamw", "autocast": "bf16", "checkpointing": True}
for devices in 16, 32, 64:
    report = fxsum.analyze(
        model, kwargs=inputs, **step, devices=devices, sharding="fsdp", gpu="h100"
    )
    estimate = report.estimate
    verdict = f"fits, about {estimate.seconds:.1f} s a step" if estimate.fits else "does not fit"
    print(f"{devices} devices: {estimate.memory_bytes / 2**30:5.1f} GiB each, {verdict}")
