"""A report is exact if, and only if, nothing that is unknown has steered the run."""

import contextlib
import json
import logging
import math
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsum
from tests.reference import Fn


def is_exact(use, **parts):
    def step(self, x):
        hidden = self.layer(x)
        use(self, hidden.detach().mean())
        return hidden

    return fxsum.analyze(Fn(step, layer=nn.Linear(4, 4), **parts), (2, 4)).exact


@pytest.mark.parametrize(
    "use",
    [
        lambda self, mean: print(f"{mean.item():.3f}"),
        lambda self, mean: print("mean", round(mean.item() / 2, 3), mean.tolist(), mean.numpy()),
        lambda self, mean: "%.3f" % mean.item(),  # noqa: UP031
        lambda self, mean: f"{float(mean):.3f}",
        lambda self, mean: logging.getLogger("fxsum-test").error("mean %f", mean.item()),
        lambda self, mean: setattr(self, "total", 1.0 + mean.item()),
    ],
)
def test_a_value_that_is_printed_or_stored(use):
    assert is_exact(use)


@pytest.mark.parametrize(
    "use",
    [
        lambda self, mean: mean.item() > 1e9 and self.layer(torch.ones(4)),
        lambda self, mean: math.exp(mean.item()) > 1e9,
        lambda self, mean: torch.ones(int(abs(mean.item()))),
        lambda self, mean: numpy.array([mean.item()]) > 1e9,
        lambda self, mean: float(mean) > 1e9,
        lambda self, mean: isinstance(value := mean.item(), float) and value * 2 > 1e9,
        lambda self, mean: json.loads(json.dumps(mean.item())) > 1e9,
    ],
)
def test_a_value_that_may_steer(use):
    assert not is_exact(use)


def check(mean):
    if mean > 1e9:
        raise ValueError


def caught_outside(self, mean):
    try:
        check(mean)
    except ValueError:
        self.layer(torch.ones(4))


def suppressed(self, mean):
    with contextlib.suppress(AssertionError):
        assert mean < 1e9


def factorised(self, mean):
    try:
        torch.linalg.cholesky(mean * torch.eye(3))
    except RuntimeError:
        self.layer(torch.ones(4))


def not_caught(self, mean):
    try:
        with torch.no_grad():
            check(mean)
    except ValueError as error:
        raise TypeError from error
    finally:
        self.is_done = True


def test_a_check_whose_failure_is_caught():
    assert [is_exact(use) for use in (caught_outside, suppressed, factorised)] == [False] * 3
    assert is_exact(not_caught)


SHARED = random.Random(3)


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(0), lambda self: self.generator.random()),
        (numpy.random.default_rng(0), lambda self: self.generator.random()),
        (numpy.random.RandomState(0), lambda self: self.generator.rand()),
        (random.SystemRandom(), lambda self: self.generator.random()),
        (None, lambda self: random.Random().random()),
        (None, lambda self: numpy.random.default_rng().random()),
        (None, lambda self: SHARED.random()),
    ],
)
def test_a_generator_of_the_models_own(generator, draw):
    def dropping(self, x):
        return [self.layer(x) for _ in range(8) if draw(self) > 0.5]

    def scaling(self, x):
        return self.layer(x) * draw(self)

    state, parts = SHARED.getstate(), {"layer": nn.Linear(4, 4), "generator": generator}
    assert not fxsum.analyze(Fn(dropping, **parts), (2, 4)).exact
    assert fxsum.analyze(Fn(scaling, **parts), (2, 4)).exact
    assert SHARED.getstate() == state


def numpy_writes():
    keep = torch.zeros(16)
    keep[4:].numpy()[:6] = 1
    return keep.sum()


def numpy_reads_later():
    keep = torch.zeros(16)
    array = keep.numpy()
    keep += 1
    return array.sum()


def numpy_writes_to_its_own():
    array = numpy.zeros(16)
    keep = torch.from_numpy(array)
    before = keep + 1
    array[:5] = 1
    return before.sum() + keep.sum()


def torch_writes_to_an_array():
    array = numpy.zeros(16)
    torch.from_numpy(array)[:7] = 1
    return array.sum()


def batch_norm_writes():
    mean = torch.zeros(2)
    F.batch_norm(torch.full((4, 2), 6.0), mean, torch.ones(2), training=True, momentum=1.0)
    return mean.sum()


def conjugated():
    value = torch.full((2,), 1 - 4j)
    return value.conj().imag.sum() + (value.conj()[:1] * 1j).real.sum().abs()


@pytest.mark.parametrize(
    "count",
    [
        numpy_writes,
        numpy_reads_later,
        numpy_writes_to_its_own,
        torch_writes_to_an_array,
        batch_norm_writes,
        conjugated,
    ],
)
def test_known_values_are_a_real_runs(count):
    assert fxsum.analyze(lambda x: x[: int(count())], (64,)).outputs[0].shape == (int(count()),)


def test_an_array_outside_the_model_is_put_back():
    array = numpy.zeros(4)
    fxsum.analyze(lambda x: torch.from_numpy(array).add_(1), (1,))
    assert not array.any()
