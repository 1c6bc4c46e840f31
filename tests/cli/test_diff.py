"""`fxsum.diff`, and the command's diff."""

import json
import pickle
from collections import OrderedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import fxsum


def stack(*hiddens, head=3, **options):
    blocks = [nn.Sequential(nn.Linear(8, n), nn.ReLU(), nn.Linear(n, 8)) for n in hiddens]
    model = nn.Sequential(OrderedDict(blocks=nn.Sequential(*blocks), head=nn.Linear(8, head)))
    return fxsum.analyze(model, (2, 8), **options)


def named(sizes):
    layers = OrderedDict((name, nn.Linear(size, 1, bias=False)) for name, size in sizes.items())
    return fxsum.analyze(nn.Sequential(layers))


def rows_of(text):
    return [line.split() for line in text.splitlines() if line.startswith(("add", "rem", "cha"))]


def test_totals_and_modules():
    found = fxsum.diff(stack(4), stack(4, 4, 4, head=5))
    assert (found.added, found.removed, found.changed) == (("blocks.1", "blocks.2"), (), ("head",))
    assert found.totals["params"] == (76 + 27, 3 * 76 + 45)
    assert found.totals["macs"].change == 2 * (2 * 64 + 16)
    assert found.totals["training.peak_bytes"].change is None
    added, changed = map(" ".join, rows_of(str(found)))
    assert added.startswith("added blocks.1-2 Sequential ×2 +152 +256")
    assert changed.startswith("changed head Linear: weight 3×8 -> 5×8 +18 +32")


def test_nothing_changed():
    found = fxsum.diff(stack(4), stack(4))
    assert not (found.added or found.removed or found.changed)
    assert str(found).endswith("No module was added, removed or changed.")
    assert found.markdown().endswith("|\n\nNo module was added, removed or changed.\n")


@settings(max_examples=25)
@given(*[st.lists(st.integers(1, 3), max_size=5)] * 2)
def test_the_modules_changes_sum_to_the_totals_and_reverse(first, second):
    a, b = stack(*first, mode="train"), stack(*second, mode="train")
    found, back = fxsum.diff(a, b), fxsum.diff(b, a)
    assert (found.added, found.removed, found.changed) == (back.removed, back.added, back.changed)
    data = json.loads(found.json())
    modules = data["added"] + data["removed"] + data["changed"]
    for figure in ("params", "macs", "flops", "activation_bytes"):
        sides = [sum(m[side][figure] for m in modules if m[side]) for side in ("before", "after")]
        expected = getattr(b, figure) - getattr(a, figure)
        assert sides[1] - sides[0] == data["totals"][figure]["change"] == expected


@pytest.mark.parametrize(
    ("before", "after", "shown"),
    [
        (nn.ReLU(), nn.GELU(), "ReLU -> GELU"),
        (nn.Linear(2, 6, bias=False), nn.Linear(6, 2, bias=False), "weight 6×2 -> 2×6"),
        (nn.Linear(2, 2), nn.Linear(2, 2, bias=False), "bias 2 -> none"),
        (nn.Linear(2, 2), nn.Linear(2, 2).half(), "float32 -> float16"),
        (nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False), "Trainable"),
        (nn.MaxPool2d(2), nn.MaxPool2d(3), "kernel 2"),
    ],
)
def test_a_change_that_the_usual_figures_miss(before, after, shown):
    found = fxsum.diff(*(fxsum.analyze(nn.Sequential(each)) for each in (before, after)))
    assert found.changed == ("0",) and shown in str(found).rpartition("\n\n")[2]


def test_a_side_without_input_has_no_compute_to_compare():
    model = nn.Sequential(nn.Linear(4, 4))
    found = fxsum.diff(fxsum.analyze(model), fxsum.analyze(model, (1, 4)))
    assert found.totals["macs"] == (None, 16) and found.changed == ()
    assert "n/a" in str(found) and "only the weights are compared" in str(found)


def test_other_options_and_inexact_reports_are_flagged(command):
    assert "options differ" in str(fxsum.diff(stack(4), stack(4, dtype="bf16")))
    assert "differ" not in str(fxsum.diff(stack(4), stack(5)))
    line = "diff models.py:Branching models.py:Branching -i 1x8"
    assert "After is not exact" in command(f"{line} --markdown").out
    assert command(f"{line} --json").data["after"]["exact"] is False


@pytest.fixture
def many():
    """200 modules with unlike names, of 1 to 200 parameters, and then of twice as many."""
    sizes = {"m" + "".join(chr(97 + int(d)) for d in f"{n:03}"): n for n in range(1, 201)}
    named(sizes).save("a.json")
    named({name: 2 * size for name, size in sizes.items()} | {"new": 1}).save("b.json")


def test_many_changes_fold_to_one_screen_with_nothing_lost(command, many):
    out = command("diff a.json b.json --no-round").out
    rows = rows_of(out)
    assert len(out.splitlines()) <= 60 and rows[-1][2] == "more)"
    assert sum(int(row[-1].replace(",", "")) for row in rows) == sum(range(201)) + 1
    assert [rows[0][-1], rows[-2][-1]] == ["+1", "+200"]
    assert len(rows_of(command("diff a.json b.json --no-fold").out)) == 201


@pytest.mark.parametrize("width", [40, 50, 80, 120])
def test_width(command, width):
    stack(4, 5, mode="train").save("a.json")
    named({"a_long_name_" * 9: 3, "head": 2}).save("b.json")
    stack(5000, 5000, 4, mode="train").save("c.json")
    for other in "bc":
        out = command(f"diff a.json {other}.json --width {width}").out
        assert max(map(len, out.splitlines())) <= width and rows_of(out)


@pytest.mark.parametrize(
    ("stages", "labels"),
    [
        ({1: range(20), 2: range(5, 30)}, ["s1_b0-19", "s2_b5-29"]),
        ({n: range(40) for n in range(40)}, ["s0-39_b0-39"]),
        ({n: range(n + 1) for n in range(40)}, ["s0-39_b*"]),
    ],
)
def test_a_label_claims_no_module_that_is_not_there(stages, labels):
    after = named({f"s{stage}_b{n}": 1 for stage, blocks in stages.items() for n in blocks})
    assert [row[1] for row in rows_of(str(fxsum.diff(named({}), after)))] == labels


def test_names_stay_text():
    found = fxsum.diff(named({"a": 1}), named({"a": 1, "<b>|*x*\n\x1b[2J": 2}))
    assert "\x1b" not in str(found)
    assert r"| added | \<b\>\|\*x\*\\n\\x1b\[2J | Linear | +2 |" in found.markdown()
    assert json.loads(found.json())["added"][0]["name"] == "<b>|*x*\n\x1b[2J"


def test_the_command_and_python_agree(command, folder, many):
    found = fxsum.diff("a.json", "b.json")
    assert command("diff a.json b.json -o c.txt -o c.md -o c.json").out == f"{found}\n"
    assert command("diff a.json b.json --markdown").out == found.markdown()
    assert command("--json diff a.json b.json").out == found.json()
    for suffix in ("txt", "md", "json"):
        found.save(folder / f"p.{suffix}")
        assert (folder / f"p.{suffix}").read_bytes() == (folder / f"c.{suffix}").read_bytes()
    assert pickle.loads(pickle.dumps(found)).json() == found.json()


def test_flags_apply_to_the_model_beside_a_saved_report(command):
    command("models.py:Net -i 1x3x8x8 -o base.json")
    data = command("diff base.json models.py:Net -i 1x3x8x8 --set classes=11 --json").data
    assert [module["name"] for module in data["changed"]] == ["head"]
    assert data["totals"]["params"]["change"] == 17


def test_bad_input():
    with pytest.raises(fxsum.FxsumError, match="got a Linear"):
        fxsum.diff(nn.Linear(1, 1), stack())
    with pytest.raises(fxsum.FxsumError, match=r"absent\.json"):
        fxsum.diff(stack(), "absent.json")


def test_a_row_without_room_still_says_why_it_changed(command):
    for dtype in ("fp16", "bf16"):
        command(f"models.py:Net --dtype {dtype} -o {dtype}.json")
    rows = rows_of(command("diff fp16.json bf16.json --width 50").out)
    assert [row[2:5] for row in rows] == [["float16", "->", "bfloat16"]] * 2


def test_a_file_of_weights_differs_from_a_model_in_its_weights_alone(command):
    weights = nn.ModuleDict({"conv": nn.Conv2d(3, 16, 3), "head": nn.Linear(16, 7)}).state_dict()
    save_file(weights, "w.safetensors")
    for names in ("w.safetensors models.py:Net", "models.py:Net w.safetensors"):
        found = command(f"diff {names} --json").data
        assert (found["added"], found["removed"]) == ([], [])
        assert [each["name"] for each in found["changed"]] == ["head"]


def test_a_model_is_measured_as_the_saved_side_was(command):
    command("models.py:Net -i 4x3x32x32 --train --optimizer adamw -o base.json")
    totals = command("diff base.json models.py:Net --json").totals
    assert totals["training.peak_bytes"]["after"] == totals["training.peak_bytes"]["before"] > 0
    other = command("diff base.json models.py:Net --optimizer sgd --json").totals
    assert other["training.optimizer_bytes"]["after"] == 0 == other["macs"]["change"]
