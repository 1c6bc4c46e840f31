"""A report is right or says that it may not be, and raises no false alarm."""

import numpy
import pytest
import torch
from torch import nn

import fxsum
from fxsum import Spec
from tests.reference import Fn, real_grad_bytes


def without_loops(x, edges):
    edges = edges[:, edges[0] != edges[1]]
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])


def test_invented_indices_that_decide_a_shape():
    report = fxsum.analyze(without_loops, (1000, 256), Spec((2, 100_000), torch.long))
    assert not report.exact and "below=" in report.notes[0].message
    report = fxsum.analyze(without_loops, (1000, 256), Spec((2, 100_000), below=1000))
    assert report.peak_bytes == pytest.approx(100_000 * 256 * 4, rel=0.1)
    assert fxsum.analyze(without_loops, (1000, 256), Spec((2, 9), torch.long, fill=1)).exact


@pytest.mark.parametrize(
    ("function", "is_exact"),
    [
        (lambda x, n: x[: n.max()], False),
        (lambda x, n: x * x if n.sum() > 20 else x, False),
        (lambda x, n: print(n.max().item()) or x * 2, True),
        (lambda x, n: x * x if (n != 0).all() else x, True),
        (lambda x, mask: x[: mask.sum()], True),
        (lambda x, n: x[n], True),
    ],
    ids=["length", "threshold", "logged", "padding", "mask", "unread"],
)
def test_invented_values_matter_only_if_they_change_the_work(function, is_exact):
    assert fxsum.analyze(function, (200,), Spec((4,), torch.long)).exact == is_exact


@pytest.mark.parametrize(
    "bad", [{"below": 0}, {"below": 3, "fill": 1}, {"below": 3, "dtype": "half"}]
)
def test_below_takes_a_count_and_integers(bad):
    with pytest.raises(fxsum.FxsumError, match="below="):
        Spec((2,), **bad)


def test_a_dtype_that_is_checked_in_python():
    def step(self, x, edges):
        if edges.is_floating_point():
            raise ValueError("edges must hold indices")
        return self.layer(x)[edges[0]]

    report = fxsum.analyze(Fn(step, layer=nn.Linear(4, 4)), (5, 4), (2, 9))
    assert [spec.dtype for spec in report.inputs] == [torch.float32, torch.long]


@pytest.mark.parametrize("back", [torch.from_numpy, torch.tensor, torch.as_tensor])
def test_work_in_numpy(back):
    bank = numpy.ones((64, 32), "float32")
    report = fxsum.analyze(lambda x: back(x.numpy() @ bank) + 1, torch.randn(8, 64))
    assert not report.exact and "NumPy" in report.notes[0].message
    assert fxsum.analyze(lambda x: (x @ back(bank)).numpy(), torch.randn(8, 64)).exact


def test_a_real_padding_mask_is_exact():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    mask = torch.arange(8) >= torch.tensor([[4], [8]])
    report = fxsum.analyze(model, (2, 8, 16), kwargs={"src_key_padding_mask": mask})
    assert (report.macs, report.exact) == (2 * 16 * (4 * 16 * 16 + 2 * 16 * 32 + 2 * 8 * 16), True)


def with_jitter(matrix):
    for _ in range(3):
        factor, info = torch.linalg.cholesky_ex(matrix)
        if not info.any():
            return factor
        matrix = matrix + torch.eye(5)
    raise AssertionError


@pytest.mark.parametrize("factorise", [torch.linalg.cholesky, torch.linalg.inv, with_jitter])
def test_a_factorisation_without_values_succeeds(factorise):
    report = fxsum.analyze(lambda matrix: factorise(matrix), (5, 5))
    assert report.exact and report.flops <= 2 * 5**3


def test_a_factorisation_of_real_values_can_fail():
    with pytest.raises(fxsum.TraceError, match="positive-definite"):
        fxsum.analyze(lambda matrix: torch.linalg.cholesky(matrix), -torch.eye(5))


def test_only_a_layer_that_would_work_is_noted_as_uncalled():
    model = Fn(lambda self, x: x + 1, skip=nn.Identity(), drop=nn.Dropout2d(), act=nn.ReLU())
    assert [note.place for note in fxsum.analyze(model, (1,)).notes] == ["act"]


def test_flops_per_token_leave_out_a_tower_that_sees_none():
    model = Fn(
        lambda self, image, ids: (self.image(image), self.text(self.table(ids))),
        image=nn.Linear(1000, 1000, False),
        table=nn.Embedding(9, 16),
        text=nn.Linear(16, 16, False),
    )
    assert fxsum.analyze(model, (1, 1000), Spec((1, 10), torch.long)).flops_per_token == 2 * 16 * 16


def with_a_late_head(self, x):
    x = self.conv(x).flatten(1)
    if not hasattr(self, "head"):
        self.head = nn.Linear(x.shape[1], 100)
        self.scale = nn.Parameter(torch.ones(x.shape[1]))
    return self.head(x * self.scale)


def test_what_forward_builds_is_counted():
    model = Fn(with_a_late_head, conv=nn.Conv1d(1, 8, 3))
    report = fxsum.analyze(model, (2, 1, 130), mode="train", optimizer="adam")
    assert not hasattr(model, "head")
    model(torch.randn(2, 1, 130)).sum().backward()
    assert report.params == sum(parameter.numel() for parameter in model.parameters())
    assert report.training.grad_bytes == real_grad_bytes(model.parameters())
    built = fxsum.analyze(model, (2, 1, 130), mode="train", optimizer="adam")
    assert (report.training, report.modules["head"]) == (built.training, built.modules["head"])
