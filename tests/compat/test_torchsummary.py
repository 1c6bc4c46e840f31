"""torchsummary and dnn-printer, which share their arguments and their faults."""

import re
from itertools import pairwise

import numpy as np
import pytest
import torch
import torchsummary
from DNN_printer import DNN_printer as original_printer
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fxsum import FxsumError
from fxsum.compat.dnn_printer import DNN_printer
from fxsum.compat.torchsummary import summary
from tests.compat import models as m
from tests.compat.models import SHAPES, Net, figure, params_of, printed

ORIGINALS = {summary: torchsummary.summary, DNN_printer: original_printer}
BANNER_LINES = {summary: 0, DNN_printer: 2}
each_tool = pytest.mark.parametrize("tool", ORIGINALS)


def both(tool, build, shapes, batch_size=16):
    theirs = printed(ORIGINALS[tool], build(), shapes, batch_size, "cpu")
    return printed(tool, build(), shapes, batch_size), theirs[BANNER_LINES[tool] :]


def rows(lines):
    return [line.split() for line in lines if re.match(r" *\w+-\d+ ", line)]


@each_tool
@pytest.mark.parametrize(
    "build",
    [
        m.lenet,
        m.cifar_resnet18,
        m.frozen,
        m.listed,
        m.deep,
        m.reused_activation,
        m.decoder,
        m.two_outputs,
        m.without_bias,
        m.long_names,
    ],
)
def test_the_text_is_the_originals(tool, build):
    ours, theirs = both(tool, build, SHAPES[build])
    assert ours == theirs


@each_tool
@pytest.mark.parametrize(
    "build", [m.reused_layer, m.reused_block, m.tied, m.bare_parameter, m.uncalled]
)
def test_only_the_parameter_totals_differ_where_the_original_miscounts(tool, build):
    ours, theirs = both(tool, build, SHAPES[build])
    changed = [a for a, b in zip(ours, theirs, strict=True) if a != b and "Estimated" not in a]
    total = params_of(build())
    assert changed == [f"Total params: {total:,}", f"Trainable params: {total:,}"]


@pytest.mark.parametrize(
    ("build", "counts"),
    [
        (m.recurrent, [3 * 16 * (8 + 16 + 2), 68]),
        (m.cell, [3 * 16 * (8 + 16 + 2)] * 3 + [68]),
        (m.attention, [4 * (8 * 8 + 8), 36]),
        (m.inner_parameter, [36, 8, 0]),
    ],
)
def test_weights_under_other_names_count_in_the_originals_rows(build, counts):
    ours, theirs = both(summary, build, SHAPES[build])
    assert [row[:-1] for row in rows(ours)] == [row[:-1] for row in rows(theirs)]
    assert [row[-1] for row in rows(ours)] == [f"{each:,}" for each in counts]
    assert figure(ours, "Total params") == f"{params_of(build()):,}"


@each_tool
def test_several_inputs_add_up(tool):
    ours, theirs = both(tool, m.two_inputs, SHAPES[m.two_inputs], 4096)
    assert rows(ours) == rows(theirs)
    assert figure(ours, "Input size") == f"{4096 * (300 + 20) * 4 / 2**20:.2f}"


@each_tool
def test_a_module_with_two_parents_has_one_row_for_each_call(tool):
    names = [row[0] for row in rows(printed(tool, m.shared_between_parents(), (8,)))]
    assert names == ["Linear-1", "ReLU-2", "Tanh-3", "Linear-4"]


@each_tool
def test_all_the_outputs_of_an_lstm_are_shown_and_added(tool):
    lines = printed(tool, nn.Sequential(nn.LSTM(8, 512, batch_first=True)), (100, 8))
    assert "[[-1, 100, 512], [[-1, 2, 512], [-1, 2, 512]]]" in "".join(lines)
    assert figure(lines, "Forward") == f"{2 * (100 + 2 + 2) * 512 * 4 / 2**20:.2f}"


@each_tool
def test_a_lone_layer_is_its_own_row(tool):
    assert [row[0] for row in rows(printed(tool, m.single(), (8,)))] == ["Linear-1"]


@each_tool
@pytest.mark.parametrize("training", [True, False])
def test_the_model_runs_in_the_mode_that_it_is_in(tool, training):
    def build():
        net = Net(
            lambda m, x: m.aux(x) if m.training else m.head(x), aux=nn.Tanh(), head=nn.Linear(8, 2)
        )
        return nn.Sequential(net, nn.LazyLinear(1)).train(training)

    ours, theirs = both(tool, build, (8,))
    assert rows(ours) == rows(theirs)
    assert rows(ours)[0][0] == ("Tanh-1" if training else "Linear-1")


@each_tool
def test_a_model_that_needs_targets_to_train_runs_in_eval_mode(tool):
    model = Net(lambda m, x, y=None: m.fc(x) - y if m.training else m.fc(x), fc=nn.Linear(8, 2))
    assert rows(printed(tool, model, (8,)))[0][0] == "Linear-1"


@each_tool
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_sizes_follow_the_dtype(tool, dtype):
    lines = printed(tool, nn.Sequential(nn.Linear(1024, 2048, False, dtype=dtype)), (1024,), 1024)
    sizes = [figure(lines, label) for label in ("Input", "Forward", "Params size", "Estimated")]
    assert sizes == [f"{each * dtype.itemsize:.2f}" for each in (1, 4, 2, 7)]


def test_an_input_called_mask_is_floating_as_in_the_original():
    class Masked(nn.Module):
        def forward(self, mask):
            return mask * 2

    assert figure(printed(summary, Masked(), (2**20,)), "Input size") == "4.00"


def test_the_default_batch_prints_as_in_torchsummary():
    ours, theirs = both(summary, m.lenet, (1, 28, 28), -1)
    assert ours == theirs


def test_dnn_printer_shows_no_negative_sizes():
    ours, theirs = both(DNN_printer, m.lenet, (1, 28, 28), -1)
    assert [each.split() for each in ours] == [re.sub(r"\] +-", "] ", a).split() for a in theirs]


def test_dnn_printers_known_answer():
    lines = printed(DNN_printer, m.cifar_resnet18(), (3, 32, 32), 64)
    table = [" ".join(row) for row in rows(lines)]
    assert len(table) == 41
    assert table[0] == "Conv2d-1 [64, 64, 32, 32] 16.0 MB 1,728 0.006591796875 MB"
    assert table[-1] == "Linear-41 [64, 10] 0.00244140625 MB 5,130 0.01956939697265625 MB"
    labels = ("Total params", "Input", "Forward", "Params size", "Estimated")
    expected = ["11,173,962", "0.75", "600.00", "42.63", "643.38"]
    assert [figure(lines, label) for label in labels] == expected


@each_tool
@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=2, max_size=5), st.integers(1, 5000))
def test_any_perceptron_prints_as_in_the_original(tool, widths, batch_size):
    def build():
        pairs = pairwise(widths)
        return nn.Sequential(*(nn.Sequential(nn.Linear(*pair), nn.ReLU()) for pair in pairs))

    ours, theirs = both(tool, build, (widths[0],), batch_size)
    assert ours == theirs


@each_tool
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (AssertionError, {"device": "gpu"}),
        (TypeError, {"input_size": 8}),
        (TypeError, {"input_size": None}),
        (TypeError, {"input_size": []}),
        (TypeError, {"input_size": ("8",)}),
        (TypeError, {"input_size": (8.0,)}),
        (TypeError, {"input_size": [(8,), (8,)]}),
        (TypeError, {"batch_size": None}),
        (RuntimeError, {"input_size": (-8,)}),
        (RuntimeError, {"input_size": (9,)}),
        (AttributeError, {"model": "resnet18"}),
    ],
)
def test_errors_are_of_the_originals_kind(tool, kind, arguments):
    good = {"model": nn.Sequential(m.single()), "input_size": (8,), "device": "cpu"}
    with pytest.raises(kind) as caught:
        tool(**good | arguments)
    assert isinstance(caught.value, FxsumError)
    with pytest.raises(kind):
        ORIGINALS[tool](**good | arguments)


def test_a_shape_in_a_list_may_be_an_array():
    model = nn.Sequential(nn.Linear(3, 4))
    assert printed(summary, model, [np.array([5, 3])]) == printed(summary, model, (5, 3))
