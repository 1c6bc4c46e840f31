"""torch.func and second derivatives, against real runs."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

import fxsum
from tests.reference import Fn, real_step

pytestmark = pytest.mark.filterwarnings("ignore")

PARTS = {
    "mlp": lambda: nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)),
    "attention": lambda: Fn(
        lambda self, x: F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1)),
        qkv=nn.Linear(4, 24),
    ),
    "gru": lambda: Fn(lambda self, x: self.layer(x)[0], layer=nn.GRU(4, 16)),
    "lstm": lambda: Fn(lambda self, x: self.layer(x)[0], layer=nn.LSTM(4, 16)),
}


def penalty(part, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(part(x).sum(), x, create_graph=True)[0]


def dual(part, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(part(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


USES = {
    "penalty": penalty,
    "grad": lambda part, x: func.grad(lambda y: part(y).sum())(x),
    "jacrev": lambda part, x: func.jacrev(part)(x),
    "jvp": lambda part, x: func.jvp(part, (x,), (torch.ones_like(x),))[1],
    "dual": dual,
    "vmap": lambda part, x: torch.vmap(part)(x),
    "vmap of jacrev": lambda part, x: torch.vmap(func.jacrev(part))(x),
}
IN_TORCH = [
    (part, use)
    for part in PARTS
    for use in USES
    if part in ("mlp", "attention") or use in ("penalty", "grad", "jvp")
]


@pytest.mark.parametrize(("part", "use"), IN_TORCH)
def test_a_step_is_as_a_real_one(part, use):
    model = Fn(lambda self, x: USES[use](self.part, x).square().mean(), part=PARTS[part]())
    x = torch.randn(3, 2, 5, 4) if part == "attention" else torch.randn(5, 2, 4)
    report = fxsum.analyze(model, tuple(x.shape), mode="train")
    step = report.training
    assert (report.macs, step.backward_macs, step.grad_bytes) == real_step(model, x)
    assert report.exact and step.saved_bytes > 0


def test_vmap_over_attention_in_inference():
    model = Fn(lambda self, x: torch.vmap(self.part)(x), part=PARTS["attention"]())
    assert fxsum.analyze(model, (3, 2, 5, 4)).macs == 6 * (5 * 4 * 24 + 2 * 5 * 5 * 8)
