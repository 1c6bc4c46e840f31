"""Times and fits on a GPU: against rooflines, and a few figures that others measured."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fxsum
from fxsum.cli import main
from fxsum.hardware.gpus import GPUS, as_gpu
from fxsum.simulate.kernels.constants import fitted
from tests.memory.test_step import stack
from tests.reference import in_a_process, small_llama

GiB = 2**30
SMALL = fxsum.Gpu("small", 1, 100, 10, bfloat16_tflops=40)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False, device="meta", dtype=torch.bfloat16)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(*[st.integers(1, 20000)] * 3, st.sampled_from(["a100", "h100", "rtx4090", "mi300x"]))
def test_nothing_beats_the_roofline(rows, inputs, outputs, name):
    gpu, report = GPUS[name], fxsum.analyze(linear(inputs, outputs), (rows, inputs), gpu=name)
    compute = 2 * rows * inputs * outputs / (gpu.bfloat16_tflops * 1e12)
    memory = 2 * (rows * inputs + inputs * outputs + rows * outputs) / (gpu.bandwidth_gb_s * 1e9)
    assert report.estimate.seconds >= report.estimate.compiled_seconds > max(compute, memory)


@pytest.mark.parametrize(
    "rows, width, bound", [(16384, 16384, "compute"), (1, 16384, "memory"), (1, 8, "launches")]
)
def test_what_a_product_is_bound_by(rows, width, bound):
    [record] = fxsum.analyze(linear(width, width), (rows, width), gpu="a100").records()
    assert record["bound"] == bound


def test_no_efficiency_is_above_one():
    constants = vars(fitted())
    shares = [value for name, value in constants.items() if name.endswith(("_rate", "_flow"))]
    assert all(0 < share <= 1 for share in shares)


# huggingface/pytorch-image-models at aa4b585, results/: milliseconds under float16 autocast.
@pytest.mark.parametrize(
    "name, batch, milliseconds",
    [
        ("efficientnet_b0", 1024, 116.41),
        ("resnet50", 1024, 237.959),
        ("vit_base_patch16_224", 1024, 342.132),
    ],
)
def test_timms_published_times(name, batch, milliseconds):
    pytest.importorskip("timm")
    model = fxsum.build(f"timm:{name}").model
    report = fxsum.analyze(model, (batch, 3, 224, 224), autocast="fp16", gpu="rtx4090")
    assert 1000 * report.estimate.seconds == pytest.approx(milliseconds, rel=0.15)


def test_a_generation_that_waits_for_python():
    """Qwen2.5-0.5B on an A100, by QwenLM/Qwen3 at a912d23: transformers 47.4, vLLM 311.6."""
    pytest.importorskip("transformers")
    config = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    config |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
    model = fxsum.build("transformers:qwen2", config=config).model
    estimate = fxsum.analyze(model, (1, 1), dtype="bf16", generate=2048, gpu="a100").estimate
    speeds = [2048 / estimate.seconds, 2048 / estimate.compiled_seconds]
    assert speeds == pytest.approx([47.4, 311.6], rel=0.1)


def test_a_token_reads_only_its_experts():
    pytest.importorskip("transformers")
    model = fxsum.build("transformers:mixtral", config={"num_hidden_layers": 1}).model
    report = fxsum.analyze(model, (1, 1), dtype="bf16", gpu="a100")
    name = "model.layers.0.mlp.experts"
    read = sum(
        kernel.read_bytes
        for node in report.graph.nodes.values()
        for kernel in node["kernels"]
        if node["module"] == name
    )
    assert read == pytest.approx(report.modules[name].param_bytes * 2 / 8, rel=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"mode": "train", "optimizer": "adamw-foreach", "accumulation": 3}]
)
@pytest.mark.parametrize("rows", [2, 2**20])
def test_seconds_sum_and_change_no_count(options, rows, tmp_path):
    plain, timed = (fxsum.analyze(stack(), (rows, 64), gpu=gpu, **options) for gpu in (None, "l4"))
    assert timed.modules[""].seconds == pytest.approx(timed.estimate.seconds)
    assert sum(row["seconds"] for row in timed.records()) == pytest.approx(timed.estimate.seconds)
    assert replace(timed.modules[""], seconds=0) == plain.modules[""]
    assert (timed.exact, timed.training, plain.estimate) == (True, plain.training, None)
    for report in plain, timed:
        report.save(tmp_path / "report.json")
        loaded = fxsum.load(tmp_path / "report.json")
        assert loaded == report and loaded.on("l4") == timed
    for suffix in "html", "svg", "md", "tex":
        timed.save(tmp_path / f"report.{suffix}")
    assert "Est. time" in timed.tree(sort="seconds") and timed.diagram(heat="seconds").source


def test_a_saved_report_needs_no_torch(tmp_path):
    fxsum.analyze(stack(), (8, 64)).save(tmp_path / "report.json")
    printed = in_a_process(f"""
        import subprocess, sys
        code = "import sys, fxsum.cli; fxsum.cli.main(sys.argv[1:]); print('torch' in sys.modules)"
        subprocess.run([sys.executable, "-c", code, {str(tmp_path / "report.json")!r}, "--gpu=t4"])
    """)
    assert "fits on t4" in printed and printed.endswith("False\n")


def test_a_report_of_the_first_release_says_what_it_lacks():
    old = fxsum.load(Path(__file__).parents[1] / "dag" / "saved" / "version1.json")
    with pytest.raises(fxsum.FxsumError, match=r"fxsum 0\.1"):
        old.on("a100")


@pytest.mark.parametrize(
    "spelling, name",
    [
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("4090", "rtx4090"),
        ("RTX_3090", "rtx3090"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("A100 40GB", "a100-40gb"),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("Tesla V100-SXM2-32GB", "v100"),
        ("Tesla T4", "t4"),
        ("AMD Instinct MI300X", "mi300x"),
        *((name.upper(), name) for name in GPUS),
    ],
)
def test_usual_spellings(spelling, name):
    assert as_gpu(spelling) is GPUS[name]


@pytest.mark.parametrize(
    "options, words",
    [
        ({"gpu": "h1000"}, "h100"),
        ({"gpu": "V100 16GB"}, "v100"),
        ({"gpu": "rtx4090d"}, "rtx4090"),
        ({"gpu": 4}, "unknown"),
        ({"gpu": "t4", "dtype": "bf16"}, "bfloat16, for which t4"),
    ],
)
def test_a_gpu_that_will_not_do(options, words):
    with pytest.raises(fxsum.FxsumError, match=words):
        fxsum.analyze(stack(), (8, 64), **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_gpu_in_a_file(tmp_path, encoding):
    path = tmp_path / "slow network.json"
    path.write_text(json.dumps({"like": "h100", "network_gb_s": 12.5}), encoding)
    assert as_gpu(path) == replace(GPUS["h100"], name="slow network", network_gb_s=12.5)
    for text, words in ('{"like": "h100", "memory_gib": -1}', "memory_gib is -1"), ("[]", "keys"):
        path.write_text(text, encoding)
        with pytest.raises(fxsum.FxsumError, match=words):
            as_gpu(str(path))


def test_the_allowance():
    report = fxsum.analyze(linear(1024, 1024), (10240, 1024), gpu=SMALL)
    assert report.estimate.memory_bytes == (2 + 40 + 4 + 768) * 2**20
    assert report.estimate.fits and not report.on(replace(SMALL, memory_gib=0.79)).estimate.fits


def test_ways_to_fit():
    with fxsum.empty_weights():
        model = stack(width=512, depth=4)
    step = {"mode": "train", "optimizer": "adamw", "gpu": SMALL}
    found = fxsum.fit(model, (8192, 512), **step)
    first = found.ways[0].options
    assert not found.fits and first["batch"] * first["accumulation"] == 8192
    twice = fxsum.analyze(model, (2 * first["batch"], 512), **step, accumulation=2)
    assert not twice.estimate.fits
    for options, report in found.ways:
        rest = {name: value for name, value in options.items() if name != "batch"}
        assert report == fxsum.analyze(model, (options.get("batch", 8192), 512), **step | rest)
        assert report.estimate.fits
    assert f"batch={first['batch']}, accumulation=" in str(found)
    assert str(fxsum.fit(model, (8, 512), **step)) == "It fits on small as it is."


def test_the_command(tmp_path, capsys):
    pytest.importorskip("transformers")
    small_llama(vocab_size=50000).config.save_pretrained(tmp_path)
    (tmp_path / "gpu.json").write_text(json.dumps(vars(SMALL)))
    model, gpu = str(tmp_path), str(tmp_path / "gpu.json")

    def answer(*words):
        assert main([model, "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)

    batch = answer("--largest-batch", gpu)["largest_batch"]
    ways = answer("--batch", str(2 * batch), "--gpu", gpu, "--fit")["ways_to_fit"]
    assert ways[0]["options"] == {"batch": batch}
    assert [main([model, "--batch", str(n), "--max-memory", gpu]) for n in (batch, batch + 1)] == [
        0,
        1,
    ]
