"""The docs' code runs and prints what they show, their links lead somewhere, and examples run."""

import re
import runpy
import shlex
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from fxsum.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)
MODELS = """\
from torch import nn


def Net():
    return nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.ReLU(), nn.Flatten(), nn.Linear(1568, 10))


def Decoder():
    block = nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True)
    blocks = nn.TransformerEncoder(block, 24)
    return nn.Sequential(nn.Embedding(32000, 4096), blocks, nn.Linear(4096, 32000))
"""
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def trimmed(text):
    return [line.rstrip() for line in text.strip().splitlines()]


@each_page
def test_code_prints_what_is_shown(page, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code, shown in BLOCK.findall(page.read_text(encoding="utf-8")):
        exec(code, namespace)
        printed = capsys.readouterr().out
        assert not shown or trimmed(printed) == trimmed(shown)


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/how-to/*.md")), ids=lambda page: page.name)
def test_the_commands_of_a_how_to(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(MODELS)
    text = page.read_text("utf-8").replace("\\\n", "")
    lines = re.findall(r"^fxsum (.*)", text, re.MULTILINE)
    assert lines
    for own in re.findall(r"`(models\.py:[^`]*)`", text):  # which may stand in for the library's
        lines += [line.replace("transformers:llama", own) for line in lines]
    for line in lines:
        assert main(shlex.split(line, comments=True)) == 0, capsys.readouterr().err


def test_every_example_is_linked():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    names = [path.name for path in (ROOT / "examples").glob("*.*")]
    assert [name for name in names if f"examples/{name})" not in text] == []


@each_page
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("demo", "70,553,706,496"),
        ("paper_figure", "86.6     17.6"),
        ("huge_model", "12.9 G active"),
        ("finetuning_plan", "GiB, does not fit\nLoRA, checkpointed   15.3 GiB, fits"),
        ("serving_plan", "bf16: 43 requests"),
        ("cluster_plan", "layouts on 32 × h100, by estimate"),
        ("shape_bug", "head (Linear) expects 4096 features and got 8×3600"),
        ("own_pass", "stage 2: 3"),
        ("custom_operation", "1.05 M MACs"),
    ],
)
def test_example(name, expected, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert expected in capsys.readouterr().out


def test_the_notebook():
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300).execute()
    assert int(notebook.cells[-1].outputs[0]["data"]["text/plain"]) > 64
