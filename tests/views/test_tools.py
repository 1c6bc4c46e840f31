"""The memory snapshot, as torch's own readers take it, and the timeline."""

import json
import pickle
from itertools import accumulate

import pytest
from torch import nn
from torch.cuda import _memory_viz

import fxsum
from fxsum.cli import main


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(512, 2048), nn.Linear(2048, 512)

    def forward(self, x):
        return self.down(self.up(x).tanh())


def step(**options):
    return fxsum.analyze(Net(), (4096, 512), mode="train", optimizer="adamw", **options)


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_a_snapshot(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    report = step(gpu="h100")
    report.save(tmp_path / "step.pickle")
    snapshot = pickle.loads((tmp_path / "step.pickle").read_bytes())
    assert _memory_viz.segsum(snapshot) and _memory_viz.trace(snapshot)
    assert sum(it["total_size"] for it in snapshot["segments"]) == report.estimate.reserved_bytes
    [entries] = snapshot["device_traces"]
    signs = {"alloc": 1, "free_requested": 0, "free_completed": -1}
    levels = list(accumulate(signs[it["action"]] * it["size"] for it in entries))
    at_the_end = sum(it["requested_size"] for it in snapshot["segments"])
    assert at_the_end - levels[-1] + max(levels) == report.training.peak_bytes
    line = Net.forward.__code__.co_firstlineno + 1
    tanh = {"name": "tanh", "filename": "test_tools.py", "line": line}
    assert any(it["frames"][0] == tanh and it["size"] == 4096 * 2048 * 4 for it in entries)


@pytest.mark.parametrize("options", [{}, {"accumulation": 3}, {"compiled": True}], ids=str)
def test_a_timeline(options, tmp_path):
    report = step(gpu="h100", **options)
    report.save(tmp_path / "step.trace.json")
    entries = json.loads((tmp_path / "step.trace.json").read_text())["traceEvents"]
    phases = [it for it in entries if it.get("cat") == "phase"]
    assert [it["name"] for it in phases[-3:]] == ["forward", "backward", "optimizer"]
    assert sum(it["dur"] for it in phases) == pytest.approx(1e6 * report.estimate.seconds)
    modules = sorted((it["ts"], it["name"]) for it in entries if it.get("cat") == "module")
    assert [name for _, name in modules] == ["up", "down", "down", "up"]
    highs = (sum(it["args"].values()) for it in entries if it["ph"] == "C")
    assert max(highs) == report.training.peak_bytes


def test_what_each_needs(tmp_path):
    with pytest.raises(fxsum.FxsumError, match="needs an input and a GPU"):
        step().save(tmp_path / "step.trace.json")
    with pytest.raises(fxsum.FxsumError, match="has no input"):
        fxsum.analyze(Net()).save(tmp_path / "step.pickle")


def test_the_command_writes_both_from_a_saved_report(tmp_path):
    paths = [tmp_path / name for name in ("step.json", "step.pickle", "step.trace.json")]
    step().save(paths[0])
    assert main([paths[0], "--gpu", "h100", "-o", paths[1], "-o", paths[2]]) == 0
    assert pickle.loads(paths[1].read_bytes())["segments"]
    assert json.loads(paths[2].read_text())["traceEvents"]
