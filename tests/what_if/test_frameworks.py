"""The conventions of a training loop, by formula and against the optimizers themselves."""

import pytest
import torch
from torch import nn

import fxsum
from tests.reference import real_step_peak, small_llama

IDS = fxsum.Spec((1, 8), torch.long)


def stack(width=256):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(4)))


def step(model, *inputs, **options):
    return fxsum.analyze(model, *inputs, mode="train", **options)


@pytest.mark.parametrize(
    "name, make",
    [
        ("adamw", lambda weights: torch.optim.AdamW(weights, foreach=True)),
        ("adam", lambda weights: torch.optim.Adam(weights, foreach=True)),
        ("adamw-fused", lambda weights: torch.optim.AdamW(weights, fused=True)),
        ("sgd-momentum", lambda weights: torch.optim.SGD(weights, momentum=0.9, foreach=True)),
    ],
)
def test_an_optimizers_name_is_its_class_on_cuda(name, make):
    model, x = stack(), torch.randn(1, 256)
    got = step(model, x, optimizer=name).training.peak_bytes
    real = real_step_peak(model, lambda net: net(x).sum(), make(model.parameters()), x)
    assert got == pytest.approx(real.high[0], rel=0.01)


@pytest.mark.parametrize("sharding", ["zero1", "zero2", "zero3"])
def test_zero_keeps_float32_weights_and_moments(sharding):
    report = step(stack(), (1, 256), dtype="bf16", optimizer="adamw", devices=8, sharding=sharding)
    assert report.training.optimizer_bytes == pytest.approx(12 * report.params / 8, rel=0.001)


@pytest.mark.parametrize("framework, size", [("torch", 2), ("transformers", 4)])
def test_trainer_keeps_float32_shards(framework, size):
    options = {"autocast": "bf16", "devices": 2, "sharding": "fsdp", "framework": framework}
    report = step(small_llama().bfloat16(), IDS, optimizer="adamw", **options)
    assert report.training.param_bytes == size * report.params // 2
    assert report.training.optimizer_bytes == pytest.approx(size * report.params, rel=0.01)


def test_trainer_keeps_whole_gradients_between_micro_batches():
    options = {"devices": 8, "sharding": "fsdp", "accumulation": 2}
    model = small_llama(num_hidden_layers=12)
    peak = step(model, IDS, framework="transformers", **options).training.peak
    assert peak.gradients > 0.9 * 4 * fxsum.analyze(model).params
    assert step(model, IDS, **options).training.peak.gradients < peak.gradients / 2


def test_gradients_are_sent_once_a_step():
    with fxsum.empty_weights():
        model = stack(4096)

    def seconds(**options):
        return step(model, (256, 4096), gpu="rtx4090", dtype="bf16", **options).estimate.seconds

    assert 0 < seconds(accumulation=16, devices=4) - seconds(accumulation=16) < seconds(devices=4)


def test_the_framework_and_build_give_the_same_labels():
    pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2}
    model, _, plain = fxsum.build("transformers:gpt2", config=sizes)
    labelled = fxsum.build("transformers:gpt2", config=sizes, train=True).kwargs
    assert labelled["labels"].shape == plain["input_ids"].shape
    by_framework = step(model, kwargs=plain, framework="transformers").training
    assert by_framework == step(model, kwargs=labelled, loss="loss").training


def test_a_verdict_says_that_it_has_no_optimizer():
    assert "with no optimizer" in str(step(stack(), (1, 256), gpu="t4"))
    assert "with no optimizer" not in str(step(stack(), (1, 256), gpu="t4", optimizer="sgd"))


def test_a_loss_module_is_shown_how_to_get_its_target():
    with pytest.raises(fxsum.FxsumError, match=r"lambda output: CrossEntropyLoss\(\)\(output, t"):
        step(stack(), (1, 256), loss=nn.CrossEntropyLoss())


def test_lora_leaves_a_frozen_reference_alone():
    policy, reference = small_llama(), small_llama().requires_grad_(False)

    def dpo(ids):
        return (policy(ids).logits - reference(ids).logits).mean()

    alone = step(policy, IDS, lora=4).trainable_params
    assert step(dpo, IDS, lora=4).trainable_params == alone
