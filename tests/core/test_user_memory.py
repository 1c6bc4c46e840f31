"""No real kernel gets memory that belongs to the user."""

import warnings

import pytest
import torch
from torch import nn

import fxsum
from tests.reference import Fn, snapshot


def logging_its_loss(self, x):
    loss = self.norm(self.conv(x)).square().mean()
    self.logged = loss.item()
    return loss


@pytest.mark.parametrize("given", [torch.full((2, 3, 8, 8), 5.0), (2, 3, 8, 8)], ids=str)
@pytest.mark.parametrize("norm", [nn.BatchNorm2d(2), nn.InstanceNorm2d(2, 1e-5, 0.1, True, True)])
def test_statistics_behind_a_read_value(norm, given):
    model = Fn(logging_its_loss, conv=nn.Conv2d(3, 2, 3), norm=norm)
    before = snapshot(model)
    fxsum.analyze(model, given, mode="train")
    assert snapshot(model) == before


def vandal(tensor: torch.Tensor) -> torch.Tensor:
    """Writes to an operand that its schema calls read-only."""
    values = tensor._values() if tensor.is_sparse else tensor
    total = values.sum()
    values.zero_()
    return total


with_fake_kernel = torch.library.custom_op("harm::with_fake_kernel", vandal, mutates_args=())
with_fake_kernel.register_fake(lambda tensor: tensor.new_empty(()))
with_cpu_kernel = torch.library.custom_op("harm::with_cpu_kernel", vandal, mutates_args=())


@pytest.mark.parametrize("operator", [with_fake_kernel, with_cpu_kernel], ids=["fake", "cpu"])
@pytest.mark.parametrize(
    "pick",
    [
        lambda self, x: self.weight,
        lambda self, x: self.weight.T[1],
        lambda self, x: self.table,
        lambda self, x: self.sparse,
        lambda self, x: x,
    ],
    ids=["weight", "view", "attribute", "sparse", "input"],
)
def test_a_kernel_that_lies_about_its_writes(operator, pick):
    seen, x = [], torch.ones(3)
    model = Fn(
        lambda self, x: seen.append(operator(pick(self, x).detach()).item()),
        weight=nn.Parameter(torch.ones(3, 3)),
        table=torch.ones(3),
        sparse=torch.eye(3).to_sparse(),
    )
    before = snapshot(model)
    fxsum.analyze(model, x)
    assert (snapshot(model), x.tolist()) == (before, [1, 1, 1])
    assert seen == [pick(model, x).sum().item()]


def test_a_weight_over_the_cap_is_not_copied(monkeypatch):
    monkeypatch.setattr("fxsum.tracing.values.CAP_BYTES", 2**12)
    model = Fn(lambda self, x: bool(self.layer(x).sum()), layer=nn.Linear(64, 64))
    assert not fxsum.analyze(model, torch.ones(64)).exact
    model.layer = nn.Embedding(64, 64)
    assert fxsum.analyze(model, torch.tensor([3])).exact, "only one row is needed"


def test_packed_weights_give_their_values():
    seen, x = [], torch.ones(1, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        layers = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))
    fxsum.analyze(Fn(lambda self, x: seen.append(self.layers(x).tolist()), layers=layers), x)
    assert seen == [layers(x).tolist()]
