"""Every cost rule against the formula of its case."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch

import fxsum
from fxsum.costs import composites, registry
from tests.costs.cost_cases import BACKWARD, FORWARD

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*quantiz.*deprecated")


def report_of(case, mode):
    pytest.importorskip(case.needs)
    model = case.model() if isinstance(case.model, partial) else case.model
    report = fxsum.analyze(model, *case.inputs, mode=mode)
    assert report.exact, report.notes  # an operator with no rule would pass as free
    return report


@pytest.mark.parametrize("name", FORWARD)
def test_forward(name):
    case = FORWARD[name]
    report = report_of(case, "eval")
    assert (report.macs, report.flops) == (case.macs, 2 * case.macs + case.other)


@pytest.mark.parametrize("name", BACKWARD)
def test_backward(name):
    case = BACKWARD[name]
    training = report_of(case, "train").training
    assert training.backward_macs == case.macs
    assert training.backward_flops == 2 * case.macs + case.other


@pytest.mark.skipif(torch.__version__ < "2.13", reason="some rules are for newer operators")
def test_every_rule_has_a_case(monkeypatch):
    expected, reached = set(), set()

    def watched(rule, library):
        # Other tests leave rules of their own in the registry.
        if rule.__module__.startswith("fxsum.") and find_spec(library):
            expected.add(rule)

        def record(*args):
            reached.add(rule)
            return rule(*args)

        return record

    for operator, (family, rule) in registry._rules.items():
        library = "torchvision" if operator.startswith("torchvision::") else "torch"
        monkeypatch.setitem(registry._rules, operator, (family, watched(rule, library)))
    for function, rule in composites._RULES.items():
        monkeypatch.setitem(composites._RULES, function, watched(rule, "torch"))

    for cases, mode in ((FORWARD, "eval"), (BACKWARD, "train")):
        for case in cases.values():
            if find_spec(case.needs):
                report_of(case, mode)
    missing = sorted(f"{rule.__module__}.{rule.__name__}" for rule in expected - reached)
    assert not missing, f"Add a case for {', '.join(missing)}."
