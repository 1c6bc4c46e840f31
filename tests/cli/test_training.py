"""`--train` on a transformers model, against live storage in a real step of its Trainer."""

import pytest
import torch

import fxsum
from fxsum.cli import main
from tests.memory.test_step import assert_parts_are_real
from tests.reference import LiveStorage, real_step_peak

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 4000,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}  # the CPU's saves more
FAMILIES = {
    "llama": {"num_key_value_heads": 2},
    "gpt2": NO_DROPOUT | {"bos_token_id": 0, "eos_token_id": 0},
    "qwen3_moe": {
        "num_key_value_heads": 2,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
}
TOKENS = 256


def reported(tmp_path, name, *flags):
    assert main([str(name), "--train", *map(str, flags), "-o", f"{tmp_path}/report.json"]) == 0
    return fxsum.load(tmp_path / "report.json")


def trainers_peak(model, ids, folder, checkpointing):
    """The most storage alive in the second of two steps."""
    tracker = LiveStorage(list(model.parameters()), list(model.buffers()))

    class Restart(transformers.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            tracker.peak = tracker.live

    options = transformers.TrainingArguments(
        folder, max_steps=2, per_device_train_batch_size=1, use_cpu=True, save_strategy="no",
        optim="adamw_torch_fused", gradient_checkpointing=checkpointing, disable_tqdm=True,
    )  # fmt: skip
    sample = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    trainer = transformers.Trainer(model, options, train_dataset=[sample] * 2, callbacks=[Restart])
    with tracker:
        trainer.train()
    return tracker.peak


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_thrifty", [False, True])
def test_the_peak_is_the_trainers(tmp_path, family, is_thrifty):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path)
    flags = ["--lora", 8, "--checkpointing"] * is_thrifty
    report = reported(tmp_path, tmp_path, "--seq", TOKENS, "--optimizer", "adamw", *flags)
    if is_thrifty:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    assert report.trainable_params == sum(weight.numel() for weight in trained)
    ids = torch.randint(4000, (TOKENS,))
    real = trainers_peak(model, ids, tmp_path, is_thrifty)
    assert report.training.peak_bytes == pytest.approx(real, rel=0.02)
    given = {"input_ids": ids[None], "labels": ids[None], "use_cache": False}
    optimizer = torch.optim.AdamW(trained, fused=True)
    tracker = real_step_peak(model, lambda model: model(**given).loss, optimizer, ids)
    assert_parts_are_real(report.training.peak, tracker)


@pytest.mark.parametrize(
    "name",
    [
        "BertForMaskedLM",
        "BertForPreTraining",
        "BertForQuestionAnswering",
        "BertForSequenceClassification",
        "CLIPModel",
        "GPT2LMHeadModel",
        "SegformerForSemanticSegmentation",
        "T5ForConditionalGeneration",
        "ViTForImageClassification",
    ],
)
def test_a_model_gets_its_labels(tmp_path, name):
    report = reported(tmp_path, f"transformers:{name}", "--batch", 2)
    assert report.training.loss == "the output loss"
    assert report.training.grad_bytes == report.param_bytes
