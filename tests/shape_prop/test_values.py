"""A `forward` that reads values gets the true ones, or says that it did not."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxsum
from fxsum import Spec
from tests.reference import Fn

STEPS = {
    "add": lambda x: x + 1,
    "in place": lambda x: x.mul_(2),
    "transpose": lambda x: x.T,
    "slice": lambda x: x[::2],
    "flip": lambda x: x.flip(0),
    "write a row": lambda x: (x.__setitem__(0, 7), x)[1],
    "write through a view": lambda x: (x[:, -1:].add_(3), x)[1],
    "masked write": lambda x: (x.__setitem__(x > 4, 1), x)[1],
    "cat": lambda x: torch.cat([x, x], 1),
    "cumsum": lambda x: x.cumsum(0),
    "sort": lambda x: x.sort(-1, descending=True).values,
    "mask": lambda x: x[x.sum(1) >= x.sum(1).median()],
    "reshape": lambda x: x.reshape(x.shape[1], -1),
    "copy": lambda x: torch.empty_like(x).copy_(x),
    "cast": lambda x: x.double().div(2).ceil().long(),
    "unique": lambda x: x.unique()[None],
    "repeat": lambda x: x.repeat_interleave((x[:, 0] % 2) + 1, 0),
    "split": lambda x: x.tensor_split(torch.tensor([0]))[1],
    "chunk": lambda x: x.T.reshape(-1).chunk(2)[-1][None],
    "ones": lambda x: x + torch.ones_like(x) * int(x.max()),
}


@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=8), st.sampled_from(["eval", "train"]))
def test_values_are_a_real_runs(names, mode):
    seen = []

    def forward(x):
        for name in names * 2:
            x = STEPS[name](x)[:6, :6]
        seen.append(x.tolist())
        return x

    data = torch.arange(12).view(3, 4)
    assert fxsum.analyze(forward, data, mode=mode).exact
    assert data.equal(torch.arange(12).view(3, 4))
    forward(data)
    assert seen[0] == seen[1]


def _branching(condition):
    return Fn(lambda m, x: m.head(x) if condition(m, x) else x, head=nn.Linear(4, 4))


def test_real_weights_are_used_and_missing_ones_drawn():
    model = _branching(lambda m, x: m.head(x).sum() > 100)
    nn.init.constant_(model.head.weight, 50)
    report = fxsum.analyze(model, torch.ones(1, 4))
    assert (report.macs, report.exact) == (32, True)
    report = fxsum.analyze(model.to("meta"), torch.ones(1, 4))
    assert [(note.code, note.place) for note in report.notes] == [("drawn-value", "")]
    assert not report.exact


def test_fill():
    model = _branching(lambda m, x: (x == 3).all())
    assert fxsum.analyze(model, Spec((1, 4), fill=3)).macs == 16
    assert fxsum.analyze(model, Spec((1, 4), fill=0)).macs == 0
    assert not fxsum.analyze(model, (1, 4)).exact


def test_only_the_shape_of_a_tensor_without_values_is_needed():
    model = _branching(lambda m, x: torch.ones_like(x).sum() + x.new_zeros(2).type_as(x).sum() == 4)
    report = fxsum.analyze(model, (1, 4))
    assert (report.macs, report.exact) == (16, True)


def test_a_random_branch_is_not_exact():
    assert not fxsum.analyze(_branching(lambda m, x: torch.rand(()) < 0.5), (1, 4)).exact


def test_text_and_checks_steer_nothing(capsys):
    def forward(x):
        print(f"{x.mean():.2f}", x)
        assert (x < 0).all()
        if not (x < 0).all():
            raise ValueError
        torch._check_tensor_all(x < 0)
        return x + 1

    assert fxsum.analyze(forward, (2,)).exact
    assert "fake tensor 2 float32" in capsys.readouterr().out


def test_a_real_input_can_fail_a_check():
    def forward(x):
        assert (x < 0).all(), "must be negative"

    with pytest.raises(fxsum.TraceError, match="must be negative"):
        fxsum.analyze(forward, torch.ones(2))


def test_values_past_the_cap_are_drawn():
    huge = Spec((2**20, 2**20), fill=1)
    assert not fxsum.analyze(lambda x: x + 1 if x.sum() > 0 else x, huge).exact
    assert not fxsum.analyze(lambda x: x + x[0, 0].item(), huge).exact
    assert fxsum.analyze(lambda x: (x + 1).numpy(), huge).exact
    with pytest.raises(fxsum.TraceError, match="over the cap of 256 MiB"):
        fxsum.analyze(lambda x: x.tolist(), huge)


def test_a_small_mask_selects_from_a_huge_tensor():
    report = fxsum.analyze(lambda x, m: x[m], (3, 2**40), torch.tensor([True, False, True]))
    assert (report.outputs[0].shape, report.exact) == ((2, 2**40), True)


def test_an_index_past_a_table_is_noted():
    model = Fn(lambda m, x: m.table(torch.arange(x.shape[1])), table=nn.Embedding(8, 2))
    assert not fxsum.analyze(model, (1, 8)).notes
    assert [note.code for note in fxsum.analyze(model, (1, 9)).notes] == ["out-of-range"]


@pytest.mark.parametrize("draw", [random.random, numpy.random.rand])
def test_layers_dropped_by_pythons_random_numbers(draw):
    layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(8))
    dropping = Fn(lambda m, x: [each(x) for each in m.layers if draw() < 0.5], layers=layers)
    assert not fxsum.analyze(dropping, (1, 4)).exact
    assert fxsum.analyze(lambda x: x * draw(), (1, 4)).exact


def test_work_in_another_thread():
    def threaded(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.mm, x, x).result()

    report = fxsum.analyze(threaded, torch.ones(2, 2))
    assert not report.exact and "another thread" in report.notes[0].message
    with pytest.raises(fxsum.TraceError, match="another thread"):
        fxsum.analyze(threaded, (2, 2))


def test_an_operator_that_the_cpu_lacks_in_half_precision():
    nms = pytest.importorskip("torchvision").ops.nms
    boxes = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 4], [8, 8, 9, 9]])
    report = fxsum.analyze(nms, boxes, torch.rand(3), 0.5, dtype=torch.float16)
    assert report.outputs[0].shape == (2,)


def test_large_values_do_not_push_out_a_small_one(monkeypatch):
    monkeypatch.setattr("fxsum.shape_prop.values.replay._KEPT_BYTES", 2**22)
    runs = []

    @torch.library.custom_op("test_values::first", mutates_args=())
    def first(x: torch.Tensor) -> torch.Tensor:
        runs.append(len(x))
        return x[:1].clone()

    first.register_fake(lambda x: x.new_empty(1))

    def forward(x):
        small = first(x + 1)
        return [(small + (x * n).sum()).item() for n in range(6)]

    fxsum.analyze(forward, torch.ones(2**19))
    assert runs == [2**19]
