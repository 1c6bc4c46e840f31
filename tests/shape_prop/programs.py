"""Random programs with loops, views and in-place writes, and the check that each must pass.

`python -m tests.shape_prop.programs 5000` checks that many.
"""

import contextlib
import random
import sys
from unittest import mock

import torch
from torch import nn

import fxsum
from fxsum.shape_prop import kernels
from tests.reference import LiveStorage, Products, real_grad_bytes

SIDE, SLOTS = 32, 4
STEPS = {
    "layer": lambda layer, a, b: layer(a),
    "relu": lambda layer, a, b: a.relu(),
    "add": lambda layer, a, b: a + b,
    "product": lambda layer, a, b: a @ b,
    "scale": lambda layer, a, b: a * b,
    "zeros": lambda layer, a, b: torch.zeros(SIDE, SIDE),
    "row of zeros": lambda layer, a, b: torch.zeros(2, SIDE, SIDE)[1],
    "clone": lambda layer, a, b: a.clone(),
    "detach": lambda layer, a, b: a.detach(),
    "transpose": lambda layer, a, b: a.t(),
    "slice": lambda layer, a, b: a[:],
    "reshape": lambda layer, a, b: a.reshape(-1).view(SIDE, SIDE),
    "chunk": lambda layer, a, b: torch.cat([a, b]).chunk(2)[1],
    "expand": lambda layer, a, b: a[:1].expand(SIDE, SIDE),
    "weight": lambda layer, a, b: layer.weight.t(),
    "add_": lambda layer, a, b: a.add_(b),
    "mul_": lambda layer, a, b: a.mul_(0.5),
    "relu_": lambda layer, a, b: a.relu_(),
    "zero_": lambda layer, a, b: a.zero_(),
    "write a layer": lambda layer, a, b: a[:].copy_(layer(b)),
    "write a half": lambda layer, a, b: (a[: SIDE // 2].__setitem__(..., b[SIDE // 2 :]), a)[1],
    "shift": lambda layer, a, b: (a[1:].add_(b[:-1]), a)[1],
}
WEIGHTS = [
    4 if name in ("layer", "zeros", "row of zeros", "write a layer") else 1 for name in STEPS
]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.layers = nn.ModuleList(nn.Linear(SIDE, SIDE) for _ in range(draw.randint(2, 4)))
        self.body = [
            (name, [draw.randrange(SLOTS) for _ in range(3)], draw.random() < 0.15)
            for name in draw.choices(list(STEPS), WEIGHTS, k=draw.randint(2, 7))
        ]
        self.options = draw.choice([{}, {"mode": "train"}, {"mode": "train"}])
        if self.options and draw.random() < 0.3:
            self.options = {"mode": "train", "accumulation": 2}

    def forward(self, x):
        for layer in self.layers:
            slots = [x * 1, layer(x), torch.zeros(SIDE, SIDE), x]
            for name, (first, second, target), is_without_grad in self.body:
                with torch.no_grad() if is_without_grad else contextlib.nullcontext():
                    slots[target] = STEPS[name](layer, slots[first], slots[second])
            x = sum(slots)
        return (x + self.layers[0].bias).sum()


def real_figures(program):
    """The MACs, the gradients' bytes and the peak of a real run, or None if it fails."""
    x, is_training = torch.zeros(SIDE, SIDE), bool(program.options)
    try:
        if "accumulation" in program.options:
            program(x.clone()).backward()
        weights = list(program.parameters())
        with (
            LiveStorage(weights, [weight.grad for weight in weights], x) as live,
            Products() as products,
            torch.set_grad_enabled(is_training),
        ):
            loss = program(x)
            if is_training:
                loss.backward()
    except RuntimeError:
        return None
    del loss
    gradients = real_grad_bytes(weights)
    # Torch leaks a tensor that is overwritten by a result which saved it, so such a peak is unfair.
    leaks = live.live > sum(weight.nbytes for weight in weights) + gradients + x.nbytes
    return products.macs, gradients, None if leaks else live.peak


def report_of(program):
    with contextlib.suppress(fxsum.TraceError):
        return fxsum.analyze(program, fxsum.Spec((SIDE, SIDE), torch.float32), **program.options)


def check(seed):
    """Hold a program's report to that without the memo, and to a real run. Say if it runs."""
    program = Program(seed)
    report = report_of(program)
    with mock.patch.object(kernels, "MEMO_SIZE", 0):
        assert report_of(program) == report, program.body
    real = real_figures(program)
    assert (report is None) == (real is None), program.body
    if report is None:
        return False
    step = report.training
    work = (report.macs + step.backward_macs, step.grad_bytes) if step else (report.macs, 0)
    assert work == real[:2], program.body
    assert real[2] in (None, (step or report).peak_bytes), program.body
    return True


if __name__ == "__main__":
    ran = [check(seed) for seed in range(int(sys.argv[1]))]
    print(f"{sum(ran)} programs ran and {ran.count(False)} failed, in fxsum as for real")
