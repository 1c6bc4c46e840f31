"""Reports that commits 24f1539 and 55d4211 saved open whole, in every view."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

import fxsum
from fxsum.cli import main
from fxsum.dag.kernels import Attention, Collective, Convolution, Product, Recurrence, Rows
from fxsum.views.files import FORMATS

SAVED = Path(__file__).with_name("saved")
OLD = sorted(SAVED.glob("version1*.json"))


@pytest.mark.parametrize("path", OLD, ids=lambda path: path.stem)
def test_every_view(path, tmp_path):
    report, saved = fxsum.load(path), json.loads(path.read_text())
    assert saved["version"] == 1
    assert {name: getattr(report, name) for name in saved["totals"]} == saved["totals"]
    for name, figure in (saved["training"] or {}).items():
        assert getattr(report.training, name) == figure
    for suffix in FORMATS.keys() - {"pickle", "trace.json"}:  # which need events and kernels
        report.save(tmp_path / f"report.{suffix}")
    assert fxsum.load(tmp_path / "report.json") == report
    assert f"{report.params:,}" in report._repr_html_()
    assert report.plot("params")._repr_png_()
    assert fxsum.compare(path).records()[0]["macs"] == saved["totals"]["macs"]
    assert not fxsum.diff(path, tmp_path / "report.json").changed
    assert main([str(path), "--table"]) == 0
    if report.macs is None:
        assert report.on("h100").estimate.fits
    else:
        with pytest.raises(fxsum.FxsumError, match=r"fxsum 0\.1 saved"):
            report.on("h100")


@pytest.mark.parametrize("path", sorted(SAVED.glob("version2*.json")), ids=lambda path: path.stem)
def test_version_2_keeps_every_figure(path, tmp_path):
    report, saved = fxsum.load(path), json.loads(path.read_text())
    assert saved["version"] == 2
    assert {name: getattr(report, name) for name in saved["totals"]} == saved["totals"]
    for part in filter(saved.get, ("peak", "training", "generation", "estimate")):
        assert asdict(getattr(report, part)).items() >= saved[part].items()
    for suffix in FORMATS.keys() - {"pickle", "trace.json", "png", "pdf"}:
        report.save(tmp_path / f"report.{suffix}")
    assert fxsum.load(tmp_path / "report.json") == report
    assert report.diagram(style="paper").source and isinstance(report.advice, list)
    assert report.plot("memory")._repr_png_() and report.on("h100").estimate.seconds > 0


def test_the_kernels_of_version_2_get_their_details(tmp_path):
    data = json.loads((SAVED / "version2.json").read_text())
    window = {"window": 9, "layout": "flat", "weight_format": ""}
    common = {"dtype": "float16", "macs": 512, "flops": 0, "read_bytes": 64, "written_bytes": 8}
    old = {
        ("convolution", "convolution", 2, 49, 16, 72): Convolution(2, 49, 16, 8, 9, "tf32"),
        ("attention", "attention", 4, 4, 4, 8): Attention(4, 1, 1, 4, 4, 8, 8, True, False, 0.5),
        ("all_reduce", "collective", 2, 8, 1, 1): Collective("all_reduce", 64, 2, 8, True, True),
        ("_allgather_base", "collective", 2, 2, 0): Collective("all_gather", 64, 2, 2),
        ("recurrent", "recurrent", 1, 2, 32, 8): Recurrence(9, 2, 32, 8, "tf32"),
        ("_grouped_mm", "linear", 2, 4, 8, 8): Product(2, 4, 8, 8, is_grouped=True),
        ("_softmax", "normalization", 4, 8): Rows(4, 8),
    }
    node = next(node for node in data["nodes"] if node["kernels"])
    node["kernels"] = [len(data["kernels"]) + at for at in range(len(old))]
    for name, family, *shape in old:
        data["kernels"].append({"name": name, "family": family, "shape": shape} | common | window)
    (tmp_path / "report.json").write_text(json.dumps(data))
    report = fxsum.load(tmp_path / "report.json")
    kernels = report.graph.nodes[data["nodes"].index(node)]["kernels"]
    assert [kernel.detail for kernel in kernels] == list(old.values())
    estimate = report.on("h100").estimate
    assert estimate.seconds > 0 and estimate.mfu is None  # its recomputation was not kept
