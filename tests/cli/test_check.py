"""`fxsum check`, `fxsum profile` and `--watch`."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from fxsum.cli import main, watching

CODE = """\
import torch.nn.functional as F
from torch import nn
from sizes import WIDTH

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.norm = nn.Linear(16, WIDTH), nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return F.dropout(self.norm(self.a(x)))
"""
NET = ["net.py:Net", "-i", "8x16"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(CODE)
    Path("sizes.py").write_text("WIDTH = 4")


def test_a_mistake_fails_and_advice_does_not(capsys):
    assert main(["check", *NET]) == 1
    printed = capsys.readouterr().out
    assert "dropout-in-eval  net.py:11" in printed and "bias-before-norm  net.py:11 in a" in printed
    assert main(["check", *NET, "--ignore", "dropout-in-eval", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["notes"], [each["saved_bytes"] for each in found["advice"]]) == ([], [4 * 4])


def test_a_saved_report(capsys):
    assert main([*NET, "-o", "net.json"]) == 0
    assert "fxsum check has the details" in capsys.readouterr().out
    assert main(["check", "net.json"]) == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check", *NET, "--ignore", "discard"], "discarded"),
        (["check", "net.py:Net"], "Pass an input"),
        (["torchvision:resnet18", "--watch"], "in a file"),
        (["profile", *NET, "--train", "--lora", "4"], "cannot take --lora"),
    ],
)
def test_bad_input(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err


def test_profile_runs_random_weights(capsys):
    assert main(["profile", *NET, "--train", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["measured"]["peak_bytes"] > 4 * (16 * 4 + 8 * 16)


def test_watch_outlives_an_error_and_sees_a_neighbour(monkeypatch, capsys):
    edits = [("net.py", "oops("), None, ("net.py", CODE), ("sizes.py", "WIDTH = 32")]

    def sleep(seconds):
        if not edits:
            raise KeyboardInterrupt
        if edit := edits.pop(0):
            Path(edit[0]).write_text(edit[1])

    monkeypatch.setattr(watching, "time", SimpleNamespace(sleep=sleep))
    assert main([*NET, "--watch"]) == 130
    printed, said = capsys.readouterr()
    assert "SyntaxError" in said and said.count("watching net.py") == 3
    assert printed.index("8×4 ") < printed.index("8×32 ")


def test_every_format_has_the_findings(capsys):
    status = main(["check", *NET, "--markdown", "-o", "found.txt", "-o", "found.json"])
    table, found = capsys.readouterr().out, json.loads(Path("found.json").read_text())
    codes = [each["code"] for each in found["notes"] + found["advice"]]
    assert status == 1 and codes
    assert all(f"| {code} |" in table and code in Path("found.txt").read_text() for code in codes)


def test_a_misspelt_job(capsys):
    assert main(["serve", "net.py:Net"]) == 2
    assert "Did you mean 'serving'" in capsys.readouterr().err
