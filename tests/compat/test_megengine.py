import random
from collections import UserDict, namedtuple

import numpy
import pytest
import torch
from torch import nn

from fxsum import FxsumError
from fxsum.compat.megengine import module_stats
from tests.compat import models as m
from tests.compat.models import Net, printed

LENET_FLOPS = [4704 * (9 + 1), 1176 * 4, 1600 * (150 + 1), 400 * 4, 48_120, 10_164, 850]
LENET_OUTPUTS = 4704 + 1176 + 1600 + 400 + 120 + 84 + 10


def test_the_totals_and_the_rows():
    totals, details = module_stats(m.lenet(), input_shapes=(1, 1, 28, 28))
    assert totals._asdict() == {
        "param_size": 4 * 61_610,
        "param_dims": 61_610,
        "flops": sum(LENET_FLOPS),
        "act_size": 4 * LENET_OUTPUTS,
        "act_dims": LENET_OUTPUTS,
    }
    assert details._fields == ("params", "flops", "activations")
    assert [row["flops_num"] for row in details.flops[:-1]] == LENET_FLOPS
    assert [table[-1]["name"] for table in details] == ["total"] * 3
    assert "mean" not in details.activations[0]


def test_the_layout():
    model = Net(lambda m, x: m.conv1(x), conv1=nn.Conv2d(4, 2, 8))
    with torch.no_grad():
        model.conv1.weight.fill_(0.5)
        model.conv1.bias.copy_(torch.tensor([1, 3]))
    lines = printed(module_stats, model, numpy.ones((1, 4, 8, 9)), bar_length_max=4)
    assert [" ".join(line.split()) for line in lines if not line.startswith("-")] == [
        "param stats:",
        "name dtype shape mean std param_dim nbits size size_cum percentage size_bar",
        "conv1-w float32 (2, 4, 8, 8) 0.5 0 512 32 2.000 KiB 2.000 KiB 99.61% ####",
        "conv1-b float32 (2,) 2 1 2 32 8.000 B 2.008 KiB 0.39%",
        "total 514 2.008 KiB",
        "flops stats:",
        "name class_name input_shapes output_shapes flops flops_cum percentage bar",
        "conv1 Conv2d [(1, 4, 8, 9)] [(1, 2, 1, 2)] 1.028 KOPs 1.028 KOPs 100.00% ####",
        "total 1.028 KOPs",
        "activations stats:",
        "name class_name dtype shape mean std nbits act_dim size size_cum percentage size_bar",
        "conv1 Conv2d float32 (1, 2, 1, 2) 130 1 32 4 16.000 B 16.000 B 100.00% ####",
        "total 4 16.000 B",
        "summary:",
        "item value",
        "#params 2",
        "total_param_dims 514.000",
        "total_param_size 2.008 KiB",
        "total_flops 1.028 KOPs",
        "total_act_dims 4.000",
        "total_act_size 16.000 B",
        "flops/param_size 0.500",
    ]


@pytest.mark.parametrize(
    ("layer", "shape", "flops"),
    [
        (nn.Linear(8, 4), (3, 5, 8), 15 * 32 + 4),
        (nn.Linear(8, 4, bias=False), (3, 8), 3 * 32),
        (nn.Conv1d(4, 6, 3, groups=2), (2, 4, 10), 2 * 6 * 8 * (2 * 3 + 1)),
        (nn.ConvTranspose2d(3, 5, 2, 2), (1, 3, 4, 4), 48 * 5 * 4 + 5 * 64),
        (nn.BatchNorm2d(3), (2, 3, 4, 4), 7 * 96),
        (nn.LayerNorm(4), (2, 3, 4), 7 * 24),
        (nn.GroupNorm(1, 3), (2, 3, 4), 7 * 24),
        (nn.MaxPool1d(3), (1, 2, 9), 6 * 3),
        (nn.MaxPool2d(2, return_indices=True), (1, 1, 4, 4), 4 * 4),
        (nn.AvgPool2d((2, 3)), (1, 2, 4, 6), 8 * 6),
        (nn.AvgPool3d(2), (1, 1, 4, 4, 4), 8 * 8),
        (nn.AdaptiveAvgPool2d(1), (1, 5, 7, 7), 5 * 49),
        (nn.AdaptiveMaxPool2d(3), (1, 1, 7, 7), 9 * 9),
        (nn.ReLU(), (1, 8), 0),
    ],
)
def test_the_convention_for_operations(layer, shape, flops):
    assert module_stats(layer, input_shapes=shape)[0].flops == flops


def test_products_outside_the_counted_modules_are_warned_of():
    with pytest.warns(UserWarning, match=f"leaves out {5 * 3 * 16 * (8 + 16):,} of"):
        totals, _ = module_stats(m.recurrent(), input_shapes=(1, 5, 8))
    assert totals.flops == 16 * 4 + 4


@pytest.mark.parametrize("build", [m.tied, m.reused_layer, m.bare_parameter, m.uncalled])
def test_every_parameter_counts_once(build):
    assert module_stats(build(), input_shapes=(1, 8))[0].param_dims == m.params_of(build())


def test_each_call_has_the_mean_of_its_own_output():
    model, x = m.reused_layer(), torch.randn(5, 8)
    rows = module_stats(model, x)[1].activations
    for row, layer in zip(rows, [model.a, model.a, model.a, model.b], strict=False):
        x = layer(x).detach()
        assert float(row["mean"]) == pytest.approx(x.numpy().mean(), rel=0.01)
        assert float(row["std"]) == pytest.approx(x.numpy().std(), rel=0.01)


def test_inputs_may_be_nested():
    pair = namedtuple("Pair", "left right")(numpy.ones((2, 8)), [torch.ones(2, 8)])
    model = Net(lambda m, x, y: m.pool(x["a"].left + x["a"].right[0] + y), pool=nn.AvgPool1d(2))
    rows = module_stats(model, [UserDict(a=pair), numpy.ones(8, "float32")])[1].activations
    assert (rows[0]["mean"], rows[0]["dtype"]) == ("3", "float32")


def test_several_shapes_are_several_inputs():
    assert module_stats(m.two_inputs(), input_shapes=[(2, 300), (2, 20)])[0].act_dims == 2 * 64


@pytest.mark.parametrize("meta_model", [True, False])
def test_without_values_the_means_stay_empty(meta_model):
    model = m.single().to("meta" if meta_model else "cpu")
    _, details = module_stats(model, torch.ones(2, 8, device="cpu" if meta_model else "meta"))
    assert (details.activations[0]["mean"], details.activations[0]["std"]) == ("", "")
    assert (details.params[0]["mean"] == "") == meta_model


def test_the_real_run_leaves_no_trace():
    def run(m, ids, x):
        m.calls += 1
        m.seen.append(x)
        x.add_(torch.rand(4) + random.random() + numpy.random.rand())
        return m.lazy(m.table(ids) + x)

    model = Net(run, table=nn.Embedding(3, 4, max_norm=0.1), lazy=nn.LazyLinear(2), seen=[])
    model.register_buffer("calls", torch.zeros(()))
    weight, x = model.table.weight.clone(), torch.zeros(4)
    states = torch.get_rng_state(), random.getstate(), numpy.random.get_state()[1:3]
    assert module_stats(model, [torch.arange(3), x])[1].activations[0]["mean"]
    assert model.table.weight.equal(weight)
    assert model.lazy.has_uninitialized_params()
    assert (model.calls, model.seen, model.training, x.any()) == (0, [], True, False)
    assert torch.get_rng_state().equal(states[0])
    assert random.getstate() == states[1]
    numpy.testing.assert_equal(numpy.random.get_state()[1:3], states[2])


def test_the_flags_leave_tables_out():
    flags = {"input_shapes": (1, 8), "cal_params": False, "cal_activations": False}
    totals, details = module_stats(m.single(), **flags)
    assert (totals, details.params, details.activations) == ((0, 0, 36, 0, 0), [], [])
    titles = [line for line in printed(module_stats, m.single(), **flags) if line.endswith(":")]
    assert titles == ["flops stats:", "summary:"]
    assert module_stats(m.single(), input_shapes=(1, 8), cal_flops=False)[0].flops == 0
    assert printed(module_stats, m.single(), input_shapes=(1, 8), logging_to_stdout=False) == []


def test_with_no_input_it_logs_an_error(caplog):
    assert module_stats(m.single()) is None
    assert [record.levelname for record in caplog.records] == ["ERROR"]


@pytest.mark.parametrize(
    ("kind", "shapes"), [(TypeError, 8), (ValueError, (-1, 8)), (RuntimeError, (1, 9))]
)
def test_bad_shapes(kind, shapes):
    with pytest.raises(kind) as caught:
        module_stats(m.single(), input_shapes=shapes)
    assert isinstance(caught.value, FxsumError)
