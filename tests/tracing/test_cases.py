"""The tiny models that other tools get wrong."""

import pytest
import torch
from torch.fx.passes.shape_prop import TensorMetadata
from torch.utils._pytree import tree_leaves

import fxsum
from fxsum.shape_prop import kernels
from tests.cases import CASES
from tests.holding import node_sums
from tests.reference import snapshot

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def is_metadata(value):
    return isinstance(value, TensorMetadata)


@each_case
@pytest.mark.parametrize("mode", ["eval", "train"])
def test_right_and_unchanged(case, mode, capfd):
    model, args, kwargs = case.build()
    before, random_state = snapshot(model), torch.get_rng_state()
    capfd.readouterr()
    report = fxsum.analyze(model, args=args, kwargs=kwargs, mode=mode)
    assert (report.params, report.trainable_params) == (case.params, case.trainable)
    assert case.macs in (None, report.macs)
    assert (report.outputs[0].shape if report.outputs else None) == case.out
    assert report.exact
    assert snapshot(model) == before
    assert torch.get_rng_state().equal(random_state)
    assert capfd.readouterr() == ("", "")


@each_case
def test_without_weights(case):
    if case.name in ("pruned_linear", "dynamic_int8"):
        pytest.skip("making it takes the weights' values")
    with fxsum.empty_weights():
        model, args, kwargs = case.build()
    report = fxsum.analyze(model, args=args, kwargs=kwargs)
    assert report.params == case.params
    assert case.macs in (None, report.macs)
    assert report.exact == (case.name != "mixture_of_experts")


@each_case
@pytest.mark.parametrize(
    "options", [{}, {"mode": "train", "optimizer": "adam"}], ids=["eval", "train"]
)
def test_same_report_without_caches(case, options, monkeypatch):
    model, args, kwargs = case.build()
    expected = fxsum.analyze(model, args=args, kwargs=kwargs, **options)
    monkeypatch.setattr(kernels, "MEMO_SIZE", 0)
    assert fxsum.analyze(model, args=args, kwargs=kwargs, **options) == expected


@each_case
def test_trace_is_a_sound_graph(case):
    model, args, kwargs = case.build()
    traced = fxsum.trace(model, args=args, kwargs=kwargs)
    traced.graph.lint()
    sums, report = node_sums(traced), fxsum.analyze(model, args=args, kwargs=kwargs)
    assert sums == {name: getattr(report, name) for name in sums}
    assert sums["params"] == case.params and case.macs in (None, sums["macs"])
    described = tree_leaves(list(traced.graph.nodes)[-1].meta["tensor_meta"], is_metadata)
    assert next((tuple(leaf.shape) for leaf in described if is_metadata(leaf)), None) == case.out


def test_views_and_in_place_results_take_no_bytes():
    model, args, _ = CASES["inplace_and_views"].build()
    assert fxsum.analyze(model, *args).activation_bytes == 512


def test_bytes_follow_the_dtype():
    model, args, _ = CASES["mixed_half_precision"].build()
    assert fxsum.analyze(model, *args).param_bytes == 512
