"""The docs' code runs and prints what they show, their links lead somewhere, and examples run."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)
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
        ("paper_figure", "17.56 G MACs"),
        ("huge_model", "12.9 G active"),
        ("finetuning_plan", "float32 with autocast                largest batch: 0"),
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
