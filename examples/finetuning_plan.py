"""Which ways of fine-tuning Llama 2 7B fit a GPU of 80 GiB? Needs transformers and peft."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

import fxsum

TOKENS = fxsum.Spec(("batch", 2048), torch.long)
# A tenth of the card is left for the CUDA context, workspaces and fragmentation.
MEMORY = "72GiB"


def plan(name, model, **options):
    inputs = {"input_ids": TOKENS, "labels": TOKENS, "use_cache": False}
    sizes = fxsum.scaling(model, kwargs=inputs, mode="train", optimizer="adamw", **options)
    print(f"{name:<36} largest batch: {sizes.largest('batch', memory=MEMORY)}")


with fxsum.empty_weights():
    model = LlamaForCausalLM(LlamaConfig())

plan("float32 with autocast", model, autocast=torch.bfloat16)
plan("the same, FSDP over 8 devices", model, autocast=torch.bfloat16, devices=8, sharding="fsdp")

with fxsum.empty_weights():
    model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))

plan("LoRA in bfloat16", model, dtype=torch.bfloat16)
model.activation_checkpointing_enable()
plan("the same, with checkpointing", model, dtype=torch.bfloat16)
