import re

import nbclient
import nbformat

from tests.views.models import stack


def test_a_report_appears_once_in_a_real_notebook():
    sources = [
        "import fxsum; from torch import nn\n"
        "model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), nn.Linear(4, 2))",
        "fxsum.summary(model, (1, 4))",
        "report = fxsum.summary(model, (1, 4))",
        "report",
        "fxsum.analyze(model, (1, 4))",
        "report.show(depth=1)",
        "report.diagram()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(notebook, timeout=120).execute()
    for cell in notebook.cells[1:-1]:
        (output,) = cell.outputs
        assert "<details" in output.data["text/html"]
        assert "Parameters" in output.data["text/plain"]
    assert "<details open" not in notebook.cells[-2].outputs[0].data["text/html"]
    assert "<svg" in notebook.cells[-1].outputs[0].data["image/svg+xml"]


def test_every_style_is_scoped_and_there_is_no_script():
    html = stack([16] * 3)._repr_html_()
    (style,) = re.findall(r"<style>(.*?)</style>", html, re.S)
    rules = re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/", "", style))
    selectors = [selector.strip() for rule in rules for selector in rule.split(",")]
    assert selectors
    assert all(selector.startswith(".fxsum-report") for selector in selectors)
    assert "<script" not in html
