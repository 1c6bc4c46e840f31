"""The scheduler, against closed forms and a plain loop that takes one step at a time."""

import random
from math import ceil
from statistics import fmean

import pytest

from fxsum.simulate.engine.scheduler import played


def linear_time(batch, context, chunks):
    return 5 + batch * (1 + context / 100) + sum(new * (0.2 + past / 999) for new, past in chunks)


def step_by_step(clients, seq, generate, budget):
    """Keep each client's computed tokens, and return the means over their second whole requests."""
    requests = [
        {"left": ceil((generate - 1) * (at + 1) / clients), "done": seq, "round": 0}
        for at in range(clients)
    ]
    now, scheduled, measured = 0, 0, []
    while len(measured) < clients:
        for request in [each for each in requests if each["done"] == seq and not each["left"]]:
            if request["round"] == 2:
                measured.append((request["first"] - request["sent"], now - request["first"]))
            requests.remove(request)
            requests.append(
                {"left": generate - 1, "done": 0, "round": request["round"] + 1, "sent": now}
            )
        decoding = [each for each in requests if each["done"] == seq]
        left, chunks = budget - len(decoding), []
        for request in requests:
            if request["done"] < seq and left and (request["sent"] <= scheduled or not decoding):
                chunks.append((request, min(seq - request["done"], left)))
                left -= chunks[-1][1]
        context = fmean([seq + generate - each["left"] for each in decoding] or [0])
        scheduled = now
        now += linear_time(len(decoding), context, [(new, each["done"]) for each, new in chunks])
        for request in decoding:
            request["left"] -= 1
        for request, new in chunks:
            request["done"] += new
            request["first"] = now
    return tuple(map(fmean, zip(*measured, strict=True)))


def random_load(seed):
    draw = random.Random(seed)
    clients = draw.randint(1, 12)
    return clients, draw.randint(1, 300), draw.randint(1, 40), draw.randint(clients, 128)


@pytest.mark.parametrize("seed", range(40))
def test_skipping_alike_steps_changes_nothing(seed):
    load = random_load(seed)
    assert played(linear_time, *load) == pytest.approx(step_by_step(*load))


@pytest.mark.parametrize("seed", range(20))
def test_no_step_passes_its_budget_or_its_prompt(seed):
    clients, seq, generate, budget = random_load(seed)

    def timer(batch, context, chunks):
        assert 0 < batch + sum(new for new, _ in chunks) <= budget
        assert batch + len(chunks) <= clients
        assert all(past + new <= seq for new, past in chunks)
        assert not batch or seq < context < seq + generate
        return 1

    first_token, rest = played(timer, clients, seq, generate, budget)
    assert first_token >= ceil(seq / budget)
    assert rest == generate - 1  # decoding never waits for a prompt


def test_one_client_takes_its_chunks_and_then_a_step_for_each_token():
    assert played(lambda *_: 2, clients=1, seq=1000, generate=50, budget=256) == (2 * 4, 2 * 49)
