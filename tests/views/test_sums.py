"""Every view's rows add up to the report's totals, whatever the model."""

import xml.etree.ElementTree as ET
from itertools import pairwise

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsum
from fxsum.report import measurements_of
from fxsum.views.diagram.flow import Flow
from fxsum.views.diagram.streams import Streams
from fxsum.views.options import View
from fxsum.views.outline.hierarchy import Outline
from fxsum.views.outline.parts import AT
from fxsum.views.outline.repeats import repeats
from tests.cases import CASES
from tests.views.models import Block, Stack, boxes, failed_halfway, laid_out


def figures_of(report):
    names = ["params", "trainable_params", "param_bytes"]
    names += [] if report.macs is None else ["macs", "flops", "activation_bytes"]
    return {name: getattr(report, name) for name in names}


def check_tree(tree, totals):
    """Read the printed tree back: each open row is the sum of the rows under it."""
    lines = tree.splitlines()
    end = next(at for at, line in enumerate(lines) if set(line) == {"─"})

    def numbers(line):
        words = line.split()[-len(totals) :]
        return [0 if word in ("·", "shared") else int(word.replace(",", "")) for word in words]

    assert numbers(lines[end + 1]) == list(totals.values())
    open_rows = [(-1, list(totals.values()), [])]
    for line in [*lines[1:end], None]:
        label = (line or "").lstrip("│├└─ ")
        level = (len(line) - len(label)) // 3 if line else -1
        if label.startswith("each "):
            _, whole, children = open_rows.pop()
            count = int(label.split()[2]) if label.startswith("each of") else None
            assert (
                [n * count for n in numbers(line)] == whole
                if count
                else numbers(line)[0] == whole[0]
            )
            open_rows.append((level - 1, numbers(line), children))
            continue
        while open_rows and open_rows[-1][0] >= level:
            _, whole, children = open_rows.pop()
            assert not children or list(map(sum, zip(*children, strict=True))) == whole
        if line:
            open_rows[-1][2].append(numbers(line))
            open_rows.append((level, numbers(line), []))


def check_sums(report):
    totals = figures_of(report)
    for options in ({}, {"depth": 0}, {"depth": 2}, {"fold": False}, {"sort": "params"}):
        check_tree(report.tree(columns=list(totals), rounded=False, **options), totals)
        records = report.records(**{"fold": True, **options})
        assert {name: sum(record[name] for record in records) for name in totals} == totals
    measurements = measurements_of(report)
    flow = Flow(Outline(measurements, by_flow=True), Streams(measurements))
    for view in (View(), View(depth=2)):
        rows = [row for box in flow.for_view(view) for row in box.rows]
        for name in ("params", "macs"):
            assert sum(row.in_all[AT[name]] for row in rows) == totals.get(name, 0)


@pytest.mark.parametrize("name", CASES)
def test_awkward_models_in_every_view(name, tmp_path):
    model, args, kwargs = CASES[name].build()
    for report in (fxsum.analyze(model, args=args, kwargs=kwargs), fxsum.analyze(model)):
        check_sums(report)
        ET.fromstring(report.diagram().pipe(format="svg"))
        for suffix in ("json", "csv", "md", "tex", "txt"):
            report.save(tmp_path / f"report.{suffix}")
        assert fxsum.load(tmp_path / "report.json") == report
        for module in report.modules:
            assert report.tree(focus=module)
            assert report.diagram(focus=module).source
        assert "fxsum-report" in report._repr_html_()


def test_a_partial_report_in_every_view(tmp_path):
    report = failed_halfway()
    check_sums(report)
    assert "Partial" in laid_out(report.diagram()).graph["caption"]
    report.save(tmp_path / "partial.html")
    report.save(tmp_path / "partial.json")
    assert fxsum.load(tmp_path / "partial.json") == report


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def assemble(plan, shared):
    if plan == "shared":
        return shared
    if plan == "tied":
        block = Block()
        block.up.weight = shared.up.weight
        return block
    if plan == "spare":
        block = Block()
        block.spare = nn.Linear(2, 2)
        return block
    if isinstance(plan, str):
        return {"linear": nn.Linear(8, 8), "relu": nn.ReLU(), "same": nn.Identity()}[plan]
    container, parts, count = plan
    return container(*(assemble(part, shared) for _ in range(count) for part in parts))


plans = st.recursive(
    st.sampled_from(["shared", "tied", "spare", "linear", "relu", "same"]),
    lambda inner: st.tuples(
        st.sampled_from([nn.Sequential, Residual]),
        st.lists(inner, min_size=1, max_size=3),
        st.integers(1, 4),
    ),
    max_leaves=5,
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(plans, min_size=1, max_size=3), st.sampled_from(["eval", "train"]))
def test_random_models(plan, mode):
    shared = Block()
    model = Stack([assemble(part, shared) for part in plan])
    report = fxsum.analyze(model, (2, 4), mode=mode)
    check_sums(report)
    check_sums(fxsum.analyze(model))
    if report.training:
        records = report.records(fold=True)
        assert sum(row["backward_macs"] for row in records) == report.training.backward_macs
    graph = laid_out(report.diagram())
    assert nx.has_path(graph, boxes(graph, "x ")[0], boxes(graph, "output")[0])
    assert max(graph.graph["size"]) <= 2000


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.integers(0, 2), max_size=40))
def test_repeats_cover_a_sequence_and_are_true(keys):
    found = list(repeats(keys, lambda start, period: 2))
    assert [key for at, period, count in found for key in keys[at : at + period] * count] == keys
    singles = [(at, keys[at]) for at, _, count in found if count == 1]
    assert not any(b - a == 1 and x == y for (a, x), (b, y) in pairwise(singles))
