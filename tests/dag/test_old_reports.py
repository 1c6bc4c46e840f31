"""Reports that commit 24f1539 saved open whole, in every view."""

import json
from pathlib import Path

import pytest

import fxsum
from fxsum.cli import main
from fxsum.views.files import FORMATS

OLD = sorted(Path(__file__).with_name("saved").glob("version1*.json"))


@pytest.mark.parametrize("path", OLD, ids=lambda path: path.stem)
def test_every_view(path, tmp_path):
    report, saved = fxsum.load(path), json.loads(path.read_text())
    assert saved["version"] == 1
    assert {name: getattr(report, name) for name in saved["totals"]} == saved["totals"]
    for name, figure in (saved["training"] or {}).items():
        assert getattr(report.training, name) == figure
    for suffix in FORMATS:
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
