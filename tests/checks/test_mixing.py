"""`mixes-batch` against real runs of random programs, in which one sample is changed."""

import random

import torch
import torch.nn.functional as F

import fxsum


def random_step(rng, shape):
    """Return a function that a tensor of this shape can go through."""
    dim, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    shuffled, order = rng.sample(shape, len(shape)), rng.sample(range(len(shape)), len(shape))
    weight = torch.randn(rng.choice([2, 3, shape[-1]]), shape[-1], dtype=torch.double)
    steps = [
        lambda x: x.transpose(dim, other),
        lambda x: x.permute(order),
        lambda x: x.reshape(shuffled),
        lambda x: x.softmax(dim),
        lambda x: x.tanh() + x,
        lambda x: x * x.mean(dim, keepdim=True),
        lambda x: F.linear(x, weight),
        lambda x: (x @ x.mT).softmax(-1) @ x,
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: torch.cat([x, x.sin()], dim),
        lambda x: x.narrow(dim, 0, max(shape[dim] - 1, 1)),
    ]
    if len(shape) > 2:
        steps += [lambda x: x.sum(dim), lambda x: x.select(dim, 0), lambda x: x.flatten(1)]
    if len(shape) < 4:
        steps.append(lambda x: torch.stack([x, x.cos()], dim))
    return rng.choice(steps)


def random_program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    x = y = torch.randn(rng.choices([2, 3, 4, 6], k=rng.choice([2, 3, 3])), dtype=torch.double) / 2
    steps = []
    for _ in range(rng.randint(1, 4)):
        steps.append(random_step(rng, list(y.shape)))
        y = steps[-1](y)

    def program(x):
        for step in steps:
            x = step(x)
        return x

    return program, x


def rows_stay_apart(program, x):
    """Whether a change to any one sample changes no other sample's row of the result."""
    result = program(x)
    for sample in range(len(x)):
        other = x.clone()
        other[sample] = torch.randn_like(x[sample])
        is_changed = ((program(other) - result).abs() > 1e-13).reshape(len(x), -1).any(1)
        if is_changed.sum() > is_changed[sample]:
            return False
    return True


def test_no_false_alarm():
    alarms, silences = [], 0
    for seed in range(600):
        program, x = random_program(seed)
        if any(note.code == "mixes-batch" for note in fxsum.analyze(program, x).notes):
            alarms.append(seed)
        else:
            silences += 1
    assert [seed for seed in alarms if rows_stay_apart(*random_program(seed))] == []
    assert len(alarms) > 20 and silences > 300
