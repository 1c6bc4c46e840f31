"""Bad input and failures in `forward` are explained."""

import pickle

import pytest
import torch
from torch import nn

import fxsum
from fxsum import FxsumError, Spec, TraceError
from fxsum._utils import limits
from tests.reference import Fn

LAYER = nn.Linear(4, 2)
BAD_CALLS = {
    "Pass a torch.nn.Module": lambda: fxsum.analyze({"weight": 1}),
    "fxsum.build": lambda: fxsum.analyze("resnet50"),
    "is a class": lambda: fxsum.analyze(nn.Linear, (1, 4)),
    "dimension -1": lambda: fxsum.analyze(LAYER, (-1, 4)),
    "dimension 0": lambda: fxsum.summary(LAYER, (0, 4)),
    "dimension None": lambda: fxsum.analyze(LAYER, (None, 4)),
    "dimension 1.5": lambda: Spec((1.5, 4)),
    "not a shape": lambda: Spec(4),
    "not a dtype": lambda: Spec((1, 4), "flaot"),
    "fxsum.scaling": lambda: fxsum.analyze(LAYER, Spec(("batch", 4))),
    "kwargs={'mask'": lambda: fxsum.analyze(LAYER, (1, 4), mask=None),
    "Did you mean 'depth'": lambda: fxsum.summary(LAYER, (1, 4), dept=2),
    "kwargs={'x'": lambda: fxsum.trace(LAYER, (1, 4), x=1),
    '"eval", "train"': lambda: fxsum.analyze(LAYER, (1, 4), mode="test"),
    "floating": lambda: fxsum.analyze(LAYER, (1, 4), dtype=torch.int8),
    "torch.bfloat16 or": lambda: fxsum.analyze(LAYER, (1, 4), autocast=torch.float64),
    'mode="train"': lambda: fxsum.analyze(LAYER, (1, 4), optimizer="adam"),
    '"adamw"': lambda: fxsum.analyze(LAYER, (1, 4), mode="train", optimizer="lion"),
    "returned a list": lambda: fxsum.analyze(LAYER, (1, 4), mode="train", optimizer=list),
    "devices=8": lambda: fxsum.analyze(LAYER, (1, 4), mode="train", sharding="fsdp"),
    "1 or more": lambda: fxsum.analyze(LAYER, (1, 4), mode="train", devices=0),
    "returns none": lambda: fxsum.analyze(nn.Embedding(4, 2), Spec((1, 1), "long"), context=8),
    "takes no tokens": lambda: fxsum.analyze(nn.Conv2d(3, 3, 1), (1, 3, 4, 4), context=8),
    "needs an input": lambda: fxsum.analyze(LAYER, mode="train"),
    "one way": lambda: fxsum.analyze(LAYER, (1, 4), args=(1,)),
    "args=(x,)": lambda: fxsum.analyze(LAYER, args=torch.ones(4)),
    "not an operator": lambda: fxsum.register_cost(print),
}


@pytest.mark.parametrize("advice", BAD_CALLS)
def test_bad_input(advice):
    with pytest.raises(FxsumError) as caught:
        BAD_CALLS[advice]()
    assert advice in str(caught.value)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(4, 8), nn.ReLU(), nn.Linear(6, 2)

    def forward(self, x):
        x = self.act(self.fc1(x))
        return self.fc2(x)


def failure(*args, **options):
    with pytest.raises(TraceError) as caught:
        fxsum.analyze(*args, **options)
    return caught.value


def test_a_shape_bug_is_located(capfd):
    error = failure(nn.Sequential(Block()), (3, 4))
    assert str(error).startswith("0.fc2 (Linear) expects 6 features and got 3×8 float32")
    assert "from 0.act, at test_errors.py:" in str(error)
    assert "return self.fc2(x)" in str(error)
    assert error.module == "0.fc2"
    assert isinstance(error.__cause__, RuntimeError)
    assert (error.partial.macs, error.partial.exact) == (3 * 4 * 8, False)
    assert "fc1" in str(error.partial)
    assert capfd.readouterr() == ("", "")


def test_operands_that_do_not_broadcast():
    error = failure(lambda a, b: a + b, (2, 3), Spec((2, 4), torch.int32))
    assert "add(2×3 float32, 2×4 int32)" in str(error)
    assert "from the input a and the input b" in str(error)


def test_a_dtype_clash():
    assert "float64 and float32" in str(failure(LAYER, torch.ones(1, 4).double()))


def test_a_graph_module_prints_nothing(capfd):
    failure(torch.fx.symbolic_trace(lambda x: x.view(7)), (2, 3))
    assert capfd.readouterr() == ("", "")


def test_an_error_that_forward_catches_is_no_failure():
    def forward(x):
        try:
            return x.view(7)
        except RuntimeError:
            return x @ x

    assert fxsum.analyze(forward, (2, 2)).macs == 8


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        ((3, 8, 8), "batch dimension is missing: it runs with the shape (1, 3, 8, 8)"),
        ((2, 8, 8, 3), "channels go first, not last: it runs with the shape (2, 3, 8, 8)"),
        (torch.ones(8, 8, 3), "it runs with the shape (1, 3, 8, 8)"),
        ([1, 3, 8, 8], "A shape is a tuple"),
    ],
)
def test_hints_for_the_usual_slips(given, hint):
    assert hint in str(failure(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), given))


def test_a_missing_argument():
    assert "It takes (input1, input2)" in str(failure(nn.Bilinear(2, 2, 2), (1, 2)))


def test_a_loop_that_never_ends_on_drawn_values(monkeypatch):
    monkeypatch.setattr(limits, "DRAWN_READS", 50)

    def forward(self, x):
        while x.abs().sum() > 0:
            x = self.layer(x)

    error = failure(Fn(forward, layer=nn.Linear(4, 4)), (1, 4))
    assert "limit of 50 operations that read drawn values" in str(error)


def test_a_loop_that_never_ends_at_all(monkeypatch):
    monkeypatch.setattr(limits, "OPERATIONS", 1000)

    def forward(x):
        while True:
            x = x + 1

    assert "limit of 1,000 operations" in str(failure(forward, (1,)))


@pytest.mark.parametrize(
    ("model", "shapes", "dtypes"),
    [
        (nn.Embedding(9, 4), [(2, 3)], [torch.long]),
        (nn.EmbeddingBag(9, 4), [(2, 3)], [torch.long]),
        (nn.Linear(4, 2).half(), [(2, 4)], [torch.half]),
        (nn.NLLLoss(), [(2, 4), (2,)], [torch.float, torch.long]),
        (lambda x, i: x[i] + x.gather(0, i[:, None]), [(5, 4), (2,)], [torch.float, torch.long]),
        (lambda x, keep: x.masked_fill(~keep, 0), [(2,), (2,)], [torch.float, torch.bool]),
        (lambda x, mask: x * (1 - mask), [(2,), (2,)], None),
        (
            Fn(lambda m, a, b: m.e(a.T) + m.e(b), e=nn.Embedding(9, 4)),
            [(3, 2), (2, 3)],
            [torch.long, torch.long],
        ),
    ],
)
def test_a_shape_gets_the_dtype_that_the_model_needs(model, shapes, dtypes):
    report = fxsum.analyze(model, *shapes)
    assert dtypes in (None, [each.dtype for each in report.inputs])
    assert report.exact


def test_the_partial_report_says_where_it_ends():
    with pytest.raises(fxsum.TraceError) as caught:
        fxsum.analyze(nn.Sequential(nn.Linear(8, 5), nn.Linear(6, 2)), (2, 8))
    assert [(note.code, note.place) for note in caught.value.partial.notes] == [("partial", "1")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"devices": 0, "mode": "train"}, "a whole number of 1 or more"),
        ({"mode": "test"}, 'one of "eval", "train"'),
        ({"dtype": "float33"}, "a dtype"),
        ({"depth": -1}, "a whole number of 0 or more"),
        ({"sort": "size"}, ("params", "macs")),
    ],
)
def test_a_bad_option_is_in_the_errors_fields(options, expected):
    with pytest.raises(fxsum.FxsumError) as caught:
        fxsum.summary(nn.ReLU(), (1,), **options)
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert (error.option, error.got) == next(iter(options.items()))
        assert error.expected == expected or set(expected) < set(error.expected)


def test_a_failed_operation_is_in_the_errors_fields():
    error = failure(nn.Sequential(nn.Linear(3, 2)), (5, 4))
    assert (error.module, error.expected, error.got) == ("0", 3, (fxsum.Spec((5, 4), "float32"),))
    assert failure(nn.Conv2d(3, 2, 1), (1, 4, 2, 2)).expected == 3
