"""The tensors that a peak lists."""

from math import prod

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxsum
from tests.reference import Fn


def widen(self, x):
    wide = self.up(x)
    return self.down(wide.relu())


def test_a_forward_pass(tmp_path):
    report = fxsum.analyze(Fn(widen, up=nn.Linear(8, 512), down=nn.Linear(512, 4)), (100, 8))
    line = widen.__code__.co_firstlineno
    assert [(it.shape, it.module, it.source, it.kind) for it in report.peak.tensors[:5]] == [
        ((100, 512), "up", f"test_peak_tensors.py:{line + 1}", "activations"),
        ((100, 512), "", f"test_peak_tensors.py:{line + 2}", "activations"),
        ((512, 8), "up", f"test_peak_tensors.py:{line + 1}", "weights"),
        ((4, 512), "down", f"test_peak_tensors.py:{line + 2}", "weights"),
        ((100, 8), "up", f"test_peak_tensors.py:{line + 1}", "inputs"),
    ]
    assert sum(tensor.nbytes for tensor in report.peak.tensors) == report.peak_bytes
    report.save(tmp_path / "report.json")
    assert fxsum.load(tmp_path / "report.json").peak.tensors == report.peak.tensors


@pytest.mark.parametrize("autocast", [None, "bf16"])
def test_a_step_peaks_at_its_logits(autocast):
    labels = torch.zeros(300, dtype=torch.long)
    model = Fn(lambda s, x: F.cross_entropy(s.head(x), labels), head=nn.Linear(8, 1000))
    peak = fxsum.analyze(model, (300, 8), mode="train", autocast=autocast).training.peak
    assert {tensor.shape for tensor in peak.tensors[:3]} == {(300, 1000)}
    for tensor in peak.tensors:
        assert tensor.nbytes == prod(tensor.shape) * getattr(torch, tensor.dtype).itemsize
    assert 0.99 * peak.total < sum(tensor.nbytes for tensor in peak.tensors) <= peak.total


def test_gradients_have_their_weights_shapes():
    step = fxsum.analyze(nn.Linear(64, 32), (2, 64), mode="train", optimizer="adam").training
    assert [it.shape for it in step.peak.tensors if it.kind == "gradients"] == [(32, 64), (32,)]
