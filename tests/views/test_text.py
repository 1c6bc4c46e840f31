import io
import os
import re
import subprocess
import sys

import pytest
import torch
from rich.cells import cell_len
from torch import nn

import fxsum
from tests.views.models import (
    AWKWARD_NAMES,
    Block,
    Stack,
    awkwardly_named,
    block_params,
    failed_halfway,
    stack,
)

EXACT = {"columns": ["params", "macs"], "rounded": False}
BLOCK_MACS = 2 * 2 * 8 * 16


def line_with(text, start):
    (line,) = [line for line in text.splitlines() if line.lstrip("│├└─ ").startswith(start)]
    return line


def figures(line):
    return [0 if word == "·" else int(word.replace(",", "")) for word in line.split()[-2:]]


def test_a_run_is_opened_once_with_figures_for_all_and_for_each():
    tree = stack([16] * 5).tree(**EXACT)
    assert "Block ×5" in line_with(tree, "blocks.0-4")
    assert figures(line_with(tree, "blocks.0-4")) == [5 * block_params(), 5 * BLOCK_MACS]
    assert figures(line_with(tree, "each of 5")) == [block_params(), BLOCK_MACS]
    assert figures(line_with(tree, "up")) == [8 * 16 + 16, 2 * 8 * 16]
    assert "(function)" in line_with(tree, "add")


def test_alternating_blocks_fold():
    tree = stack([16, 32] * 6).tree(**EXACT)
    assert "×6" in line_with(tree, "blocks.0-11")
    assert figures(line_with(tree, "each of 6"))[0] == block_params(8, 16) + block_params(8, 32)


def test_runs_fold_inside_a_period():
    tree = stack([16, 16, 16, 32] * 3).tree()
    assert "×3" in line_with(tree, "blocks.0-11")
    assert "×3" in line_with(tree, "blocks.0-2")


def test_blocks_that_differ_stay_apart():
    assert "Block ×" not in stack([16, 17, 18]).tree()
    model = Stack([Block(), Block(), Block()])
    model.blocks[0].requires_grad_(False)
    assert "×2" in line_with(fxsum.analyze(model, (2, 4)).tree(), "blocks.1-2")


def test_a_module_called_in_a_loop_counts_its_weights_once():
    tree = fxsum.analyze(Stack([Block()] * 7), (2, 4)).tree(**EXACT)
    assert figures(line_with(tree, "blocks.0")) == [block_params(), 7 * BLOCK_MACS]
    assert "weights shared" in line_with(tree, "each call")


def test_a_tied_weight_is_marked():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False))
    model[1].weight = model[0].weight
    assert "shared" in line_with(fxsum.analyze(model, (1, 3)).tree(), "1")


def test_an_uncalled_module_has_a_row():
    model = Block()
    model.spare = nn.Linear(3, 3)
    line = line_with(fxsum.analyze(model, (2, 8)).tree(**EXACT), "spare")
    assert "not called" in line
    assert figures(line) == [12, 0]


def test_depth_fold_focus_and_sort():
    report = stack([16, 16, 64])
    assert "norm" not in report.tree(depth=1)
    assert report.tree(fold=False).count("LayerNorm") == 3
    focused = report.tree(focus="blocks.2", **EXACT)
    assert "embed" not in focused
    assert figures(line_with(focused, "Total"))[0] == block_params(8, 64)
    assert report.tree(sort="params").splitlines()[1].startswith("blocks.2")


def test_columns():
    report = fxsum.analyze(nn.Sequential(nn.Conv2d(3, 4, (3, 5)), nn.ReLU()), (1, 3, 8, 8))
    tree = report.tree(columns=["input", "kernel", "weight", "trainable_params", "share"])
    assert line_with(tree, "0").split()[2:7] == ["1×3×8×8", "3×5", "4×3×3×5", "184", "100%"]


def test_the_table_lists_operations_as_they_ran():
    lines = stack([16]).table().splitlines()[1:-2]
    operations = [re.split(r"\s{2,}", line)[2] for line in lines]
    assert operations == ["linear", "layer_norm", "linear", "gelu", "linear", "add", "linear"]


def test_unlike_layers_beyond_a_screen_share_rows():
    model = nn.Sequential(*(nn.Linear(size, size + 1) for size in range(1, 301)))
    report = fxsum.analyze(model, (1, 1))
    assert 40 < len(str(report).splitlines()) <= 60
    rows = report.tree(**EXACT).splitlines()[1:-2]
    assert sum(figures(row)[0] for row in rows) == sum((n + 1) ** 2 for n in range(1, 301))


def test_a_model_nested_200_deep(tmp_path):
    model = nn.Linear(4, 4)
    for _ in range(200):
        model = nn.Sequential(nn.Linear(4, 4), model)
    report = fxsum.analyze(model, (1, 4))
    assert len(str(report).splitlines()) <= 60
    assert report.tree(fold=False).count("Linear") == 201
    assert report.diagram(fold=False).source.count("Linear") == 201
    report.save(tmp_path / "deep.json")
    assert fxsum.load(tmp_path / "deep.json") == report


def test_totals_show_what_applies_and_nothing_else():
    bare = str(fxsum.analyze(Stack([Block()])))
    assert "Parameters" in bare
    assert not re.search("MACs|Peak|Compute|Output", bare)
    inference = str(stack([16]))
    assert "Peak" in inference
    assert not re.search("Backward|Training|cache|token|estimate|exact|buffers|Note", inference)
    training = str(stack([16], mode="train", optimizer="adamw"))
    assert "adamw state" in training
    assert "estimate" not in training
    sharded = str(stack([16], mode="train", optimizer="adamw", devices=4, sharding="fsdp"))
    assert "estimate for one of 4 devices with fsdp" in sharded


class Steered(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y if y.sum() > 0 else -y


def test_inexactness_is_plain_and_notes_are_bounded():
    model = nn.Sequential(*(Steered(size, size + 1) for size in range(1, 80)))
    report = fxsum.analyze(model, (1, 1))
    lines = str(report).splitlines()
    assert lines[1].startswith("Not exact")
    assert any(line.startswith("Inexact") for line in lines)
    assert len(lines) <= 60
    for view in (report.tree(), report.table(), report._repr_html_(), repr(report)):
        assert "not exact" in view.lower()


def test_a_partial_report_says_so():
    assert str(failed_halfway()).splitlines()[1].startswith("Partial")


@pytest.mark.parametrize("width", [40, 60, 80, 120])
def test_it_fits_the_width(width, capsys):
    awkwardly_named().show(width=width)
    stack([16] * 3, mode="train", optimizer="adam").show(width=width)
    assert max(map(cell_len, capsys.readouterr().out.splitlines())) <= width


def test_names_stay_text_and_columns_stay_aligned():
    tree = awkwardly_named().tree(columns=["params"])
    assert all(name in tree for name in AWKWARD_NAMES)
    assert len(set(map(cell_len, tree.splitlines()))) == 1


def test_control_characters_are_spelled_out():
    model = nn.Sequential()
    model.add_module("a\x1b[31m\nb", nn.Linear(2, 2))
    assert r"a\x1b[31m\nb" in str(fxsum.analyze(model, (1, 2)))


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_ascii_where_the_encoding_needs_it(encoding, monkeypatch):
    out = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", out)
    for report in (awkwardly_named(), stack([16] * 3)):
        report.show()
        print(report, report.table())
    out.flush()
    assert "Block x3" in out.buffer.getvalue().decode("ascii")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "no_color", "coloured"),
    [(Terminal, "", True), (Terminal, "1", False), (io.StringIO, "", False)],
)
def test_colour_only_on_a_terminal(stream, no_color, coloured, monkeypatch):
    report = awkwardly_named()
    monkeypatch.setattr(os, "environ", {"TERM": "xterm", "COLUMNS": "100", "NO_COLOR": no_color})
    monkeypatch.setattr(sys, "stdout", stream())
    report.show()
    shown = sys.stdout.getvalue()
    assert ("\x1b" in shown) == coloured
    assert "[red]" in shown
    if stream is Terminal:
        assert max(map(cell_len, re.sub(r"\x1b\[[\d;]*m", "", shown).splitlines())) <= 100


def test_summary_prints_the_report_and_repr_is_one_line(capsys):
    report = fxsum.summary(nn.Linear(4, 2), (3, 4))
    assert capsys.readouterr().out == f"{report}\n"
    assert repr(report) == "<Report of Linear: 10 params, 24 MACs>"


def test_a_function_has_rows():
    report = fxsum.analyze(lambda a, b: torch.cat([a @ b, a]), (4, 4), (4, 4))
    assert figures(line_with(report.tree(**EXACT), "matmul")) == [0, 64]
    assert line_with(report.tree(), "cat")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dept": 2}, "Did you mean 'depth'"),
        ({"depth": -1}, "whole number"),
        ({"depth": True}, "whole number"),
        ({"fold": "no"}, "True or False"),
        ({"focus": "block.0"}, "Did you mean 'blocks.0'"),
        ({"focus": "up"}, "Did you mean 'blocks.0.up'"),
        ({"focus": nn.ReLU()}, "qualified name"),
        ({"columns": "params"}, "not a list"),
        ({"columns": ["param"]}, "Did you mean 'params'"),
        ({"columns": ["saved_bytes"]}, 'mode="train"'),
        ({"sort": "output"}, "no choice for sort"),
        ({"width": 3}, "40 or more"),
        ({"heat": "macs"}, "no option 'heat'"),
    ],
)
def test_bad_options_say_what_to_pass(options, message):
    with pytest.raises(fxsum.FxsumError, match=message):
        stack([16]).tree(**options)


def test_text_of_a_saved_report_imports_nothing_heavy(tmp_path):
    stack([16] * 3).save(tmp_path / "r.json")
    code = (
        "import sys, fxsum; r = fxsum.load(sys.argv[1]); r.show(); r.table(); str(r); r.records();"
        "assert not {'torch', 'rich', 'graphviz'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "r.json"], check=True)
