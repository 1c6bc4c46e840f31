"""The global generators go on as if fxsum had not run, whoever else draws from them."""

import pytest

from tests.reference import in_a_process

# In a process of its own, since a test runner has threads and fxsum acts otherwise in company.
PROGRAM = """
import random, threading, numpy
from random import random as bound_early

def seed(number):
    random.seed(number), numpy.random.seed(number), torch.manual_seed(number)

def draw():
    return random.random(), numpy.random.rand(), torch.rand(()).item()

seed(0)
expected, drawn = [draw() for _ in range(3)], []
go, done = threading.Event(), threading.Event()

def elsewhere():
    go.wait(60), drawn.append(draw()), done.set()

def meddle(x=None):
    draw(), nn.Linear(4, 4)
    if COMPANY == "none":
        bound_early()
    elif not go.is_set():
        if COMPANY == "started inside":
            threading.Thread(target=elsewhere).start()
        go.set(), done.wait(60)
    seed(7), draw()

seed(0)
drawn.append(draw())
if COMPANY == "started before":
    threading.Thread(target=elsewhere).start()
if IS_TRACE:
    fxsum.analyze(meddle, (1,))
else:
    with fxsum.empty_weights():
        meddle()
drawn.append(draw())
print(drawn == expected[: 2 + (COMPANY != "none")], random.random is bound_early)
"""


@pytest.mark.parametrize("is_trace", [True, False], ids=["trace", "empty_weights"])
@pytest.mark.parametrize("company", ["none", "started before", "started inside"])
def test_no_number_is_lost_or_handed_out_twice(company, is_trace):
    printed = in_a_process(f"COMPANY, IS_TRACE = {company!r}, {is_trace}\n{PROGRAM}")
    assert printed.split() == ["True", "True"]
