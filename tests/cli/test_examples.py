"""Each kind of command line through a real process. Parameter counts are the published ones."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fxsum

EXAMPLES = Path(__file__).parents[2] / "examples"


def succeeded(ran):
    assert (ran.status, ran.err) == (0, "")
    return ran.out


def test_torchvision(process):
    out = succeeded(process("torchvision:resnet50"))
    assert "1×3×224×224" in out and "25,557,032" in out and "4.09 G MACs" in out
    assert len(out.splitlines()) <= 60 and "\x1b" not in out


def test_timm_in_training(process):
    out = succeeded(process("timm:convnext_tiny --batch 32 --train --optimizer adamw"))
    assert "32×3×224×224" in out and "28,589,128" in out
    assert f"adamw state {2 * 4 * 28_589_128 / 2**20:.0f} MiB" in out


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("hf:openai-community/gpt2 --seq 1024 --dtype bf16", ["124,439,808", "1×1024", "237 MiB"]),
        ("hf:HuggingFaceTB/SmolLM2-135M-Instruct", ["134,515,008"]),
    ],
)
def test_hub_fetches_the_config_alone(process, folder, line, expected):
    ran = process(line, HF_HOME=str(folder / "hf"), HF_HUB_CACHE=str(folder / "hf" / "hub"))
    if any(sign in ran.err for sign in ("cannot be reached", "HF_HUB_OFFLINE", "HTTP 40")):
        pytest.skip(f"the hub is out of reach: {ran.err}")
    assert all(text in succeeded(ran) for text in expected)
    assert [path.name for path in folder.glob("hf/hub/*/snapshots/*/*")] == ["config.json"]
    assert sum(path.stat().st_size for path in folder.glob("hf/**/*") if path.is_file()) < 10**6


def test_model_type(process):
    assert "6,738,415,616" in succeeded(process("transformers:llama"))


def test_config_with_a_mark_and_windows_line_ends(process, folder):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    (folder / "my model").mkdir()
    text = json.dumps(config, indent=2).replace("\n", "\r\n")
    (folder / "my model" / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert "124,439,808" in succeeded(process("'my model/config.json'"))


def test_diffusers_folder(process, folder):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(32, 32),
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )
    model.save_config(folder / "unet")
    out = succeeded(process("unet"))
    assert f"{model.num_parameters():,}" in out and "1×3×16×16" in out


def test_own_class_to_pictures(process, folder):
    out = succeeded(process("models.py:Net -i 1x3x224x224 -o net.svg -o net.html"))
    assert f"Parameters  {27 * 16 + 16 + 16 * 10 + 10}," in out
    assert "Conv2d" in "".join(ElementTree.parse(folder / "net.svg").getroot().itertext())
    assert "<html" in (folder / "net.html").read_text(encoding="utf-8")
    assert sorted(os.listdir(folder)) == ["models.py", "net.html", "net.svg"]


def test_exported_program(process):
    torch.export.save(torch.export.export(nn.Linear(7, 5), (torch.zeros(3, 7),)), "model.pt2")
    totals = process("model.pt2 --json").totals
    assert (totals["params"], totals["macs"]) == (7 * 5 + 5, 3 * 7 * 5)


def test_sharded_safetensors(process, folder):
    shards = {f"model-0000{n}-of-00002.safetensors": f"fc{n}.weight" for n in (1, 2)}
    for file, name in shards.items():
        save_file({name: torch.zeros(6, 4, dtype=torch.bfloat16)}, file)
    index = {"weight_map": {name: file for file, name in shards.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    totals = process("model.safetensors.index.json --json").totals
    assert (totals["params"], totals["param_bytes"], totals["macs"]) == (48, 96, None)


def test_saved_report(process):
    report = fxsum.analyze(nn.Linear(7, 5), (3, 7))
    report.save("report.json")
    assert succeeded(process("report.json")) == f"{report}\n"


def test_diff(process):
    out = succeeded(process("diff torchvision:resnet18 torchvision:resnet34"))
    assert "+10.1 M" in out  # 21,797,672 - 11,689,512
    assert "layer3.2-5" in out and "8 added, 0 removed, 0 changed" in out


def test_budgets(process):
    line = "models.py:Tokens -i 8,128:long --max-params 30M --max-macs 5G --max-memory 24GiB"
    assert "8×128 int64" in succeeded(process(f"{line} --strict"))


@pytest.mark.skipif(os.name != "posix", reason="the example is a shell script")
def test_the_ci_example_through_the_installed_command(folder):
    scripts = sysconfig.get_path("scripts")
    if not shutil.which("fxsum", path=scripts):
        pytest.skip("fxsum is not installed")
    from torchvision.models import resnet18

    with fxsum.empty_weights():
        fxsum.analyze(resnet18(), (1, 3, 224, 224)).save("baseline.json")
    done = subprocess.run(
        ["sh", EXAMPLES / "ci_budget.sh", "torchvision:resnet101", "baseline.json"],
        env=os.environ | {"PATH": scripts + os.pathsep + os.environ["PATH"]},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "44,549,160 parameters" in done.stderr
    assert "layer3.2-22 | Bottleneck ×21 |" in (folder / "fxsum-diff.md").read_text(
        encoding="utf-8"
    )
