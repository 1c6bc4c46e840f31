"""Holds what `compiled=True` saves to torch's own partitioner, run on the CPU at small sizes.

Usage: python -m benchmarks.compiled [NAME ...]. Compiling takes a few minutes, once.
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import timm
import torch
import transformers

import fxsum

CACHE = Path(tempfile.gettempdir(), f"fxsum-partitioner-{torch.__version__}.json")
TEXT = {
    "vocab_size": 256, "hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0,
}  # fmt: skip


def language(kind, head="AutoModelForCausalLM", dtype=torch.bfloat16, **changes):
    sizes = {name: size for name, size in (TEXT | changes).items() if size is not None}
    model = getattr(transformers, head).from_config(
        transformers.AutoConfig.for_model(kind, **sizes)
    )
    ids = torch.ones(2, 64, dtype=torch.long)
    cache = {} if "Masked" in head else {"use_cache": False}
    return model.to(dtype), {"input_ids": ids, "labels": ids, **cache}


def vision(kind, **sizes):
    make = partial(getattr(timm.models, kind), num_classes=10) if sizes else timm.create_model
    return make(**sizes or {"model_name": kind}), {"x": torch.ones(4, 3, 64, 64)}


# The CPU has no fused attention with dropout, so that is off or attention is written out.
MODELS = {
    "llama": partial(language, "llama"),
    "llama-float32": partial(language, "llama", dtype=torch.float32, attn_implementation="eager"),
    "gpt2": partial(language, "gpt2", attn_pdrop=0.0),
    "gpt2-eager": partial(language, "gpt2", dtype=torch.float32, attn_implementation="eager"),
    "bert": partial(language, "bert", "AutoModelForMaskedLM", attention_probs_dropout_prob=0.0),
    "gemma2": partial(language, "gemma2", attn_implementation="eager"),
    "qwen3-moe": partial(
        language, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
    ),
    "vit": partial(
        vision, "VisionTransformer", img_size=64, patch_size=8, embed_dim=64, depth=2, num_heads=2
    ),
    "resnet": partial(vision, "ResNet", block=timm.models.resnet.Bottleneck, layers=(1, 1, 1, 1)),
    "convnext": partial(vision, "ConvNeXt", depths=(1, 1, 2, 1), dims=(16, 32, 64, 128)),
    "t5": partial(
        language, "t5", "AutoModelForSeq2SeqLM", d_ff=256, d_kv=32, head_dim=None,
        decoder_start_token_id=0, num_decoder_layers=1, attn_implementation="eager",
    ),
    "phi": partial(language, "phi"),
    "swin": partial(
        vision, "SwinTransformer", img_size=64, embed_dim=16, depths=(2, 1), num_heads=(2, 4),
        window_size=4,
    ),
    "mixer": partial(vision, "MlpMixer", img_size=64, patch_size=8, num_blocks=2, embed_dim=64),
    "efficientnet": partial(vision, "test_efficientnet"),
    "densenet": partial(vision, "DenseNet", growth_rate=8, block_config=(3, 2)),
}  # fmt: skip


def partitioned_bytes(model, *args, **kwargs) -> int:
    """Return what autograd keeps of a compiled call, weights aside."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    torch.compiler.reset()
    compiled = torch.compile(model.train(), backend="aot_eager_decomp_partition")
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        _outputs = compiled(*args, **kwargs)
    for weight in (*model.parameters(), *model.buffers()):
        saved.pop(weight.untyped_storage().data_ptr(), None)
    return sum(saved.values())


def main() -> None:
    known = json.loads(CACHE.read_text()) if CACHE.exists() else {}
    print(f"{'':<16}{'partitioner':>12}{'compiled':>12}   error   eager's")
    for name in sys.argv[1:] or MODELS:
        model, inputs = MODELS[name]()
        if name not in known:
            known[name] = partitioned_bytes(model, **inputs)
            CACHE.write_text(json.dumps(known))
        eager, compiled = (
            fxsum.analyze(model, kwargs=inputs, mode="train", compiled=on).training.saved_bytes
            for on in (False, True)
        )
        errors = "".join(f"{found / known[name] - 1:+9.1%}" for found in (compiled, eager))
        print(f"{name:<16}{known[name]:12,}{compiled:12,}{errors}", flush=True)


if __name__ == "__main__":
    main()
