"""What people type, what each flag does, and what bad input is told."""

import json
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import fxsum
from fxsum.cli.flags import FLAGS, VIEW_OPTIONS
from fxsum.cli.jobs import JOBS
from fxsum.cli.values import Input, Shaped, input_from, setting_from
from fxsum.views.options import SaveOptions

NET = "models.py:Net -i 1x3x8x8"
NET_PARAMS = 27 * 16 + 16 + 16 * 10 + 10
NET_MACS = 8 * 8 * 27 * 16 + 16 * 10
TINY_GPT2 = "transformers:gpt2 --set n_layer=1 --set n_embd=24"


@given(
    st.lists(st.integers(1, 10**6), min_size=1, max_size=6).map(tuple),
    st.sampled_from(["x", "X", "×", ",", ", ", " x ", " ", "*"]),
    st.sampled_from(["{}", "({})", "[{}]", " ( {} ) ", "({},)", "torch.Size([{}])"]),
    st.sampled_from([None, "x", "input_ids"]),
    st.sampled_from([None, "long", "bf16", "torch.float16"]),
)
def test_every_spelling_of_a_shape(shape, joint, around, name, dtype):
    text = around.format(joint.join(map(str, shape)))
    text = (f"{name}=" if name else "") + text + (f":{dtype}" if dtype else "")
    assert input_from(text) == Input(name, Shaped(shape, dtype))


@pytest.mark.parametrize(
    "text",
    ["", " ", "1xx3", "1x", "0x3", "-1x3", "Bx3", "1.5", "(1,3", "1x3:", "=1", "a=", "²", ","],
)
def test_what_is_no_shape(text):
    with pytest.raises(fxsum.FxsumError, match="is not a shape"):
        input_from(text)


@given(st.text("0123x,()[]=:a -'\"{\0", max_size=12))
def test_any_value_is_read_or_refused(text):
    for read in (input_from, setting_from):
        try:
            assert len(read(text)) == 2
        except fxsum.FxsumError as error:
            assert repr(text) in str(error)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("12", 12), ("1e-5", 1e-5), ("true", True), ("False", False), ("None", None)],
        *[("gelu", "gelu"), ("'7'", "7"), ("[1, 2]", [1, 2]), ("1,2", (1, 2)), ("a=b", "a=b")],
        ('{"on": true}', {"on": True}),
    ],
)
def test_settings(text, value):
    key, found = setting_from(f"text_config.k={text}")
    assert (key, found, type(found)) == ("text_config.k", value, type(value))


def test_every_option_of_a_view_has_a_flag():
    assert set(VIEW_OPTIONS) == set(SaveOptions.__annotations__)


@pytest.mark.parametrize(
    ("line", "params", "macs"),
    [
        (NET, NET_PARAMS, NET_MACS),
        ("-i '(1, 3, 8, 8)' models:Net --batch 5", NET_PARAMS, 5 * NET_MACS),
        ("models.py:Net", NET_PARAMS, None),
        ("models.py:Net --set width=2 --set classes=3 --set act=gelu", 56 + 9, None),
        ("models.py:instance", 27 * 4 + 4 + 50, None),
        ("models.py:linear -i 2,100", 5050, 10_000),
        ("models.py:Tokens -i 2x4:long --seq 9", 65_000, 2 * 9 * 32_000),
        ("models.py:Tokens -i 2x4 -i mask=2x4:bool -i project=false", 65_000, 0),
        ("torchvision:resnet18 --no-inputs", 11_689_512, None),
    ],
)
def test_models_and_inputs(command, line, params, macs):
    totals = command(f"{line} --json").totals
    sys.modules.pop("models", None)
    assert (totals["params"], totals["macs"]) == (params, macs)


def test_analysis_flags(command):
    for dtype in ("bf16", "bfloat16"):
        assert command(f"{NET} --dtype {dtype} --json").totals["param_bytes"] == 2 * NET_PARAMS
    line = "--train --optimizer adam --devices 2 --sharding fsdp --autocast fp16 --json"
    settings = command(f"{NET} {line}").data["settings"]
    names = ("mode", "dtype", "autocast", "optimizer", "devices", "sharding", "context")
    assert [settings[name] for name in names] == ["train", None, "float16", "adam", 2, "fsdp", None]


def test_a_decoding_step_takes_one_token(command):
    totals = command(f"{TINY_GPT2} --context 100 --json").totals
    assert totals["cache_bytes"] == 2 * 101 * 24 * 4
    assert "input_ids 1×4 " in command(f"{TINY_GPT2} --context 100 --seq 4").out
    out = command("transformers:t5 --set num_layers=1 --context 9 --seq 30").out
    assert " input_ids 1×30 " in out and "decoder_input_ids 1×1 " in out


def test_view_flags_reach_the_outputs_that_take_them(command, folder):
    line = "--columns params,macs --sort macs --no-round --no-fold --depth 1 --heat macs"
    ran = command(f"{NET} {line} --direction right -o n.json -o n.dot -o n.csv")
    options = {"columns": ["params", "macs"], "sort": "macs", "rounded": False, "fold": False}
    assert fxsum.load("n.json").tree(**options, depth=1) in ran.out
    assert "rankdir=LR" in (folder / "n.dot").read_text(encoding="utf-8")
    assert (folder / "n.csv").read_text().startswith("module,type,operation,count,params,macs\n")
    assert command("n.json --json").out == (folder / "n.json").read_text()
    table = command("n.json --table --focus conv --width 60").out
    assert "1×3×8×8" in table and fxsum.load("n.json").table(focus="conv", width=60) in table
    assert "| conv | Conv2d |" in command("n.json --markdown").out


@pytest.mark.parametrize(("name", "encoding"), [("a b.json", "utf-8-sig"), ("base", "utf-16")])
def test_a_report_that_a_shell_saved(command, folder, name, encoding):
    text = command(f"{NET} --json").out
    (folder / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert command(f"'{name}' --json").out == text


def test_a_report_with_sorted_keys(command, folder):
    (folder / "r.json").write_text(json.dumps(command(f"{NET} --json").data, sort_keys=True))
    assert command("r.json --json").totals["macs"] == NET_MACS


@pytest.mark.skipif(sys.platform == "win32", reason="there, every absolute path has one")
def test_a_drive_letter(command, folder):
    (folder / "C:" / "my code").mkdir(parents=True)
    (folder / "models.py").rename(folder / "C:" / "my code" / "models.py")
    assert command("'C:/my code/models.py:Net' --json").totals["params"] == NET_PARAMS


def test_a_script_that_changes_folder_does_not_move_the_outputs(command, folder):
    (folder / "sub").mkdir()
    (folder / "moving.py").write_text("import os, torch\nos.chdir('sub')\nnet = torch.nn.ReLU()")
    assert command("moving.py:net -o n.txt").status == 0
    assert (folder / "n.txt").exists()


def test_a_caution_is_one_line_on_stderr(command, folder):
    config = {"model_type": "gpt2", "n_layer": 1, "architectures": ["Nope"]}
    (folder / "config.json").write_text(json.dumps(config))
    ran = command("diff . . --no-inputs --json")
    assert ran.totals["params"]["change"] == 0
    assert ran.err.startswith("fxsum: note: ") and ran.err.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("", "Name a model"),
        ("diff models.py:Net", "Name two models"),
        ("--json -- -x.json", "no file or folder named '-x.json'"),
        ("a b", "fxsum diff BEFORE AFTER"),
        ("models.py:Net -i 1 3 8 8", "Quote a path or a shape"),
        ("x --bach 3", "Did you mean '--batch'"),
        ("x --opt adam", "Did you mean '--optimizer'?"),
        ("x --batch 0", "--batch: 0 is too small"),
        ("x --batch 2.5", "not a whole number"),
        ("x --max-params lots", "--max-params: 'lots' is not a count"),
        ("x --set depth", "KEY=VALUE"),
        ("x --set sizes=[1,", "Close its brackets"),
        ("x --sort mac", "Did you mean 'macs'"),
        ("x --json --table", "--json and --table clash"),
        ("x --batch 2 --largest-batch 1GB", "clash"),
        ("x -i a=1 -i a=2", "gives a twice"),
        ("x --heat macs", "--heat changes none of the outputs"),
        ("x -o net.jpg", ".svg"),
        ("x -o absent/net.svg", "a folder that exists"),
        ("diff x y -o d.svg", ".txt, .md or .json"),
        ("diff x y --depth 1", "is only for fxsum MODEL"),
        ("diff x y --table", "is only for fxsum MODEL"),
        ("x --optimizer adamw", "--optimizer describes a training step. Pass --train with it."),
        ("x --train --sharding fsdp", "--devices 8"),
        ("x --dtype bf61", "Did you mean 'bf16'"),
        ("torchvision:resnet5", "'resnet50'"),
        ("timm:convnext_tinny", "'convnext_tiny'"),
        ("transformers:lama", "'llama'"),
        ("models.py:Nett", "'Net'"),
        ("models.py:Net --set widht=3", "'width'"),
        ("models.py:Net --train", "--train needs an input"),
        ("models.py:Net -i 1x8x8x3", "expects 3 channels"),
        ("models.py:Net -i y=1x3x8x8", "-i NAME=SHAPE"),
        ("models.py:Tokens -i 1x3:float", "-i SHAPE:long"),
        ("models.py:Quitting -i 1x8 --max-params 1", "SystemExit"),
        (f"{NET} --seq 5", "--seq"),
        ("models.py:Tokens -i 1x1 --context 5", "--context needs"),
        (f"{NET} --focus con", "Did you mean 'conv'"),
        (f"{NET} --sort saved_bytes", "--train"),
    ],
)
def test_bad_input_is_told_in_the_commands_own_words(command, line, told):
    message = command(line).error
    assert told in message
    assert not any(python in message for python in ("args=", "mode=", "error.partial", "Spec("))


def test_bad_files(command, folder):
    (folder / "config.json").write_text('{"model_type": "gpt2",\n oops}')
    assert "line 2" in command("config.json").error
    text = command(f"{NET} --json").out
    (folder / "cut.json").write_text(text[:300])
    assert "damaged" in command("cut.json").error
    (folder / "whole.json").write_text(text)
    assert "--batch cannot change a saved report" in command("whole.json --batch 2").error
    for line in (
        "config.json -o config.json",
        ". -o config.json",
        "diff whole.json x -o whole.json",
    ):
        assert "would overwrite" in command(line).error


def test_a_missing_extra_gets_its_install_command(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in command("timm:resnet18").error


def test_debug_adds_the_traceback(command):
    ran = command("models.py:Net -i 1x8x8x3 --debug")
    assert ran.status == 2 and "Traceback" in ran.err and 'models.py", line' in ran.err


def test_an_interrupt_in_the_callers_process(command, folder):
    (folder / "slow.py").write_text("raise KeyboardInterrupt")
    stdout = sys.stdout
    assert command("slow.py:Net") == (130, "", "")
    assert sys.stdout is stdout


def test_a_pickle_needs_its_flag(command):
    torch.save(nn.Linear(3, 2), "model.pt")
    assert "pass --unpickle;" in command("model.pt").error
    assert command("model.pt --unpickle --json").totals["params"] == 8


def test_a_pt2_is_read_without_unpickling(command, monkeypatch):
    torch.export.save(torch.export.export(nn.Linear(3, 2), (torch.zeros(1, 3),)), "model.pt2")
    for name in ("pickle.loads", "pickle.load", "torch.load", "torch.export.load"):
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("unpickled"))
    assert command("model.pt2 --json").totals["macs"] == 6


def test_remote_code_needs_its_flag(command, folder):
    (folder / "own.py").write_text("open('ran', 'w').close()")
    auto_map = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    assert "--trust-remote-code" in command(".").error
    assert not (folder / "ran").exists()


def test_safetensors_have_only_weights(command):
    save_file({"fc.weight": torch.zeros(6, 4)}, "model.safetensors")
    assert command("model.safetensors --max-params 24 --json").totals["params"] == 24
    assert "cannot be checked" in command("model.safetensors --max-memory 1TB").error


OPEN = """
import torch
class Open(torch.nn.Linear):
    def __init__(self, dtype=None):
        super().__init__(4, 2, dtype=dtype)
    def forward(self, x, mask=None, scale=1.0, **more):
        return super().forward(x * more.get("masks", 1)).repeat(int(2 * scale), 1)
"""


def test_a_misspelt_input_that_forward_swallows_is_refused(command, folder):
    (folder / "open.py").write_text(OPEN)
    assert "Did you mean 'mask'?" in command("open.py -i 1x4 -i maks=1x4").error
    for accepted in ("mask", "masks", "other"):
        assert command(f"open.py -i 1x4 -i {accepted}=1x4").status == 0


def test_a_decimal_input_and_a_dtype_setting_are_passed_as_such(command, folder):
    (folder / "open.py").write_text(OPEN)
    line = "open.py -i 1x4 -i scale=1.5 --set dtype=torch.float16"
    assert "3×2" in command(line).out
    assert command(f"{line} --json").totals["param_bytes"] == 20
    assert input_from("eps=1e-5") == Input("eps", 1e-5)


def test_a_batch_beyond_an_exported_limit_gets_one_note(command):
    free = ({0: torch.export.Dim("batch", max=6)},)
    program = torch.export.export(nn.Linear(4, 4), (torch.ones(2, 4),), dynamic_shapes=free)
    torch.export.save(program, "bounded.pt2")
    assert command("bounded.pt2 --batch 6").err == ""
    assert "at most 6, and would refuse 7." in command("bounded.pt2 --batch 7").err
    # The weights take 80 bytes and a sample 32. The search tries larger batches too.
    assert command("bounded.pt2 --largest-batch 240").err == ""
    assert command("bounded.pt2 --largest-batch 10KB").err.count("note:") == 1


@pytest.mark.parametrize("job", JOBS)
def test_each_jobs_help_fits_two_screens_and_names_its_flags(command, job):
    text = command(f"{job} --help").out
    assert len(text.splitlines()) <= 60 and max(map(len, text.splitlines())) <= 80
    assert all(FLAGS[key].spellings(key)[-1] in text for key in JOBS[job].flags)
    assert "open a pickled file" in command(f"{job} --help all").out
