import csv
import html
import os
import re

import pandas as pd
import pytest
from markdown_it import MarkdownIt

import fxsum
from tests.views.models import AWKWARD_NAMES, awkwardly_named, block_params, stack

SUFFIXES = ["json", "csv", "md", "tex", "txt", "html", "dot", "svg", "png", "pdf"]


def saved(report, path, **options):
    report.save(path, **options)
    return path.read_text(encoding="utf-8")


def test_pandas_takes_the_records_and_the_csv(tmp_path):
    report = stack([16] * 3)
    report.save(tmp_path / "rows.csv")
    for frame in (pd.DataFrame(report.records()), pd.read_csv(tmp_path / "rows.csv")):
        assert frame.params.sum() == 40 + 3 * block_params() + 27
        assert frame.set_index("module").macs["blocks.2.up"] == 2 * 8 * 16
        assert frame.share.sum() == pytest.approx(1)


def test_a_folded_record_is_for_all_its_repeats():
    records = stack([16] * 3).records(fold=True, columns=["params"])
    assert records[2] == {
        "module": "blocks.0.up",
        "type": "Linear",
        "operation": "linear",
        "count": 3,
        "params": 3 * 144,
    }


def test_names_in_csv_are_no_formulas(tmp_path):
    rows = csv.DictReader(saved(awkwardly_named(), tmp_path / "a.csv").splitlines())
    expected = [f"'{name}" if name.startswith("=") else name for name in AWKWARD_NAMES]
    assert [row["module"] for row in rows] == expected


def test_names_in_markdown_stay_text(tmp_path):
    page = (
        MarkdownIt("commonmark").enable("table").render(saved(awkwardly_named(), tmp_path / "a.md"))
    )
    firsts = re.findall(r"<tr>\n<td[^>]*>(.*)</td>", page)[:-1]
    assert not any("<" in cell for cell in firsts)
    assert list(map(html.unescape, firsts)) == AWKWARD_NAMES


def test_latex_is_booktabs_and_names_stay_text(tmp_path):
    tex = saved(awkwardly_named(), tmp_path / "a.tex")
    body = tex[tex.index(r"\toprule") : tex.index(r"\bottomrule")]
    assert r"{[}red{]}\_\&\%\$\#\{\}\textasciitilde{}\textasciicircum{}" in body
    assert not re.search(r'(?<!\\)[%#_]|[<>|"^~×·]', body)
    assert {len(re.findall(r"(?<!\\)&", row)) for row in body.splitlines() if "&" in row} == {6}


def test_text_is_the_summary(tmp_path):
    report = stack([16] * 3)
    assert saved(report, tmp_path / "a.TXT") == f"{report}\n"
    assert "norm" not in saved(report, tmp_path / "a.txt", depth=1).split("Parameters")[0]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_save_leaves_the_old_file_whole(suffix, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / f"report.{suffix}"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(fxsum.FxsumError, match="No space left"):
        stack([16]).save(path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_saving_keeps_a_link_and_the_permissions(tmp_path):
    real, link = tmp_path / "real.txt", tmp_path / "link.txt"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    stack([16]).save(link)
    assert link.is_symlink()
    assert real.read_text(encoding="utf-8").startswith("Stack")
    assert real.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("report.xlsx", {}, r"\.json, \.csv"),
        ("report", {}, "does not name a format"),
        ("missing/report.csv", {}, "folder that exists"),
        ("report.json", {"depth": 2}, "no option 'depth'"),
        ("report.svg", {"columns": ["macs"]}, "no option 'columns'"),
    ],
)
def test_bad_saves_say_what_to_pass(name, options, message, tmp_path):
    with pytest.raises(fxsum.FxsumError, match=message):
        stack([16]).save(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
