"""The fx graph is the record of a run, and the networkx DAG the store of a report."""

import copy
import dataclasses

import networkx as nx
import pytest
import torch
from torch import nn
from torch.fx.passes.shape_prop import ShapeProp

import fxsum
from fxsum import pipeline
from fxsum._utils.isolation import isolated
from fxsum.assembly.nodes import assemble
from fxsum.costs.annotation import annotate
from fxsum.costs.registry import Prices
from fxsum.model.inputs import Arguments
from fxsum.plans.checking import checked
from fxsum.shape_prop.propagation import Propagator
from tests.reference import Fn


def net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 36, 5))


def test_shape_prop_runs_each_operation(monkeypatch):
    targets, run_node = [], Propagator.run_node
    monkeypatch.setattr(
        Propagator,
        "run_node",
        lambda self, node: targets.append(node.target) or run_node(self, node),
    )
    traced = fxsum.trace(net(), (2, 3, 8, 8))
    assert issubclass(Propagator, ShapeProp)
    assert targets == [node.target for node in traced.graph.nodes if node.op.startswith("call")]
    assert len(targets) == 4


def test_propagate_works_on_a_finished_graph():
    traced = fxsum.trace(net(), (2, 3, 8, 8))
    assert Propagator(traced).propagate(torch.empty(7, 3, 8, 8, device="meta")).shape == (7, 5)
    assert list(traced.graph.nodes)[-2].meta["tensor_meta"].shape == (7, 5)


def halved(x):
    return x / 2


def test_a_nodes_record():
    model = Fn(lambda self, x: halved(self.layer(x)), layer=nn.Linear(8, 4), spare=nn.Linear(3, 1))
    traced = copy.deepcopy(fxsum.trace(model, (2, 8)))
    records = {node.name: node.meta["fxsum"] for node in traced.graph.nodes}
    linear, division = records["linear"], records["div"]
    assert (linear.module, linear.params, linear.macs, linear.activation_bytes) == (
        "layer",
        36,
        64,
        32,
    )
    assert (division.flops, division.place[:3]) == (
        8,
        ("halved", __file__, halved.__code__.co_firstlineno + 1),
    )
    assert (records["spare_weight"].params, records["spare_bias"].params) == (3, 1)


def test_a_trace_is_frozen_and_can_be_measured_twice():
    options = checked({"mode": "train", "optimizer": "adam"})
    arguments = Arguments((fxsum.Spec((2, 3, 8, 8)),), {})
    trace = isolated(pipeline.Analyst().trace)(net(), arguments, options)
    expected = fxsum.analyze(net(), (2, 3, 8, 8), mode="train", optimizer="adam")
    for _ in range(2):
        assert fxsum.Report(assemble(trace, options.settings)) == expected
        annotate(trace, Prices())
    with pytest.raises(dataclasses.FrozenInstanceError):
        trace.calls = ()


@pytest.mark.parametrize(
    ("function", "widths"),
    [
        (lambda x: torch.cat(x.split([1, 3], 1)[::-1], 1), [3, 1]),
        (lambda x: torch.cat(x.chunk(2, 1), 1), [2, 2]),
        (lambda x: (y := x + 1) * y, [4]),
    ],
    ids=["unlike", "alike", "the same twice"],
)
def test_an_edge_has_every_tensor(function, widths, tmp_path):
    fxsum.analyze(function, (2, 4)).save(tmp_path / "report.json")
    for report in fxsum.analyze(function, (2, 4)), fxsum.load(tmp_path / "report.json"):
        edge = report.graph.edges[1, 2]
        assert [tensor.shape for tensor in edge["tensors"]] == [(2, width) for width in widths]
        assert edge["tensor"].shape == (2, widths[0])


def test_an_edit_of_the_graph_reaches_every_sum(tmp_path):
    report = fxsum.analyze(nn.Sequential(nn.Linear(8, 4)), (2, 8), mode="train")
    assert (report.macs, report.modules["0"].macs, report.training.backward_macs) == (64, 64, 64)
    report.graph.nodes[1]["macs"] += 36
    report.graph.add_node(1, backward_macs=7)
    report.save(tmp_path / "edited.json")
    for edited in report, fxsum.load(tmp_path / "edited.json"):
        assert edited.macs == edited.modules["0"].macs == edited.records()[0]["macs"] == 100
        assert edited.training.backward_macs == 7


def test_an_edit_after_a_view_reaches_a_copy_that_shares_the_graph():
    report = fxsum.analyze(nn.Linear(8, 4), (2, 8))
    twin = copy.copy(report)
    assert "64 MACs" in str(twin)
    report.graph.nodes[1]["macs"] = 100
    assert "100 MACs" in str(twin)


def test_a_view_of_a_graph_that_lost_a_node_is_refused():
    report = fxsum.analyze(nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2)), (2, 8))
    report.graph.remove_node(1)
    assert report.macs == 2 * 4 * 2
    with pytest.raises(fxsum.FxsumError, match=r"graph\.copy"):
        str(report)


def test_the_dag_is_as_networkx_would_build_it():
    graph = fxsum.analyze(nn.TransformerEncoderLayer(8, 2), (3, 8)).graph
    rebuilt = nx.DiGraph()
    rebuilt.add_nodes_from(graph.nodes(data=True))
    rebuilt.add_edges_from(graph.edges(data=True))
    assert graph.number_of_edges() > 20
    assert (graph.pred, graph.succ, graph.nodes) == (rebuilt.pred, rebuilt.succ, rebuilt.nodes)


@pytest.mark.parametrize(
    "name", ['12" wafer', "a\\b", "two\nlines", "class", "graph", "meta", "ﬁt", "a-b"]
)
def test_trace_takes_any_name(name):
    model = nn.Sequential()
    model.add_module(name, nn.Linear(4, 2))
    assert fxsum.trace(model, (3, 4))(torch.empty(3, 4, device="meta")).shape == (3, 2)
