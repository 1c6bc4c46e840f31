"""Saving keeps what a file is and whose it is, and a drawing has limits."""

import csv
import os

import pytest
import torch
from torch import nn

import fxsum
from fxsum._utils import limits
from tests.reference import Fn


@pytest.fixture
def report():
    return fxsum.analyze(nn.Linear(2, 2), (1, 2))


def test_a_pipe_is_written_to(report, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.md")
    with pytest.raises(fxsum.FxsumError, match="nothing is reading"):
        report.save(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        report.save(pipe)
        assert reader.read().startswith("**Linear**")
    assert pipe.is_fifo()


def test_a_read_only_file_is_refused(report, tmp_path):
    (file := tmp_path / "kept.md").write_text("kept")
    file.chmod(0o444)
    with pytest.raises(fxsum.FxsumError, match="read-only"):
        report.save(file)
    assert (file.read_text(), list(tmp_path.iterdir())) == ("kept", [file])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make another user's file")
@pytest.mark.parametrize("may_give_away", [True, False])
def test_another_users_file_stays_theirs(report, tmp_path, monkeypatch, may_give_away):
    def refuse(*arguments):
        raise PermissionError

    (file := tmp_path / "theirs.md").touch(0o666)
    os.chown(file, 1234, 5678)
    if not may_give_away:
        monkeypatch.setattr(os, "chown", refuse)
    report.save(file)
    assert (file.stat().st_uid, file.stat().st_gid) == (1234, 5678)
    assert file.read_text().startswith("**Linear**") and list(tmp_path.iterdir()) == [file]


def test_a_hard_link_stays_one(report, tmp_path):
    (file := tmp_path / "a.md").touch()
    (link := tmp_path / "b.md").hardlink_to(file)
    report.save(file)
    assert link.read_text().startswith("**Linear**")


def test_control_characters_stay_out_of_csv_and_errors(tmp_path):
    model = nn.Sequential()
    model.add_module("a\x1b[2J\r\nb\0", nn.Linear(2, 2))
    fxsum.analyze(model, (1, 2)).save(tmp_path / "rows.csv")
    with open(tmp_path / "rows.csv", newline="") as file:
        assert list(csv.reader(file))[1][0] == r"a\x1b[2J\r\nb\x00"
    with pytest.raises(fxsum.TraceError) as caught:
        fxsum.analyze(model, (1, 3))
    assert str(caught.value).startswith(r"a\x1b[2J\r\nb\x00 (Linear) expects")
    with pytest.raises(fxsum.FxsumError, match=r"\\x1b\[2J.json"):
        fxsum.load("\x1b[2J.json")


def dense(self, x):
    features = [x]
    for layer in self.layers:
        features.append(layer(torch.stack(features).sum(0)))
    return features[-1]


def test_a_dense_drawing_is_refused_before_its_layout(tmp_path):
    model = Fn(dense, layers=nn.ModuleList(nn.Linear(2, 2) for _ in range(60)))
    report = fxsum.analyze(model, (1, 2))
    for suffix in "svg", "html":
        with pytest.raises(fxsum.FxsumError, match="levels in all, past the limit"):
            report.save(tmp_path / f"net.{suffix}", fold=False, depth=3)
    with pytest.raises(fxsum.FxsumError, match="past the limit"):
        report.diagram(fold=False, depth=3).pipe("svg")
    report.save(tmp_path / "net.dot", fold=False, depth=3)
    assert [file.name for file in tmp_path.iterdir()] == ["net.dot"]


def test_a_slow_layout_is_stopped(report, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DRAWING_SECONDS", 1e-6)
    with pytest.raises(fxsum.FxsumError, match="within the limit"):
        report.save(tmp_path / "net.svg")
