import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from fxsum import FxsumError
from fxsum.compat.model_summary import summary
from tests.compat import models as m
from tests.compat.models import Net, figure


def rows(text):
    return [" ".join(line.split()) for line in text.split("=" * 74)[1].strip().split("\n")]


def test_the_layout(capsys):
    text = summary(m.attention(), input_shape=(5, 8), batch_size=1024)
    assert capsys.readouterr().out == text + "\n"
    assert text.split("\n") == [
        "-" * 74,
        "Layer (type)                            Output Shape              Param #",
        "=" * 74,
        "MultiheadAttention-1                    [1024, 5, 8]                  288",
        "Linear-2                                [1024, 5, 4]                   36",
        "=" * 74,
        "Total params: 324",
        "Trainable params: 324",
        "Non-trainable params: 0",
        "-" * 74,
        "Input size (MB): 0.156250",  # 160 KiB
        "Forward/backward pass size (MB): 0.468750",  # 2 × (160 + 80) KiB
        "Params size (MB): 0.001236",
        "Estimated Total Size (MB): 0.626236",
        "-" * 74,
    ]


def test_shapes_and_data_give_the_same_text():
    model = m.two_inputs()
    text = summary(model, input_shape=[(300,), (20,)])
    assert text == summary(model, input_data_args=[torch.ones(7, 300), torch.ones(7, 20)])
    assert figure(text.split("\n"), "Input") == f"{320 * 4 / 2**20:.6f}"


def test_only_childless_modules_are_rows():
    assert rows(summary(m.reused_block(), torch.ones(3, 8))) == [
        "Linear-1 [-1, 8] 72",
        "ReLU-2 [-1, 8] 0",
        "Linear-3 [-1, 8] 72",
        "ReLU-4 [-1, 8] 0",
        "Linear-5 [-1, 2] 18",
    ]


def test_a_packed_sequence_shows_its_data():
    packed = pack_padded_sequence(torch.ones(5, 2, 8), [5, 3])
    assert rows(summary(nn.LSTM(8, 16), packed)) == ["LSTM-1 [-1, 16] 1,664"]


def test_more_arguments_go_on_to_forward():
    model = Net(lambda m, x, times, *, mode: x.repeat(1, times * mode))
    assert rows(summary(model, None, None, (8,), torch.FloatTensor, -1, 2, mode=3)) == [
        "Net-1 [-1, 48] 0"
    ]


@pytest.mark.parametrize("dtype", [torch.LongTensor, torch.long, [torch.long], torch.FloatTensor])
def test_an_embedding_gets_integers(dtype):
    text = summary(nn.Embedding(10, 4), input_shape=(2**17,), input_dtype=dtype)
    assert figure(text.split("\n"), "Input") == "1.000000"


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (TypeError, {}),
        (TypeError, {"input_shape": 8}),
        (TypeError, {"input_shape": (8,), "input_dtype": "real"}),
        (TypeError, {"input_data_args": 3}),
        (RuntimeError, {"input_shape": (-1, 8)}),
        (RuntimeError, {"input_data": torch.ones(2, 9)}),
    ],
)
def test_bad_arguments(kind, arguments):
    with pytest.raises(kind) as caught:
        summary(m.single(), **arguments)
    assert isinstance(caught.value, FxsumError)
