import json
import os
import shlex
import subprocess
import sys
from typing import NamedTuple

import pytest

from fxsum.cli import main

MODELS = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, width=16, classes=10, act="relu"):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 3, padding=1)
        self.act = {"relu": nn.ReLU, "gelu": nn.GELU}[act]()
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.act(self.conv(x)).mean((2, 3)))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 32)
        self.head = nn.Linear(32, 1000)

    def forward(self, ids, mask=None, project=True):
        x = self.embed(ids)
        x = x if mask is None else x * mask.unsqueeze(-1)
        return self.head(x) if project else x


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        x = self.fc(x)
        return x if x.sum() > 0 else self.fc(x)


class Quitting(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        raise SystemExit(0)


def linear():
    return nn.Linear(100, 50)


def normed():
    return nn.Sequential(nn.Linear(100, 50), nn.BatchNorm1d(50))


instance = Net(width=4)
"""


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def data(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def totals(self):
        return self.data["totals"]

    @property
    def error(self):
        """The one message of a refusal."""
        assert (self.status, self.out) == (2, "")
        assert self.err.startswith("fxsum: error: ") and self.err.count("fxsum: ") == 1
        assert "Traceback" not in self.err
        return self.err


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, with a models.py in it."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models.py").write_text(MODELS)
    return tmp_path


@pytest.fixture
def command(capsys):
    """Runs a command line through `main`."""

    def run(line):
        capsys.readouterr()
        return Ran(main(shlex.split(line)), *capsys.readouterr())

    return run


@pytest.fixture
def process():
    """Runs a command line, or with `code` a script, in a new interpreter."""

    def run(line, code=None, **variables):
        start = ["-m", "fxsum"] if code is None else ["-c", code]
        done = subprocess.run(
            [sys.executable, *start, *shlex.split(line)],
            capture_output=True,
            encoding="utf-8",
            env=os.environ | {"PYTHONIOENCODING": "utf-8"} | variables,
            timeout=300,
        )
        return Ran(done.returncode, done.stdout, done.stderr)

    return run
