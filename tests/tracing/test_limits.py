"""Input past a limit is refused, and input at it works."""

import json
import pickle
import sys

import pytest
import torch
from torch import nn

import fxsum
from fxsum._utils import limits
from tests.reference import Fn, in_a_process


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_endless_loop_meets_the_limit_before_memory_runs_out():
    """At a tenth of the limit, it takes under a tenth of 3 GiB."""
    printed = in_a_process("""
        from fxsum._utils import limits
        from tests.reference import peak_mib

        def for_ever(x):
            while True:
                x = (x @ x).relu() + x

        limits.OPERATIONS //= 10
        fxsum.analyze(torch.relu, (8, 8))
        before = peak_mib()
        try:
            fxsum.analyze(for_ever, (8, 8))
        except fxsum.TraceError as error:
            print("limit" in str(error))
        print(peak_mib() - before)
    """)
    names_the_limit, mib = printed.split()
    assert names_the_limit == "True" and int(mib) < 0.3 * 1024


def for_ever(step):
    def forward(self, x):
        while True:
            step(self, x)

    return Fn(forward, skip=nn.Identity())


@pytest.mark.parametrize(
    "step",
    [lambda self, x: self.skip(x), lambda self, x: x.contiguous(), lambda self, x: x.unbind()],
    ids=["module", "no effect", "pieces"],
)
def test_loops_that_add_few_operations(step, monkeypatch):
    monkeypatch.setattr(limits, "OPERATIONS", 1000)
    monkeypatch.setattr(limits, "OTHER_CALLS", 1000)
    with pytest.raises(fxsum.TraceError, match="limit of 1,000"):
        fxsum.analyze(for_ever(step), (500,))


def test_an_endless_loop_has_its_partial_report(monkeypatch):
    monkeypatch.setattr(limits, "OPERATIONS", 100)
    with pytest.raises(fxsum.TraceError) as caught:
        fxsum.analyze(for_ever(lambda self, x: x @ x), (2, 2))
    for error in pickle.loads(pickle.dumps(caught.value)), caught.value:
        assert (error.partial.macs, str(error)) == (100 * 8, str(caught.value))


@pytest.mark.parametrize("split", [torch.unbind, lambda x: x.split(2), list])
def test_a_split_into_billions(split):
    with pytest.raises(fxsum.TraceError, match="limit"):
        fxsum.analyze(lambda x: split(x), (10**10,))


def nested(depth):
    model = nn.Linear(8, 8)
    for _ in range(depth):
        model = nn.Sequential(nn.Linear(8, 8), model)
    return model


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_nesting_at_the_limit(mode, tmp_path):
    report = fxsum.analyze(nested(limits.NESTING), (1, 8), mode=mode)
    assert report.macs == (limits.NESTING + 1) * 64
    for suffix in "json", "txt", "csv", "md", "dot":
        report.save(tmp_path / f"deep.{suffix}")
    assert fxsum.load(tmp_path / "deep.json") == report


def test_nesting_past_the_limit():
    deep_list = []
    for _ in range(10_000):
        deep_list = [deep_list]
    jobs = [
        (nested(1200), (1, 8)),
        (Fn(lambda self, x: self(x), skip=None), (1, 8)),
        (lambda x: x, deep_list),
    ]
    for model, given in jobs:
        with pytest.raises(fxsum.FxsumError, match="limit of 1,000") as caught:
            fxsum.analyze(model, given)
        assert len(str(caught.value)) < 1000


def test_a_config_with_a_million_layers(tmp_path):
    config = {"model_type": "llama", "text_config": {"num_hidden_layers": 10**6}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fxsum.FxsumError, match="num_hidden_layers to 1,000,000, past the limit"):
        fxsum.build(tmp_path)


@pytest.mark.parametrize("layer", ["nn.Linear(1, 1)", "nn.Sequential(nn.ReLU())"])
def test_a_constructor_that_never_ends(layer, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BUILT_MODULES", 100)
    source = f"from torch import nn\ndef make():\n    while True:\n        {layer}\n"
    (tmp_path / "endless.py").write_text(source)
    with pytest.raises(fxsum.FxsumError, match="limit of 100"):
        fxsum.build(f"{tmp_path}/endless.py:make")
