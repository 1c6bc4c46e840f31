"""Times and fits on a GPU: against rooflines, and as reports show them."""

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
from fxsum.hardware.gpus import GPUS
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


def test_mfu_leaves_out_recomputation():
    with fxsum.empty_weights():
        model = stack(width=1024, depth=4)
    step = {"mode": "train", "dtype": "bf16", "accumulation": 2, "gpu": "a100"}
    plain, again = (
        fxsum.analyze(model, (8192, 1024), **step, checkpointing=on) for on in (False, True)
    )
    flops = 2 * 2 * (plain.macs + plain.training.backward_macs)
    assert again.training.backward_macs > plain.training.backward_macs
    for estimate in plain.estimate, again.estimate:
        assert estimate.mfu == pytest.approx(flops / estimate.seconds / 312e12)
    assert plain.estimate.utilisation == pytest.approx(plain.estimate.mfu)
    assert again.estimate.utilisation > again.estimate.mfu and "% MFU" in str(again)


def test_python_loses_its_lead_at_a_host_sync():
    """The small calls hide behind the large product, unless Python first waits for its result."""

    def forward(x, reads):
        y = x @ x
        if reads:
            y[0, 0].item()
        small = y[0]
        for _ in range(100):
            small = small + 1
        return small

    x = fxsum.Spec((8192, 8192), "bfloat16")
    free, synced = (fxsum.analyze(forward, x, reads, gpu="a100") for reads in (False, True))
    assert synced.estimate.seconds - free.estimate.seconds > 100 * 10e-6
    assert synced.modules[""].seconds == pytest.approx(synced.estimate.seconds)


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


def test_the_memory_that_is_needed():
    report = fxsum.analyze(linear(1024, 1024), (10240, 1024), gpu=SMALL)
    # The weight of 2 MiB takes a segment of 20, and the input and the output one each.
    assert report.estimate.reserved_bytes == (20 + 20 + 20) * 2**20
    assert report.estimate.memory_bytes == report.estimate.reserved_bytes + 768 * 2**20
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
