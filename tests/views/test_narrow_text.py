"""What a tree gives up to fit a width, and what it never hides."""

import re

import pytest
import torch
from torch import nn

import fxsum
from tests.views.models import Block, Stack, zoo_report


def table_of(text):
    return [re.split(r"\s{2,}", line.lstrip("│├└─ ")) for line in text.splitlines()]


def test_type_goes_before_any_figure():
    heading, *rows = table_of(zoo_report("resnet50").tree(width=80))
    assert heading == ["Layer", "Output", "Params", "MACs", "Activations", "% MACs"]
    assert "1-5 ×5" in [row[0] for row in rows]


def test_types_lose_their_shared_prefix_and_then_whole_words():
    names = ["DeepseekV3Model", "DeepseekV3DecoderLayer", "DeepseekV3MLP", "MultiheadSelfAttention"]
    layers = [type(name, (nn.Linear,), {})(4 + at, 5 + at) for at, name in enumerate(names)]
    report = fxsum.analyze(nn.Sequential(*layers), (1, 4))

    def types(width):
        return [
            row[1]
            for row in table_of(report.tree(width=width, columns=["output", "params", "macs"]))[1:5]
        ]

    assert types(120) == names
    assert types(44) == ["…Model", "…DecoderLayer", "…MLP", "…SelfAttention"]


class Attention(nn.Module):
    def forward(self, x):
        scores = x @ x.mT / 8
        future = torch.ones(x.shape[-2], x.shape[-2], dtype=torch.bool).triu(1)
        return scores.masked_fill(future, -1e9).softmax(-1) @ x


@pytest.mark.parametrize("options", [{}, {"gpu": "a100"}])
def test_a_costly_function_has_its_own_row(options):
    report = fxsum.analyze(nn.Sequential(*(Attention() for _ in range(8))), (8, 2048, 8), **options)
    assert {"softmax", "masked_fill"} <= {row[0] for row in table_of(report.tree(depth=2))}
    assert {"softmax", "masked_fill"} <= {row[0] for row in table_of(report.tree())}


def test_a_slow_function_is_not_squeezed_in_among_many_layers():
    class Long(nn.Sequential):
        def forward(self, x, large):
            for at, layer in enumerate(self):
                x, large = layer(x), large.softmax(-1) if at == 9 else large
            return x, large

    model = Long(*(nn.Linear(size, size + 1) for size in range(100, 200)))
    tree = fxsum.analyze(model, (64, 100), (8192, 8192), gpu="a100").tree()
    assert "softmax" in [row[0] for row in table_of(tree)]


def test_a_shared_row_names_its_costliest_function():
    class Widened(nn.Linear):
        def forward(self, x):
            return super().forward(x), x.sin().cos().tan().abs().neg().repeat(1, 2)

    tree = fxsum.analyze(Widened(2, 100), (1, 2)).tree()
    assert table_of(tree)[2][:2] == ["repeat, …", "(6 functions)"]


def test_the_trainable_column_is_not_for_inference():
    model = Stack([Block()])
    model.embed.requires_grad_(False)
    inference = fxsum.analyze(model, (2, 4))
    assert "Trainable" not in inference.tree()
    assert "Trainable" in inference.tree(columns=["trainable_params"])
    assert "Trainable" in fxsum.analyze(model, (2, 4), mode="train").tree()
