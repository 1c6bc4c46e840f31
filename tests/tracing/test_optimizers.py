"""torch's optimizers and its gradient scaler, against real CPU steps."""

import cProfile
import pstats

import pytest
import torch
from torch import nn

import fxsum

NAMES = "Adadelta Adagrad Adam Adamax ASGD NAdam RAdam RMSprop Rprop".split()


def layers(count):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


@pytest.mark.parametrize("name", NAMES)
def test_the_state_is_a_real_steps(name):
    model, make = layers(12), getattr(torch.optim, name)
    step = fxsum.analyze(model, (2, 4), mode="train", optimizer=make).training
    optimizer = make(model.parameters())
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    states = optimizer.state.values()
    assert step.optimizer_bytes == sum(each.nbytes for state in states for each in state.values())


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.NAdam])
def test_the_work_grows_with_the_parameters(optimizer):
    def calls(count):
        model = layers(count)
        with cProfile.Profile() as profile:
            fxsum.analyze(model, (2, 4), mode="train", optimizer=optimizer)
        return pstats.Stats(profile).total_calls

    calls(2)
    assert calls(160) < 9 * calls(20)


def test_a_step_with_a_gradient_scaler_is_exact():
    model, scaler = layers(2), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        with torch.autocast("cpu", torch.float16):
            loss = model(x).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return loss.item()

    report = fxsum.analyze(step, (2, 4), mode="train")
    assert (report.notes, report.training.optimizer_bytes) == ((), 2 * report.param_bytes + 4 * 4)
