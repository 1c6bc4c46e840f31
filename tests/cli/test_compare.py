import csv
import json

import pytest
from torch import nn

import fxsum


def linear(inputs, outputs, **options):
    with fxsum.empty_weights():
        layer = nn.Linear(inputs, outputs, bias=False)
    return fxsum.analyze(layer, (10, inputs), **options)


def test_a_column_has_the_unit_of_its_largest_figure():
    table = fxsum.compare({"small": linear(5000, 6000), "large": linear(65_000, 74_000)})
    heading, small, large, remark = str(table).splitlines()
    assert heading.split()[2:6] == ["Params", "(G)", "MACs", "(G)"]
    assert small.split()[:4] == ["small", "10×5000", "0.0300", "0.300"]
    assert large.split()[:4] == ["large", "10×65000", "4.81", "48.1"]
    assert small.index("0.300") + 1 == large.index("48.1") + 2
    assert r"& 48.1\phantom{00} &" in table.latex()
    assert remark == "All in eval mode."


def test_figures_far_apart_have_their_own_units():
    table = fxsum.compare(linear(50, 50), linear(65_000, 74_000), columns=["macs"])
    assert [line.split()[-2:] for line in str(table).splitlines()[:3]] == [
        ["Model", "MACs"],
        ["25.0", "K"],
        ["48.1", "G"],
    ]


def test_columns_choose_and_order_every_output(tmp_path):
    table = fxsum.compare({"a": linear(4, 8)}, columns=["param_bytes", "macs"], gpu="a100")
    assert table.records() == [{"model": "a", "param_bytes": 128, "macs": 320, "exact": True}]
    assert table.markdown().startswith("| Model | Weight bytes | MACs |\n")
    assert "Times" not in str(table)
    table.save(tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split()[1] == "a,128,320,True"


@pytest.mark.parametrize(
    ("columns", "told"),
    [
        ("macs", "not a list"),
        (["mac"], "Did you mean 'macs'"),
        ([["macs"]], "no column"),
        (["seconds"], "an input and gpu"),
        (["saved_bytes"], 'mode="train"'),
    ],
)
def test_bad_columns(columns, told):
    with pytest.raises(fxsum.FxsumError, match=told):
        fxsum.compare(linear(2, 2), columns=columns)


def test_trainable_parameters_show_only_in_training():
    layer = nn.Linear(4, 4)
    layer.bias.requires_grad_(False)
    assert "Trainable" not in str(fxsum.compare(fxsum.analyze(layer, (1, 4))))
    assert "Trainable" in str(fxsum.compare(fxsum.analyze(layer, (1, 4), mode="train")))


def test_times_differing_settings_and_missing_figures():
    reports = [linear(500, 500), linear(500, 500, mode="train"), fxsum.analyze(nn.Linear(2, 2))]
    table = fxsum.compare(reports, gpu="h100")
    assert [row["seconds"] for row in table.records()] == [
        r.on("h100").estimate.seconds for r in reports
    ]
    lines = table.markdown().splitlines()
    assert "| Setting |" in lines[0] and "| Eager (µs) |" in lines[0]
    assert lines[3].startswith("| Linear (2) | 10×500 | train mode") and "| – |" in lines[4]


def test_names_stay_text(tmp_path):
    table = fxsum.compare({"=a_b & 5% | *c*": linear(2, 2)})
    assert r"=a\_b \& 5\% \textbar{} {*}c{*} & 10$\times$2 & 4 & 40" in table.latex()
    assert r"| =a_b \& 5% \| \*c\* |" in table.markdown()
    table.save(tmp_path / "t.csv")
    (row,) = csv.DictReader((tmp_path / "t.csv").read_text().splitlines())
    assert (row["model"], row["macs"], row["exact"]) == ("'=a_b & 5% | *c*", "40", "True")


@pytest.mark.parametrize(("given", "told"), [((), "at least one"), ((nn.ReLU(),), "got a ReLU")])
def test_what_is_no_report(given, told):
    with pytest.raises(fxsum.FxsumError, match=told):
        fxsum.compare(*given)


def test_the_command(command, folder):
    linear(8, 8).save(folder / "saved.json")
    ran = command(
        "compare models.py:Net models.py:Branching saved.json -i 1x3x8x8 --gpu a100 -o t.tex"
    )
    assert [line.split()[0] for line in ran.out.splitlines()[1:4]] == ["Net", "Branching*", "saved"]
    assert "Not exact" in ran.out and "Eager" in (folder / "t.tex").read_text()
    ran = command("compare saved.json models.py:Net --max-params 100 --json")
    assert ran.status == 1 and ran.err.startswith("fxsum: Net: over budget")
    assert json.loads(ran.out)[0]["params"] == 64
    ran = command("compare saved.json --columns macs,params")
    assert ran.out.split()[:6] == ["Model", "MACs", "Params", "saved", "640", "64"]
    assert "--gpu" in command("compare saved.json --columns seconds").error
    assert "Peak" in command("compare saved.json --columns peak_bytes").out
    assert "--columns: 'output' is unknown" in command("compare saved.json --columns output").error
    assert "cannot be saved" in command("compare saved.json -o t.svg").error


def test_charts_from_the_command(command, folder):
    ran = command("models.py:Net -i 1x3x8x8 --plot macs=m.pdf --plot Memory=m.svg --depth 1")
    assert ran.status == 0 and (folder / "m.pdf").read_bytes().startswith(b"%PDF")
    assert "activations" in (folder / "m.svg").read_text()
    for flag, told in ("macs", "CHART=PATH"), ("macs=m.txt", ".pdf"), ("mac=m.pdf", "'macs'"):
        assert told in command(f"models.py:Net --plot {flag}").error
