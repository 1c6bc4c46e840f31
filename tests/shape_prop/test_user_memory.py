"""No real kernel gets memory that belongs to the user."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import fxsum
from tests.reference import Fn, in_a_process, snapshot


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
    if pick(model, x).is_sparse and torch.__version__ < "2.13":
        pytest.skip("its custom operators take no sparse tensors")
    before = snapshot(model)
    fxsum.analyze(model, x)
    assert (snapshot(model), x.tolist()) == (before, [1, 1, 1])
    assert seen == [pick(model, x).sum().item()]


def test_a_weight_over_the_cap_is_not_copied(monkeypatch):
    monkeypatch.setattr("fxsum.shape_prop.values.replay.CAP_BYTES", 2**12)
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


@pytest.mark.parametrize(("kind", "least"), [("modules", 100), ("operators", 500)])
def test_torchs_own_samples_leave_every_bit(kind, least):
    pytest.importorskip("expecttest")
    script = Path(__file__).with_name("harm_sweep.py")
    done = subprocess.run([sys.executable, script, kind], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["harmed"] == []
    assert found["traced"] >= least


OUTSIDE = torch.ones(4, requires_grad=True)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def test_a_tensor_that_the_copy_does_not_reach():
    class Reaching(nn.Linear):
        def forward(self, x):
            y = super().forward(x) + Doubled.apply(OUTSIDE)
            OUTSIDE.register_hook(print)
            OUTSIDE.untyped_storage().resize_(0)
            OUTSIDE.grad = torch.zeros(4)
            OUTSIDE.requires_grad_(False)
            return y

    assert fxsum.analyze(Reaching(4, 4), (3, 4), mode="train").training.backward_macs == 3 * 4 * 4
    assert (OUTSIDE.tolist(), OUTSIDE.grad, OUTSIDE.requires_grad) == ([1] * 4, None, True)
    assert not OUTSIDE._backward_hooks


def addresses(self, x):
    first, second = self.first, self.second
    row = x[1]
    return [
        x.data_ptr() == x.view(-1).data_ptr(),
        x.data_ptr() == x.clone().data_ptr(),
        x.data_ptr() == row.data_ptr(),
        x.data_ptr() < row.data_ptr(),
        row.data_ptr() - x.data_ptr(),
        row.data_ptr() % 16,
        x.data_ptr() == 0,
        x[:0].clone().data_ptr(),
        len({tensor.data_ptr() for tensor in (x, x.detach(), row, first, second)}),
        x.untyped_storage().data_ptr() == row.untyped_storage().data_ptr(),
        x.untyped_storage().data_ptr() == (x + 1).untyped_storage().data_ptr(),
        first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr(),
        first.data_ptr() + first.nbytes == second.data_ptr(),
        torch.Tensor.data_ptr(x) == x.data_ptr(),
        x.is_set_to(x.detach()),
        x.is_set_to(x.clone()),
    ]


def test_addresses_compare_as_real_ones():
    (first, second), x, seen = torch.ones(2, 5), torch.ones(2, 3), []
    model = Fn(lambda self, x: seen.append(addresses(self, x)), first=first, second=second)
    fxsum.analyze(model, x)
    assert seen == [addresses(model, x)]


def test_native_code_gets_no_address():
    printed = in_a_process("""
        import ctypes, numpy

        ways = [
            lambda x: ctypes.memmove(torch.empty_like(x).data_ptr(), x.data_ptr(), x.nbytes),
            lambda x: ctypes.string_at(x.untyped_storage().data_ptr() + 4, 4),
            lambda x: ctypes.CDLL(None).memset(x.data_ptr(), 0, 4),
            lambda x: ctypes.memset(ctypes.c_void_p(x.data_ptr()), 0, 4),
            lambda x: ctypes.memset(int(x.data_ptr()), 0, 4),
        ]
        for way in ways:
            try:
                fxsum.analyze(way, (8, 64))
            except fxsum.TraceError as error:
                print("no real address" in str(error))
        print(not fxsum.analyze(lambda x: numpy.from_dlpack(x).sum(), (8, 64)).exact)
    """)
    assert printed.split() == ["True"] * 6
