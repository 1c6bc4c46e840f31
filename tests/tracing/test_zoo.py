"""Real architectures against PyTorch's own counter."""

import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import networkx as nx
import pytest
import torch
from torch.fx.passes.shape_prop import ShapeProp

import fxsum
from fxsum.shape_prop import kernels
from tests import zoo
from tests.holding import leaves_no_trace, node_sums

for library in ("torchvision", "timm", "transformers", "diffusers"):
    pytest.importorskip(library)

ROOT = Path(__file__).parents[2]
ANSWERS = json.loads((ROOT / "tests" / "zoo.json").read_text())


@cache
def report_of(name):
    model, args, kwargs = zoo.build(name)
    return fxsum.analyze(model, args=args, kwargs=kwargs)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_published_numbers(name):
    report, answer = report_of(name), ANSWERS[name]
    assert report.params == answer["params"]
    assert not [note for note in report.notes if note.code == "uncounted"]
    if answer["macs"] is None:
        assert not report.exact
        assert "random ones were assumed" in report.notes[0].message
    else:
        assert report.exact
        assert report.macs == answer["macs"]
        assert list(report.outputs[0].shape) == answer["output"]

    assert nx.is_directed_acyclic_graph(report.graph)
    model, args, kwargs = zoo.build(name)
    sums = node_sums(fxsum.trace(model, args=args, kwargs=kwargs))
    assert sums == {figure: getattr(report, figure) for figure in sums}


@pytest.mark.parametrize("name", zoo.ZOO)
def test_no_original_module_runs_and_no_fake_tensor_is_left(name):
    model, args, kwargs = zoo.build(name)
    with leaves_no_trace(model):
        fxsum.analyze(model, args=args, kwargs=kwargs)


def test_resnet50_activations():
    assert report_of("resnet50").activation_bytes == 89_726_880


def test_llama_cache_and_tokens():
    model, _, kwargs = zoo.build("llama3_70b")
    report = fxsum.analyze(model, kwargs=kwargs, dtype=torch.bfloat16)
    assert report.cache_bytes == 2.5 * 2**30
    assert report.param_bytes_by_dtype == {"bfloat16": 2 * 70_553_706_496}
    assert report.flops_per_token == report.flops // 8192


@pytest.mark.parametrize(
    ("name", "idle"),
    [
        ("mixtral", 46_702_792_704 - 12_879_925_248),
        ("qwen3_moe", 24 * (128 - 8) * 3 * 2048 * 768),
        ("deepseek_v3", 58 * (256 - 8) * 3 * 7168 * 2048),
        ("switch", 6 * (8 - 1) * 2 * 768 * 2048),
        ("llama2_7b", 0),
        ("faster_rcnn", 0),
    ],
)
def test_active_parameters(name, idle):
    assert report_of(name).params - report_of(name).active_params == idle


@pytest.mark.parametrize("name", ["swin_t", "gpt2", "switch", "longformer", "faster_rcnn"])
def test_same_report_without_caches(name, monkeypatch):
    expected = report_of(name)
    monkeypatch.setattr(kernels, "MEMO_SIZE", 0)
    assert report_of.__wrapped__(name) == expected


@pytest.mark.parametrize("name", ["resnet50", "gpt2", "switch", "nn_lstm"])
def test_same_training_step_without_caches(name, monkeypatch):
    model, args, kwargs = zoo.build(name)
    step = {"args": args, "kwargs": kwargs, "mode": "train", "optimizer": "adamw"}
    expected = fxsum.analyze(model, **step)
    monkeypatch.setattr(kernels, "MEMO_SIZE", 0)
    assert fxsum.analyze(model, **step) == expected


@pytest.mark.parametrize("name", ["resnet50", "vit_b_16", "swin_t", "gpt2", "nn_lstm"])
def test_stock_shape_prop_agrees(name):
    model, args, kwargs = zoo.build(name)
    traced = fxsum.trace(model, args=args, kwargs=kwargs)
    traced.graph.lint()

    def shapes():
        found = [node.meta.pop("tensor_meta", None) for node in traced.graph.nodes]
        return [(each.shape, each.dtype) for each in found if hasattr(each, "shape")]

    ours = shapes()
    ShapeProp(traced).propagate(*(each.to("meta") for each in (*args, *kwargs.values())))
    assert ours == shapes()
    assert all(parameter.is_meta for parameter in traced.parameters())


MEMORY_PROBE = """
import torch, fxsum
from tests import zoo
from tests.reference import peak_mib
built = [zoo.build("llama3_70b"), zoo.build("deepseek_v3")]
built.append((torch.nn.Conv2d(3, 1024, 1), (fxsum.Spec((1, 3, 32768, 32768)),), {}))
before = peak_mib()
for model, args, kwargs in built:
    report = fxsum.analyze(model, args=args, kwargs=kwargs)
    str(report)
print(report.activation_bytes, peak_mib() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_huge_models_take_little_memory():
    printed = subprocess.check_output([sys.executable, "-c", MEMORY_PROBE], cwd=ROOT, text=True)
    output_bytes, added_mib = map(int, printed.split())
    assert output_bytes == 4 * 2**40
    assert added_mib < 300
