"""Selective checkpointing, by formula."""

import pytest
import torch
from torch import nn

import fxsum
from fxsum.cli.parsing import parsed
from tests.reference import small_llama


def step(model, *inputs, checkpointing="selective"):
    return fxsum.analyze(model, *inputs, mode="train", checkpointing=checkpointing).training


@pytest.mark.parametrize("is_switched_on", [False, True])
def test_a_llama_keeps_attention_and_every_second_product(is_switched_on):
    model, ids = small_llama().bfloat16(), fxsum.Spec((2, 64), torch.long)
    sizes = model.config
    if is_switched_on:
        model.gradient_checkpointing_enable()
    width, kv_width = sizes.hidden_size, sizes.num_key_value_heads * sizes.head_dim
    # Of q, k, v, o, gate, up and down, the odd ones. Attention also has its float32 log sums.
    products = width + kv_width + sizes.intermediate_size + width
    token_bytes = 2 * (products + width) + 4 * sizes.num_attention_heads
    more = step(model, ids).saved_bytes - step(model, ids, checkpointing=True).saved_bytes
    assert more == 2 * 64 * sizes.num_hidden_layers * token_bytes


def test_a_models_own_switch_gives_way():
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(32, 8, embed_dim=32, depth=2, num_heads=2)
    expected = step(model, (2, 3, 32, 32))
    model.set_grad_checkpointing()
    assert step(model, (2, 3, 32, 32)) == expected
    assert model.grad_checkpointing


def test_a_kept_result_may_be_changed_in_place():
    blocks = (nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True)) for _ in range(3))
    model = nn.Sequential(*blocks)
    plain = step(model, (2, 4, 8, 8), checkpointing=False)
    assert step(model, (2, 4, 8, 8)).backward_macs == plain.backward_macs


@pytest.mark.parametrize(
    "line, value",
    [
        ("--checkpointing net.py", True),
        ("net.py --checkpointing", True),
        ("--checkpointing selective net.py", "selective"),
        ("net.py --checkpointing=selective", "selective"),
    ],
)
def test_the_flag(line, value):
    given = parsed(line.split())
    assert (given.names, given.checkpointing) == (["net.py"], value)
