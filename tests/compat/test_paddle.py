"""The expected tables are what PaddlePaddle 3.3.1 printed for the same layers."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fxsum import FxsumError, Spec
from fxsum.compat.paddle import summary
from tests.compat import models as m
from tests.compat.models import Net, figure, printed


def test_the_known_answer():
    assert printed(summary, m.lenet(), (1, 1, 28, 28)) == [
        "-" * 75,
        " Layer (type)       Input Shape          Output Shape         Param #    ",
        "=" * 75,
        "   Conv2d-1       [[1, 1, 28, 28]]      [1, 6, 28, 28]          60       ",
        "    ReLU-1        [[1, 6, 28, 28]]      [1, 6, 28, 28]           0       ",
        "  MaxPool2d-1     [[1, 6, 28, 28]]      [1, 6, 14, 14]           0       ",
        "   Conv2d-2       [[1, 6, 14, 14]]     [1, 16, 10, 10]         2,416     ",
        "    ReLU-2       [[1, 16, 10, 10]]     [1, 16, 10, 10]           0       ",
        "  MaxPool2d-2    [[1, 16, 10, 10]]      [1, 16, 5, 5]            0       ",
        "   Linear-1          [[1, 400]]            [1, 120]           48,120     ",
        "   Linear-2          [[1, 120]]            [1, 84]            10,164     ",
        "   Linear-3          [[1, 84]]             [1, 10]              850      ",
        "=" * 75,
        "Total params: 61,610",
        "Trainable params: 61,610",
        "Non-trainable params: 0",
        "-" * 75,
        "Input size (MB): 0.00",
        "Forward/backward pass size (MB): 0.11",
        "Params size (MB): 0.24",
        "Estimated Total Size (MB): 0.35",
        "-" * 75,
        "",
    ]


def test_it_returns_the_counts():
    counts = {"total_params": 61_610, "trainable_params": 61_610 - 60 - 2416}
    assert summary(m.frozen(), (1, 1, 28, 28)) == counts


def test_columns_grow_and_a_block_has_only_its_own_parameters():
    block = type("AVeryLongNameOfABlockIndeed", (Net,), {})(
        lambda m, x, y, z: m.rnn(m.fc(x)),
        fc=nn.Linear(8, 8),
        own=nn.Parameter(torch.ones(8)),
        rnn=nn.LSTM(8, 16, batch_first=True),
    )
    model = Net(lambda m, x, y: m.block(x, y, None), block=block)
    lines = printed(summary, model, [(2, 5, 8), (2, 100, 100)])
    assert lines[0] == "-" * 119
    assert lines[5] == (
        "AVeryLongNameOfABlockIndeed-1 [[2, 5, 8], [2, 100, 100], None] "
        "[[2, 5, 16], [[1, 2, 16], [1, 2, 16]]]        8       "
    )
    assert [figure(lines, each) for each in ("Total params", "Input size")] == ["1,744", "0.08"]


def test_each_call_of_a_reused_layer_is_a_row_and_its_weights_count_once():
    lines = printed(summary, m.reused_layer(), (1, 8))
    assert [line.split()[0] for line in lines[3:7]] == [f"Linear-{n}" for n in (1, 2, 3, 4)]
    assert figure(lines, "Total params") == "90"


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({"input_size": 8}, "[[8]]"),
        ({"input_size": [8]}, "[[8]]"),
        ({"input_size": (None, 8)}, "[[1, 8]]"),
        ({"input_size": (3, -1, 8)}, "[[3, 1, 8]]"),
        ({"input_size": [(2, 8)], "dtypes": ["float32"]}, "[[2, 8]]"),
        ({"input_size": ((2, 8),)}, "[[2, 8]]"),
        ({"input_size": Spec((2, 8))}, "[[2, 8]]"),
        ({"input_size": (Spec((2, 8)),)}, "[[2, 8]]"),
        ({"input_size": SimpleNamespace(shape=[None, 8])}, "[[1, 8]]"),
        ({"input_size": [SimpleNamespace(shape=(-1, 8), dtype="paddle.float32")]}, "[[1, 8]]"),
        ({"input_size": (2, 8), "input": torch.ones(3, 8)}, "[[3, 8]]"),
    ],
)
def test_each_way_to_give_an_input(arguments, shape):
    row = printed(summary, m.single(), **arguments)[3]
    assert row.split()[0] == "Linear-1"
    assert f" {shape} " in row


@pytest.mark.parametrize("pack", [list, lambda tensors: dict(enumerate(tensors))])
def test_a_list_or_a_dict_is_one_argument(pack):
    lines = printed(summary, Net(lambda m, x: x[0]), input=pack(torch.ones(2, 300, 800)))
    assert [figure(lines, label) for label in ("Input", "Forward")] == ["1.83", "1.83"]


def test_dtypes_set_the_inputs_size():
    model = Net(lambda m, x, y: x + y)
    assert figure(printed(summary, model, [2**20] * 2, ["int64", "float16"]), "Input") == "10.00"
    assert figure(printed(summary, model, [2**20] * 2, "float64"), "Input") == "16.00"


def test_it_runs_in_eval_mode():
    model = Net(lambda m, x: x[:1] if m.training else x)
    assert "[1, 8]" not in printed(summary, model, (2, 8))[3]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (ValueError, {}),
        (ValueError, {"input_size": ()}),
        (ValueError, {"input_size": (None, -1, 8)}),
        (ValueError, {"input_size": (0, 8)}),
        (ValueError, {"input_size": (-2, 8)}),
        (ValueError, {"input_size": (2, 9)}),
        (ValueError, {"input": 3}),
        (TypeError, {"input_size": 3.0}),
        (TypeError, {"input_size": (2.0, 8)}),
        (TypeError, {"input_size": [2, 8]}),
        (TypeError, {"input_size": (2, 8), "dtypes": "real"}),
        (AssertionError, {"input_size": [[2, 8]]}),
    ],
)
def test_errors_are_of_the_originals_kind(kind, arguments):
    with pytest.raises(kind) as caught:
        summary(m.single(), **arguments)
    assert isinstance(caught.value, FxsumError)
