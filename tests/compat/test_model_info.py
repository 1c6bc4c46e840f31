import pytest
from torch import nn

from fxsum.compat.model_info import model_info
from tests.cases import CASES
from tests.compat.models import lenet, printed


def test_the_known_answer():
    assert printed(model_info, lenet()) == [
        "Total Parameters = 61,610",
        "Trainable Parameters = 61,610",
        "Non-trainable Parameters = 0",
        "=" * 50,
        "Model size: 0.235 MB",
    ]


def test_sizes_follow_the_dtype_and_include_buffers():
    model = nn.BatchNorm1d(2**18).half()
    model.bias.requires_grad_(False)
    assert model_info(model) == {
        "total_params": 2**19,
        "trainable_params": 2**18,
        "non_trainable_params": 2**18,
        "total_size_mb": 2 + 8 / 2**20,
        "param_size_mb": 1,
        "buffer_size_mb": 1 + 8 / 2**20,
    }


def test_a_tied_weight_counts_once():
    case = CASES["tied_embedding"]
    assert model_info(case.build()[0])["total_params"] == case.params


def test_a_lazy_layer_is_warned_of():
    with pytest.warns(UserWarning, match="not exact.*lazy"):
        assert model_info(nn.LazyLinear(4))["total_params"] == 0
