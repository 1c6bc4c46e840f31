"""A `forward` that reaches past tensors: for a GPU, for autograd, for copies of its modules."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import fxsum
from tests.reference import Fn

PRODUCT = 2 * 4 * 4


def forces(m, x):
    return torch.autograd.grad(m.layer(x.requires_grad_()).sum(), x)


def timed(m, x):
    torch.cuda.synchronize()
    return m.layer(x.to(torch.cuda.current_device()) + torch.cuda.FloatTensor(2, 4).zero_())


def masked(m, x):
    return F.scaled_dot_product_attention(x[None, :1], x[None], x[None], causal_lower_right(1, 2))


@pytest.mark.parametrize(
    ("forward", "macs"),
    [
        (forces, 2 * PRODUCT),
        (timed, PRODUCT),
        (masked, 2 * 2 * 4),
        (lambda m, x: copy.deepcopy(m.layer)(m.layer(x)), 2 * PRODUCT),
    ],
)
def test_it_runs(forward, macs):
    before = dict(vars(torch.cuda))
    report = fxsum.analyze(Fn(forward, layer=nn.Linear(4, 4)), (2, 4))
    assert (report.macs, report.exact) == (macs, True)
    assert all(vars(torch.cuda)[name] is before[name] for name in ("synchronize", "FloatTensor"))
    assert causal_lower_right(1, 2).seq_len_kv == 2


def test_operators_over_lists_and_grids():
    assert fxsum.analyze(lambda x: torch._foreach_add([x, x[0]], 1), (2, 4)).flops == 12
    grid = fxsum.analyze(lambda theta: F.affine_grid(theta, (1, 1, 5, 5), False), (1, 2, 3))
    assert grid.flops == 25 * 2 * 4


def test_a_python_type_as_a_dtype_can_be_written_out():
    traced = fxsum.trace(lambda x: x.to(dtype=float) + torch.zeros(4, dtype=int), (2, 4))
    assert traced(torch.empty(2, 4, device="meta")).dtype is torch.float64


def test_a_cast_to_a_subclass():
    report = fxsum.analyze(lambda x: x.as_subclass(torch.Tensor) @ x.T, (2, 4))
    assert (report.macs, report.exact) == (2 * 4 * 2, True)


@pytest.mark.parametrize("lengths", [list, torch.tensor])
def test_training_with_a_ctc_loss(lengths):
    def forward(m, x, targets):
        return F.ctc_loss(m.layer(x).log_softmax(-1), targets, lengths([9, 7]), lengths([3, 2]))

    model = Fn(forward, layer=nn.Linear(4, 4))
    report = fxsum.analyze(model, (9, 2, 4), fxsum.Spec((2, 3), torch.long), mode="train")
    assert (report.macs, report.training.backward_macs) == (9 * PRODUCT, 9 * PRODUCT)
    assert report.exact, report.notes


def test_global_hooks_run():
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out @ out.T):
        assert fxsum.analyze(nn.Linear(4, 4), (2, 4)).macs == PRODUCT + 2 * 4 * 2
