"""Remembering a call's effect changes no figure and hides no failure."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import fxsum
from tests.reference import Fn, Products
from tests.shape_prop import programs


def test_random_programs():
    ran = [programs.check(seed) for seed in range(200)]
    assert 100 < sum(ran) < 190


def test_a_view_from_before_autograd_was_turned_on():
    def forces(self, x):
        rows = [torch.zeros(2, 8, 8)[0] for _ in range(3)]
        with torch.no_grad():
            views = [self.layer.weight.t() for _ in rows]
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            energy = sum((x @ view).sum() for view in views)
            energy.backward()
        return x.grad

    model = Fn(forces, layer=nn.Linear(8, 8))
    with torch.no_grad(), Products() as real:
        model(torch.ones(8, 8))
    assert fxsum.analyze(model, (8, 8)).macs == real.macs


def test_filling_a_part_keeps_the_rest():
    def count(x):
        torch.zeros(4).fill_(1)
        longer = torch.full((8,), 2.0)
        longer[:4].fill_(1)
        return x[: int(longer.sum())]

    assert fxsum.analyze(count, (64,)).outputs[0].shape == (12,)


def test_a_second_gather_is_checked_too():
    def pick(x):
        return [x.gather(0, torch.full((2,), index)) for index in (1, 9)]

    with pytest.raises(fxsum.TraceError, match="out of bounds"):
        fxsum.analyze(pick, (4,))


def test_the_choice_of_attention_kernel():
    def twice(x):
        F.scaled_dot_product_attention(x, x, x)
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(x, x, x)

    assert fxsum.analyze(twice, (1, 1, 1024, 8)).peak_bytes > 4 * 1024**2
