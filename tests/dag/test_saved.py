import json
import pickle
from pathlib import Path

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fxsum
from fxsum.dag.saved import VERSION
from tests.views.models import awkwardly_named, block_params, stack

KEPT = Path(__file__).parent / "saved"


def test_a_loaded_report_is_the_report(tmp_path):
    for report in (stack([16] * 3, mode="train", optimizer="adam"), awkwardly_named()):
        report.save(tmp_path / "report.json")
        loaded = fxsum.load(str(tmp_path / "report.json"))
        assert loaded == report
        assert hash(loaded) == hash(report)
        assert nx.utils.graphs_equal(loaded.graph, report.graph)
        for name in ("inputs", "outputs", "modules", "notes", "peak", "training"):
            assert getattr(loaded, name) == getattr(report, name)
        assert str(loaded) == str(report)
        assert loaded.diagram().source == report.diagram().source


def test_equality_and_pickling():
    report = stack([16])
    assert report == stack([16]) == pickle.loads(pickle.dumps(report))
    assert report != stack([17])
    assert report != "a report"


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_version_loads(version):
    """Each holds `stack([16, 16], mode="train", optimizer="adam")`. Never write one again."""
    report = fxsum.load(KEPT / f"version{version}.json")
    assert report.params == 40 + 2 * block_params() + 27
    assert report.macs == 2 * (4 * 8 + 2 * 2 * 8 * 16 + 8 * 3)
    assert report.training.grad_bytes == 4 * report.params
    assert "Block ×2" in str(report)


def changed(**entries):
    return json.dumps(json.loads((KEPT / "version1.json").read_text()) | entries)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "", "not json"),
        (lambda: changed()[:900], "damaged"),
        (lambda: "[" * 100_000, "damaged"),
        (lambda: '{"hidden_size": 8}', "not an fxsum report"),
        (lambda: changed(version=VERSION + 1), "newer fxsum"),
        (lambda: changed(version="1"), "no format version"),
        (lambda: changed(modules=[]), "no modules"),
        (lambda: changed(edges=[[3, 1, 0]]), "backwards"),
        (lambda: changed().replace('"macs": 64', '"macs": 65'), "not the sums"),
    ],
)
def test_a_bad_file_gets_a_clear_error(make, message, tmp_path):
    (tmp_path / "bad.json").write_text(make())
    with pytest.raises(fxsum.FxsumError, match=message):
        fxsum.load(tmp_path / "bad.json")


def test_a_missing_file_and_a_wrong_argument(tmp_path):
    with pytest.raises(fxsum.FxsumError, match="Cannot read"):
        fxsum.load(tmp_path / "absent.json")
    with pytest.raises(fxsum.FxsumError, match="not a path"):
        fxsum.load(3)


def test_a_byte_order_mark_and_windows_line_ends(tmp_path):
    content = (KEPT / "version1.json").read_bytes().replace(b"\n", b"\r\n")
    (tmp_path / "windows.json").write_bytes(b"\xef\xbb\xbf" + content)
    assert fxsum.load(tmp_path / "windows.json") == fxsum.load(KEPT / "version1.json")


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.randoms(use_true_random=False), st.sampled_from([None, -1, 0, 3, 10**6, "x", [], {}]))
def test_any_damage_is_refused_or_harmless(tmp_path_factory, random, junk):
    data = holder = json.loads(changed())
    key = random.choice(["modules", "calls", "nodes", "edges", "tensors", "weights", *data])
    while isinstance(holder[key], dict | list) and holder[key] and random.random() < 0.9:
        holder = holder[key]
        key = random.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    holder[key] = junk
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_text(json.dumps(data))
    try:
        report = fxsum.load(path)
    except fxsum.FxsumError:
        return
    assert str(report) and report.table() and report.diagram().source


def without_new_fields(new, old):
    if isinstance(old, dict):
        return {name: without_new_fields(new[name], old[name]) for name in old}
    if isinstance(old, list):
        return [without_new_fields(*pair) for pair in zip(new, old, strict=True)]
    return new


def test_a_version_1_file_is_migrated_whole(tmp_path):
    old = json.loads((KEPT / "version1.json").read_text())
    fxsum.load(KEPT / "version1.json").save(tmp_path / "again.json")
    new = json.loads((tmp_path / "again.json").read_text())
    assert new["version"] == VERSION
    old["settings"]["optimizer"] = "adam-fused"  # today's name for what was measured
    for key in old.keys() - {"version"}:
        assert without_new_fields(new[key], old[key]) == old[key], key


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data["weights"].pop(0),
        lambda data: data["weights"][0].update(nbytes=1),
        lambda data: data["training"].update(param_bytes=1),
        lambda data: data["training"].update(peak_bytes=1),
        lambda data: data["training"].update(grad_bytes=10**12),
        lambda data: data.update(training=None),
    ],
)
def test_weights_and_a_step_that_contradict_the_nodes(tmp_path, damage):
    data = json.loads(Path(__file__).with_name("saved").joinpath("version2.json").read_text())
    damage(data)
    (tmp_path / "report.json").write_text(json.dumps(data))
    with pytest.raises(fxsum.FxsumError, match="is damaged"):
        fxsum.load(tmp_path / "report.json")
